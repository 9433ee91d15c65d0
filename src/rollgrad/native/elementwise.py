"""Fused RMSNorm, SwiGLU and RoPE. Each takes one pass, and saves only its inputs for backward."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rollgrad.native.library import call

_NORM_PARTS = 32  # chunks of rows, each with a partial sum of the weight's gradient


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """weight * x / sqrt(mean(x^2) + eps), over the last dimension."""
    if weight.shape != x.shape[-1:]:
        raise RuntimeError(f"a weight of shape {list(weight.shape)} cannot scale rows of {x.shape[-1]}")
    x, weight = x.contiguous(), weight.contiguous()
    return _RMSNorm.apply(x, weight, eps) if torch.is_grad_enabled() else _rms_norm(x, weight, eps)[0]


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up."""
    if gate.shape != up.shape:
        raise RuntimeError(f"gate {list(gate.shape)} and up {list(up.shape)} differ in shape")
    gate, up = gate.contiguous(), up.contiguous()
    return _SwiGLU.apply(gate, up) if torch.is_grad_enabled() else _swiglu(gate, up)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x * cos + rotate_half(x) * sin, for x [tokens, heads, d] and constant `cos` and `sin` [tokens, d]."""
    if not cos.shape == sin.shape == (x.shape[0], x.shape[2]) or x.shape[2] % 2:
        raise RuntimeError(f"angles of shape {list(cos.shape)} cannot rotate {list(x.shape)}")
    x, cos, sin = x.contiguous(), cos.contiguous(), sin.contiguous()
    return _RoPE.apply(x, cos, sin) if torch.is_grad_enabled() else _rope(x, cos, sin, transposed=False)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    out, rstd = torch.empty_like(x), x.new_empty(x.shape[:-1].numel())
    call("rms_norm", (x, weight, out, rstd), rstd.numel(), weight.numel(), float(eps))
    return out, rstd


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    out = torch.empty_like(gate)
    call("swiglu", (gate, up, out), out.numel())
    return out


def _rope(x: Tensor, cos: Tensor, sin: Tensor, *, transposed: bool) -> Tensor:
    out = torch.empty_like(x)
    call("rope", (x, cos, sin, out), *x.shape, int(transposed))
    return out


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out, rstd = _rms_norm(x, weight, eps)
        ctx.save_for_backward(x, weight, rstd)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, rstd = ctx.saved_tensors
        d_x, d_weight = torch.empty_like(x), x.new_zeros(_NORM_PARTS, len(weight))
        sizes = (len(rstd), len(weight), _NORM_PARTS)
        call("rms_norm_backward", (grad_output.contiguous(), x, weight, rstd, d_x, d_weight), *sizes)
        return d_x, d_weight.sum(0), None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _swiglu(gate, up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        d_gate, d_up = torch.empty_like(gate), torch.empty_like(gate)
        call("swiglu_backward", (grad_output.contiguous(), gate, up, d_gate, d_up), gate.numel())
        return d_gate, d_up


class _RoPE(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rope(x, cos, sin, transposed=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        return _rope(grad_output.contiguous(), *ctx.saved_tensors, transposed=True), None, None
