"""One optimizer step: the schedule, the clip, and the refusal to apply a gradient that is not finite."""

import logging
import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from rollgrad.config.schema import UpdateConfig
from rollgrad.errors import UserError

log = logging.getLogger(__name__)

MAX_SKIPS_IN_A_ROW = 3


def schedule_factor(settings: UpdateConfig, done: int, total: int) -> float:
    """The share of the learning rate for the optimizer step that follows `done` of `total`."""
    if done < settings.warmup_steps:
        return (done + 1) / settings.warmup_steps
    progress = min((done - settings.warmup_steps) / max(total - settings.warmup_steps, 1), 1.0)
    if settings.schedule == "linear":
        return 1 - progress
    return (1 + math.cos(math.pi * progress)) / 2 if settings.schedule == "cosine" else 1.0


class Optimizer:
    def __init__(self, settings: UpdateConfig, policy: nn.Module, critic: nn.Module | None) -> None:
        self.settings = settings
        self.skips_in_a_row = 0
        self.weights: dict[str, nn.Parameter] = {}
        groups = []
        value_lr = settings.lr if settings.value_lr is None else settings.value_lr
        for prefix, module, lr in (("policy", policy, settings.lr), ("critic", critic, value_lr)):
            if module is not None:
                trained = {name: weight for name, weight in module.named_parameters(prefix) if weight.requires_grad}
                self.weights |= trained
                groups.append({"params": list(trained.values()), "lr": lr, "full_lr": lr})
        kind = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.SGD
        self._optimizer = kind(groups, weight_decay=settings.weight_decay, fused=settings.optimizer == "adamw")

    @property
    def bytes_to_come(self) -> int:
        """What the gradients and the optimizer's state will take."""
        copies = 3 if self.settings.optimizer == "adamw" else 1
        return copies * sum(weight.nbytes for weight in self.weights.values())

    def zero_gradients(self) -> None:
        """Every weight gets a gradient for the passes to add to, so Adam's momentum carries on where they skip work."""
        for weight in self.weights.values():
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.zero_()

    def drop_gradients(self) -> None:
        self._optimizer.zero_grad()

    def step(self, factor: float) -> float:
        """Applies the gradients, and returns their norm before clipping."""
        gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        norm = _norm(gradients)
        if math.isfinite(norm):
            self.skips_in_a_row = 0
            if self.settings.max_grad_norm is not None and norm > self.settings.max_grad_norm:
                torch._foreach_mul_(gradients, self.settings.max_grad_norm / norm)
            for group in self._optimizer.param_groups:
                group["lr"] = group["full_lr"] * factor
            self._optimizer.step()
        else:
            self.skips_in_a_row += 1
            log.warning("The gradient is not finite, so this optimizer step is skipped.")
        if self.skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise UserError(
                f"The gradient was not finite in {self.skips_in_a_row} optimizer steps in a row. Lower update.lr, "
                "scale the rewards down, or check any loss term of your own."
            )
        return norm

    def state(self) -> dict[str, Tensor]:
        """The optimizer's tensors, as `<weight's name>/<what>`."""
        by_weight = self._optimizer.state
        return {f"{name}/{what}": x for name, w in self.weights.items() for what, x in by_weight.get(w, {}).items()}

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        for key, tensor in tensors.items():
            name, _, what = key.rpartition("/")
            weight = self.weights[name]
            self._optimizer.state[weight][what] = tensor.to(weight.device, copy=True)


def _norm(gradients: list[Tensor]) -> float:
    # Row by row, then in float64: one float32 sum over a whole embedding loses several digits on a CPU.
    rows = [torch.linalg.vector_norm(torch.atleast_1d(gradient), dim=-1).flatten() for gradient in gradients]
    return float(torch.cat(rows).double().norm())
