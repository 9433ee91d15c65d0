"""RMS norm, SwiGLU and the rotary embedding, each in one pass, and saving only its inputs for the backward pass."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rollgrad.native.library import call

_NORM_PARTS = 32  # of the rows, each with its own sum for the weight's gradient


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """weight * x / sqrt(mean(x^2) + eps), over the last dimension."""
    if weight.shape != x.shape[-1:]:
        raise ValueError(f"a weight of shape {list(weight.shape)} cannot scale rows of {x.shape[-1]}")
    x, weight = x.contiguous(), weight.contiguous()
    return _RMSNorm.apply(x, weight, eps) if torch.is_grad_enabled() else _normalise(x, weight, eps)[0]


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up."""
    if gate.shape != up.shape:
        raise ValueError(f"gate {list(gate.shape)} and up {list(up.shape)} differ in shape")
    gate, up = gate.contiguous(), up.contiguous()
    return _SwiGLU.apply(gate, up) if torch.is_grad_enabled() else _gated(gate, up)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x * cos + (-x's second half, x's first half) * sin, for x [rows, heads, width] and constant [rows, width]."""
    if not cos.shape == sin.shape == (x.shape[0], x.shape[2]) or x.shape[2] % 2:
        raise ValueError(f"angles of shape {list(cos.shape)} cannot rotate {list(x.shape)}")
    x, cos, sin = x.contiguous(), cos.contiguous(), sin.contiguous()
    return _Rotation.apply(x, cos, sin) if torch.is_grad_enabled() else _rotated(x, cos, sin, transposed=False)


def _normalise(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    out, inverse = torch.empty_like(x), x.new_empty(x.shape[:-1].numel())
    call("rms_norm", (x, weight, out, inverse), inverse.numel(), weight.numel(), float(eps))
    return out, inverse


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    out = torch.empty_like(gate)
    call("swiglu", (gate, up, out), out.numel())
    return out


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, *, transposed: bool) -> Tensor:
    out = torch.empty_like(x)
    call("rotate", (x, cos, sin, out), *x.shape, int(transposed))
    return out


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out, inverse = _normalise(x, weight, eps)
        ctx.save_for_backward(x, weight, inverse)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, inverse = ctx.saved_tensors
        d_x, d_weight = torch.empty_like(x), x.new_zeros(_NORM_PARTS, len(weight))
        sizes = (len(inverse), len(weight), _NORM_PARTS)
        call("rms_norm_backward", (upstream.contiguous(), x, weight, inverse, d_x, d_weight), *sizes)
        return d_x, d_weight.sum(0), None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _gated(gate, up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        d_gate, d_up = torch.empty_like(gate), torch.empty_like(gate)
        call("swiglu_backward", (upstream.contiguous(), gate, up, d_gate, d_up), gate.numel())
        return d_gate, d_up


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin, transposed=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return _rotated(upstream.contiguous(), *ctx.saved_tensors, transposed=True), None, None
