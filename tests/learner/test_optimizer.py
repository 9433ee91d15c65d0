import pytest
import torch

from rollgrad import UserError
from rollgrad.config.schema import UpdateConfig
from rollgrad.learner.optimizer import Optimizer
from rollgrad.models.sharding.layout import Sharding
from rollgrad.parallel import Mesh


def update(name, max_grad_norm):
    """A gradient whose norm is finite, and whose square is not."""
    module = torch.nn.Linear(1, 4096, bias=False)
    settings = UpdateConfig(optimizer=name, max_grad_norm=max_grad_norm)
    optimizer = Optimizer(settings, {"policy": (module, Sharding(Mesh()))}, Mesh())
    module.weight.grad = torch.full((4096, 1), 1e30)
    optimizer.step(1.0)
    optimizer.check_overflow(1)
    return optimizer


@pytest.mark.parametrize("name", ["adamw", "adamw_8bit"])
def test_moments_that_overflow_are_an_error_which_clipping_cures(name):
    with pytest.raises(UserError, match=r"weight/exp_avg_sq is not finite.*Set update\.max_grad_norm=1"):
        update(name, None)
    assert all(shard.local.isfinite().all() for shard in update(name, 1).state().values())
