"""The optimizer, with its learning-rate schedule, gradient clipping, and checks on what is not finite."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rollgrad.config.schema import UpdateConfig
from rollgrad.errors import DivergedError
from rollgrad.learner.adamw import AdamW
from rollgrad.models.sharding.fsdp import local_tensor
from rollgrad.models.sharding.layout import Sharding
from rollgrad.parallel import Mesh, RankGroup, TensorShard
from rollgrad.storage.quantized import QuantizedShard

log = logging.getLogger(__name__)

MAX_SKIPS_IN_A_ROW = 3
# Activations are products of weights, so they overflow long before a weight does. This is the largest float16 number;
# a sound model's weights are hundreds of times smaller.
MAX_WEIGHT = 65_504.0
_MAX_FLOAT = torch.finfo(torch.float32).max


def schedule_factor(settings: UpdateConfig, done: int, total: int) -> float:
    """The factor on the learning rate for the optimizer step that follows `done` of `total`."""
    if done < settings.warmup_steps:
        return (done + 1) / settings.warmup_steps
    progress = min((done - settings.warmup_steps) / max(total - settings.warmup_steps, 1), 1.0)
    if settings.schedule == "linear":
        return 1 - progress
    return (1 + math.cos(math.pi * progress)) / 2 if settings.schedule == "cosine" else 1.0


@dataclass(frozen=True)
class _Parameter:
    parameter: nn.Parameter
    shard: TensorShard  # the optimizer sees only this plain tensor, however the parameter is sharded
    sum_over: list[RankGroup]  # ranks whose gradients for it have not been added up by the backward pass


class Optimizer:
    def __init__(self, settings: UpdateConfig, parts: Mapping[str, tuple[nn.Module, Sharding]], mesh: Mesh) -> None:
        """`parts` are what trains, by name: `policy`, and for PPO `value_head` and `critic`."""
        self.settings, self.mesh = settings, mesh
        self.skips_in_a_row = 0
        self._weights: dict[str, _Parameter] = {}
        groups = []
        for prefix, (module, sharding) in parts.items():
            shards, trained = sharding.shards(module), {}
            for name, parameter in module.named_parameters():
                if parameter.requires_grad:
                    sum_over = [mesh.tensor] if name in sharding.tp_plan.partial_grads else []
                    sum_over += [] if sharding.fsdp_template else [mesh.fsdp]
                    trained[f"{prefix}.{name}"] = _Parameter(parameter, shards[name], sum_over)
            self._weights |= trained
            lr = settings.lr if prefix == "policy" or settings.value_lr is None else settings.value_lr
            groups.append({"params": [weight.shard.local for weight in trained.values()], "lr": lr, "full_lr": lr})
        self._optimizer: torch.optim.Optimizer
        if settings.optimizer == "sgd":
            self._optimizer = torch.optim.SGD(groups, weight_decay=settings.weight_decay, fused=False)
        else:
            self._optimizer = AdamW(
                groups,
                self.shards.values(),
                betas=settings.betas,
                weight_decay=settings.weight_decay,
                eight_bit=settings.optimizer == "adamw_8bit",
                offload=settings.offload and all(shard.local.is_cuda for shard in self.shards.values()),
            )

    @property
    def shards(self) -> dict[str, TensorShard]:
        """This rank's shards of the trained weights."""
        return {name: weight.shard for name, weight in self._weights.items()}

    @property
    def gradient_bytes(self) -> int:
        return sum(shard.local.nbytes for shard in self.shards.values())

    def zero_gradients(self) -> None:
        """Gives every weight a gradient to add to, so Adam's momentum carries on where a backward pass is skipped."""
        for parameter in (weight.parameter for weight in self._weights.values()):
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.zero_()

    def drop_gradients(self) -> None:
        for weight in self._weights.values():
            weight.parameter.grad = weight.shard.local.grad = None

    @torch.no_grad()
    def step(self, factor: float) -> float:
        """Applies the gradients, and returns their norm before clipping. All ranks get one norm, and so skip alike."""
        gradients = []
        for weight in self._weights.values():
            assert weight.parameter.grad is not None
            weight.shard.local.grad = gradient = local_tensor(weight.parameter.grad)
            for ranks in weight.sum_over:
                ranks.all_reduce_(gradient)
            gradients.append(gradient)
        counted = [gradient for gradient, shard in zip(gradients, self.shards.values(), strict=True) if shard.primary]
        norm = math.sqrt(sum(self.mesh.world.all_gather_object(_squared_norm(counted))))
        if not math.isfinite(norm):
            self._skip()
            return norm
        self.skips_in_a_row = 0
        if self.settings.max_grad_norm is not None and norm > self.settings.max_grad_norm:
            torch._foreach_mul_(gradients, self.settings.max_grad_norm / norm)
        for group in self._optimizer.param_groups:
            group["lr"] = min(group["full_lr"] * factor, _MAX_FLOAT)  # torch refuses a larger one
        self._optimizer.step()
        return norm

    def check_overflow(self, step: int) -> None:
        """Raises, on all ranks, if the weights or the optimizer's state have overflowed."""
        # Adam's moments are means of gradients and of their squares, so clipping keeps them finite.
        is_clipped = (self.settings.max_grad_norm or math.inf) < math.sqrt(_MAX_FLOAT)
        if not is_clipped and (names := self._beyond(self._moments(), _MAX_FLOAT)):
            fix = "Set update.max_grad_norm=1"
        elif names := self._beyond({name: shard.local for name, shard in self.shards.items()}, MAX_WEIGHT):
            keys = {
                "lr" if name.startswith("policy.") or self.settings.value_lr is None else "value_lr" for name in names
            }
            fix = "Lower " + " and ".join(f"update.{key}" for key in sorted(keys))
        else:
            return
        raise DivergedError(
            f"The update of step {step} overflowed: {names[0]} is not finite, or far too large. {fix}. The run then "
            "goes on from its last checkpoint, which is from before this step."
        )

    def state(self) -> dict[str, TensorShard]:
        """The optimizer's tensors, as `<weight's name>/<what>`."""
        return self._optimizer.shards(self.shards) if isinstance(self._optimizer, AdamW) else {}

    def _moments(self) -> dict[str, Tensor]:
        """Of those in 8 bits, the largest magnitude of each block."""
        moments = {name: shard for name, shard in self.state().items() if not name.endswith("/step")}
        return {name: x.absmax if isinstance(x, QuantizedShard) else x.local for name, x in moments.items()}

    def _beyond(self, tensors: Mapping[str, Tensor], limit: float) -> list[str]:
        """The names of the tensors that hold NaN or a magnitude above `limit`, on any rank. It syncs the host once."""
        held = {name: tensor for name, tensor in tensors.items() if tensor.numel()}
        extremes = [extreme for tensor in held.values() for extreme in tensor.detach().aminmax()]
        within = (torch.stack(extremes).abs() <= limit).view(-1, 2).all(1).tolist() if held else []
        own = [name for name, is_within in zip(held, within, strict=True) if not is_within]
        return [name for part in self.mesh.world.all_gather_object(own) for name in part]

    def _skip(self) -> None:
        self.skips_in_a_row += 1
        log.warning("The gradient is not finite, so this optimizer step is skipped.")
        if self.skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise DivergedError(
                f"The gradient was not finite in {self.skips_in_a_row} optimizer steps in a row. Lower update.lr, "
                "scale the rewards down, or check any loss term of your own. If it happens again as soon as the run "
                "resumes, move the newest checkpoint away."
            )


def _squared_norm(gradients: list[Tensor]) -> float:
    # Row by row, then in float64: one float32 sum over a whole embedding loses several digits on a CPU.
    rows = [torch.linalg.vector_norm(torch.atleast_1d(gradient), dim=-1).flatten() for gradient in gradients]
    return float(torch.cat(rows).double().square().sum()) if rows else 0.0
