import pytest
import torch

from rollgrad import UserError
from rollgrad.config.schema import UpdateConfig
from rollgrad.learner.optimizer import Optimizer
from rollgrad.models.sharding.layout import Sharding
from rollgrad.parallel import Mesh


def update(max_grad_norm):
    """A gradient whose norm is finite, and whose square is not."""
    module = torch.nn.Linear(1, 1, bias=False)
    optimizer = Optimizer(UpdateConfig(max_grad_norm=max_grad_norm), {"policy": (module, Sharding(Mesh()))}, Mesh())
    module.weight.grad = torch.tensor([[1e30]])
    optimizer.step(1.0)
    optimizer.check_overflow(1)
    return optimizer


def test_moments_that_overflow_are_an_error_which_clipping_cures():
    with pytest.raises(UserError, match=r"weight/exp_avg_sq is not finite.*Set update\.max_grad_norm=1"):
        update(None)
    assert all(shard.local.isfinite().all() for shard in update(1).state().values())
