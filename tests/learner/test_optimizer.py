import pytest
import torch

import rollgrad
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


def test_adams_betas_are_the_configs(keys):
    with rollgrad.Trainer(keys, update={"betas": [0.5, 0.7], "max_grad_norm": None}) as trainer:
        weights = list(trainer.model.parameters())
        twins = [weight.detach().clone() for weight in weights]
        reference = torch.optim.AdamW(twins, lr=3e-3, betas=(0.5, 0.7), weight_decay=0)

        def step_the_twins(*_):
            for twin, weight in zip(twins, weights, strict=True):
                twin.grad = weight.grad.clone()
            reference.step()

        trainer._learner.optimizer._optimizer.register_step_pre_hook(step_the_twins)
        for _ in range(3):
            trainer.update(trainer.score(trainer.collect()))
    torch.testing.assert_close([weight.detach() for weight in weights], twins)
