"""The linear recurrence of `ScanInputs`, token by token: over a packed batch with gradients, or over cached states."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rollgrad.native.library import call

_NONE = torch.empty(0)


@dataclass(frozen=True)
class ScanInputs:
    """A gated linear recurrence. Each head has a state S of [key dim, value dim], and for each token:

        S = exp(log_decay) * S
        S = S + key (x) update,  where update = beta * (value - key @ S), or with no `beta` the value itself
        output = scale * query @ S

    With `beta` it is the gated delta rule, and without it Mamba-2's scan.
    """

    query: Tensor  # [tokens, key heads, key dim]. Neighbouring heads may share one key head
    key: Tensor
    value: Tensor  # [tokens, heads, value dim]
    log_decay: Tensor  # [tokens, heads, 1 or key dim]
    beta: Tensor | None = None  # [tokens, heads]
    scale: float = 1.0
    normalizes: bool = False  # queries and keys are first divided by sqrt(sum of squares + 1e-6)

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.value.shape[1], self.key.shape[2], self.value.shape[2]

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in (self.query, self.key, self.value, self.log_decay, self.beta) if x is not None]

    def with_tensors(self, *tensors: Tensor) -> Self:
        """The same recurrence on others, in the order of `tensors`."""
        named: dict[str, Any] = dict(zip(("query", "key", "value", "log_decay", "beta"), tensors, strict=False))
        return replace(self, **named)


def scan_packed(inputs: ScanInputs, bounds: Tensor, groups: Tensor) -> Tensor:
    """[tokens, heads, value dim]. A group's first segment starts from zeros, and its others from that one's last state.

    Args:
        bounds: [segments + 1] int32: the token at which each segment begins. None is empty.
        groups: [groups + 1] int64: the segment at which each group begins.
    """
    return _PackedScan.apply(inputs, bounds, groups, *_laid_out(inputs, bounds).tensors)


def scan_cached(inputs: ScanInputs, bounds: Tensor, states: Tensor, slots: Tensor) -> Tensor:
    """[tokens, heads, value dim], with no gradient.

    Args:
        states: [slots, heads, key dim, value dim], contiguous within a slot.
        slots: [2, segments] int64: the state that each segment starts from, and where it leaves its last.
    """
    if states.shape[1:] != inputs.state_shape or slots.shape != (2, len(bounds) - 1):
        raise RuntimeError(f"states of {list(states.shape)} do not fit values of {list(inputs.value.shape)}")
    inputs, out = _laid_out(inputs, bounds), states.new_empty(inputs.value.shape)
    tensors = (*_described(inputs), bounds, slots.contiguous(), states, out)
    call("scan_cached", tensors, len(bounds) - 1, states.stride(0), float(inputs.scale))
    return out


def _laid_out(inputs: ScanInputs, bounds: Tensor) -> ScanInputs:
    """In float32. Queries, keys and values may have gaps between tokens, as slices of one projection do."""
    (heads, key_dim, _), tokens = inputs.state_shape, int(bounds[-1])
    fits = inputs.query.shape == inputs.key.shape and heads % inputs.key.shape[1] == 0
    fits &= inputs.log_decay.shape[1:] in ((heads, 1), (heads, key_dim))
    fits &= inputs.beta is None or inputs.beta.shape == (tokens, heads)
    if not fits or any(len(x) != tokens for x in inputs.tensors):
        raise RuntimeError(f"a scan of {tokens} tokens cannot take {[list(x.shape) for x in inputs.tensors]}")
    tensors = [x.float() for x in inputs.tensors]
    projections = [x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous() for x in tensors[:3]]
    return inputs.with_tensors(*projections, *(x.contiguous() for x in tensors[3:]))


def _described(inputs: ScanInputs) -> tuple[Tensor, Tensor]:
    """The addresses and the sizes in the kernels' `Inputs`."""
    tensors, (heads, key_dim, value_dim) = [*inputs.tensors, _NONE][:5], inputs.state_shape
    sizes = heads, inputs.key.shape[1], key_dim, value_dim, inputs.log_decay.shape[2], inputs.normalizes
    return torch.tensor([x.data_ptr() for x in tensors]), torch.tensor([*(x.stride(0) for x in tensors[:3]), *sizes])


class _PackedScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: ScanInputs, bounds: Tensor, groups: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.settings, ctx.layout = inputs.with_tensors(*[_NONE] * len(tensors)), (bounds, groups)
        inputs, out = inputs.with_tensors(*tensors), tensors[2].new_empty(tensors[2].shape)
        call("scan_packed", (*_described(inputs), bounds, groups, out), len(groups) - 1, float(inputs.scale))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, (bounds, groups) = ctx.settings.with_tensors(*ctx.saved_tensors), ctx.layout
        tokens, key_heads, key_dim = inputs.key.shape
        by_head = grad_output.new_zeros(2, tokens, key_heads, inputs.value.shape[1] // key_heads, key_dim)
        others = [x.new_zeros(x.shape) for x in inputs.tensors[2:]]
        tensors = (*_described(inputs), bounds, groups, grad_output.contiguous(), *[*by_head, *others, _NONE][:5])
        call("scan_packed_backward", tensors, len(groups) - 1, float(inputs.scale))
        return None, None, None, *(by_head.sum(3) if by_head.shape[3] > 1 else by_head.squeeze(3)), *others
