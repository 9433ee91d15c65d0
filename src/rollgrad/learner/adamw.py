"""AdamW, with its moments in float32 or in 8 bits, on the weights' device or offloaded to the host."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rollgrad.parallel import TensorShard
from rollgrad.storage.quantized import BLOCK, Codebook, QuantizedShard

MIN_8BIT_ELEMENTS = 4096  # as in bitsandbytes: norms and biases keep float32 moments, which cost little
_EPSILON = 1e-8
_MOMENTS = ("exp_avg", "exp_avg_sq")
_ABSMAX = ("exp_avg_absmax", "exp_avg_sq_absmax")
# Elements that are widened, or brought to the device, at a time. A CPU's stay in its cache; the GPU's is a guess.
_CHUNK = {"cpu": 2**17, "cuda": 2**24}


class AdamW(torch.optim.Optimizer):
    """Allocates its state at once: a checkpoint is read into it, and a run that does not fit fails at its start."""

    def __init__(
        self,
        groups: list[dict[str, Any]],
        shards: Iterable[TensorShard],
        *,
        betas: tuple[float, float],
        weight_decay: float,
        eight_bit: bool,
        offload: bool,
    ) -> None:
        """The groups' `params` are the local tensors of `shards`. With `offload` they are on a GPU."""
        super().__init__(groups, {})
        self._betas, self._weight_decay, self._offload = betas, weight_decay, offload
        for shard in shards:
            weight = shard.local
            place: dict[str, Any] = {"device": "cpu", "pin_memory": True} if offload else {"device": weight.device}
            self.state[weight] = state = {"step": torch.zeros((), dtype=torch.float32, device="cpu")}
            # By the size of the full tensor, so that it is the same in every layout.
            if eight_bit and math.prod(shard.shape) >= MIN_8BIT_ELEMENTS:
                state |= {name: torch.zeros(weight.shape, dtype=torch.uint8, **place) for name in _MOMENTS}
                blocks = -(-weight.numel() // BLOCK)
                state |= {name: torch.zeros(blocks, dtype=torch.float32, **place) for name in _ABSMAX}
            elif offload:
                state |= {name: torch.zeros(weight.shape, dtype=weight.dtype, **place) for name in _MOMENTS}
            else:
                state |= {name: torch.zeros_like(weight) for name in _MOMENTS}
        self._device = weight.device
        self._maps = [codebook.values.to(self._device) for codebook in codebooks()] if eight_bit else []

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        steps = [state["step"] for state in self.state.values()]
        torch._foreach_add_(steps, 1)
        step = int(steps[0])  # every weight takes every step
        for group in self.param_groups:
            whole = []
            for weight in group["params"]:
                state = self.state[weight]
                if self._offload or _is_8bit(state):
                    self._update_in_chunks(weight, state, group["lr"], step)
                else:
                    whole.append((weight, weight.grad, *(state[name] for name in _MOMENTS)))
            if whole:
                self._update_float32(whole, group["lr"], step)

    def shards(self, weights: dict[str, TensorShard]) -> dict[str, TensorShard]:
        """The state of these weights, as `<weight's name>/<what>`, sharded as they are. It shares its memory."""
        if self._offload:
            torch.cuda.synchronize(self._device)  # the last step's copies may still be on their way
        shards: dict[str, TensorShard] = {}
        for name, weight in weights.items():
            state = self.state[weight.local]
            shards |= {f"{name}/{what}": weight.like(state[what]) for what in ("step", *_MOMENTS)}
            for what, absmax, codebook in zip(_MOMENTS, _ABSMAX, codebooks(), strict=True) if _is_8bit(state) else ():
                place = vars(shards[f"{name}/{what}"])
                shards[f"{name}/{what}"] = QuantizedShard(**place, absmax=state[absmax], codebook=codebook)
        return shards

    def _update_in_chunks(self, weight: Tensor, state: dict[str, Tensor], lr: float, step: int) -> None:
        assert weight.grad is not None
        dense, size = weight.contiguous(), _CHUNK[self._device.type]
        parts = [x.view(-1).split(size) for x in (dense, weight.grad.contiguous(), *(state[n] for n in _MOMENTS))]
        parts += [state[name].split(size // BLOCK) for name in _ABSMAX if name in state]
        for chunk, gradient, *stored in zip(*parts, strict=True) if weight.numel() else ():
            # Copies and kernels are on one stream, so they keep their order while the host goes on.
            moments = [tensor.to(self._device, non_blocking=True) for tensor in stored]
            if _is_8bit(state):
                self._update_8bit(chunk, gradient, moments[:2], moments[2:], lr, step)
            else:
                self._update_float32([(chunk, gradient, *moments)], lr, step)
            for host, updated in zip(stored, moments, strict=True) if self._offload else ():
                host.copy_(updated, non_blocking=True)
        if not weight.is_contiguous():
            weight.copy_(dense)

    def _update_float32(self, rows: Sequence[Sequence[Tensor]], lr: float, step: int) -> None:
        """Each row is a weight, its gradient and its two moments. It is the kernel of torch's fused AdamW."""
        weights, gradients, firsts, seconds = map(list, zip(*rows, strict=True))
        steps = [torch.full((), step, dtype=torch.float32, device=self._device)] * len(rows)
        torch._fused_adamw_(
            *(weights, gradients, firsts, seconds, [], steps),
            lr=lr,
            beta1=self._betas[0],
            beta2=self._betas[1],
            weight_decay=self._weight_decay,
            eps=_EPSILON,
            amsgrad=False,
            maximize=False,
        )

    def _update_8bit(
        self, weight: Tensor, gradient: Tensor, codes: list[Tensor], absmax: list[Tensor], lr: float, step: int
    ) -> None:
        if weight.is_cuda:
            # The operator, since its wrapper in bitsandbytes.functional only adds a check of the devices.
            torch.ops.bitsandbytes.optimizer_update_8bit_blockwise(
                *("adam", gradient, weight, *codes, *self._betas, 0.0, 0.0, _EPSILON, step, lr, *self._maps, *absmax),
                weight_decay=self._weight_decay,
                gnorm_scale=1.0,
            )
            return
        moments = [codebook.decode(*stored) for codebook, *stored in zip(codebooks(), codes, absmax, strict=True)]
        self._update_float32([(weight, gradient, *moments)], lr, step)
        for codebook, moment, *stored in zip(codebooks(), moments, codes, absmax, strict=True):
            torch._foreach_copy_(stored, codebook.encode(moment))


@cache
def codebooks() -> tuple[Codebook, Codebook]:
    """Those of the first and the second moment: bitsandbytes' dynamic maps."""
    from bitsandbytes.functional import create_dynamic_map

    signed, unsigned = create_dynamic_map(signed=True), create_dynamic_map(signed=False)
    # No 0: a second moment that rounded to it while the first did not would leave only epsilon to divide by.
    unsigned[0] = unsigned[1] / 2
    return Codebook(signed), Codebook(unsigned)


def _is_8bit(state: dict[str, Tensor]) -> bool:
    return _ABSMAX[0] in state
