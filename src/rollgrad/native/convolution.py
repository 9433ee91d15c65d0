"""A short causal depthwise convolution over segments of tokens, with its activation fused."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rollgrad.native.library import call

_NONE = torch.empty(0)


def convolve(x: Tensor, history: Tensor, weight: Tensor, bias: Tensor | None, bounds: Tensor, *, silu: bool) -> Tensor:
    """Convolves each segment of `x`, as if its `history` came before it.

    Args:
        x: [tokens, channels].
        history: [segments, width - 1, channels].
        weight: [channels, width], with the current token's last.
        bounds: [segments + 1] int32: where each segment begins.
    """
    channels, width = weight.shape
    if x.shape != (bounds[-1], channels) or history.shape != (len(bounds) - 1, width - 1, channels):
        raise RuntimeError(f"{list(x.shape)} after {list(history.shape)} does not fit a weight of {list(weight.shape)}")
    tensors = [each.contiguous() for each in (x, history, weight.T, _NONE if bias is None else bias)]
    return _Convolution.apply(*tensors, bounds, (len(history), channels, width, int(silu)))


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.sizes = arguments
        ctx.save_for_backward(*tensors)
        out = torch.empty_like(tensors[0])
        call("convolve", (*tensors, out), *ctx.sizes)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, history, weight, bias, _ = tensors = ctx.saved_tensors
        *gradients, d_bias = map(torch.zeros_like, (x, history, weight, weight[0]))
        call("convolve_backward", (*tensors, grad_output.contiguous(), *gradients, d_bias), *ctx.sizes)
        return *gradients, d_bias if len(bias) else None, None, None
