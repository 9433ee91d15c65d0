"""RMSNorm, gated activations and RoPE, fused by torch.compile. Each saves only its inputs for backward.

Forward and backward are compiled apart, as functions without autograd on contiguous [tokens, width] tensors. A kernel
then depends on widths and dtypes alone: no token count, autocast, no_grad or checkpointing compiles it again.
"""

import logging
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from rollgrad.errors import first_line
from rollgrad.hardware import is_out_of_memory

log = logging.getLogger(__name__)

Activation = Literal["silu", "gelu", "gelu_tanh"]
Formula = Callable[..., tuple[Tensor, ...]]

# Inductor tunes a kernel for the size that it first sees. This is a guess at a small micro-batch.
_TUNING_TOKENS = 2048
# One thread, as a pool of workers costs more than it saves on kernels this small. Deterministic, so that timing does
# not choose a reduction's order: tensor-parallel ranks must agree on the activations that they all compute.
_OPTIONS: dict[str, Any] = {"compile_threads": 1, "deterministic": True}


class Compiler:
    """Runs formulas, each compiled on its first use with a set of widths and dtypes. If not `enabled`, as they are."""

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled  # until a compilation fails
        self._kernels: dict[Hashable, Formula] = {}

    def run(self, formula: Formula, tensors: tuple[Tensor, ...], *constants: Hashable) -> tuple[Tensor, ...]:
        """`tensors` are [tokens, width], the first among them, or [width]."""
        tensors = tuple(tensor.detach().contiguous() for tensor in tensors)
        with torch.autocast(tensors[0].device.type, torch.bfloat16, enabled=False, cache_enabled=False):
            # torch.compile would specialise on 0 tokens and on 1.
            kernel = self._kernel(formula, tensors, constants) if len(tensors[0]) > 1 else formula
            # Detached, as autograd lets no one modify a view that a custom function returns.
            return tuple(result.detach() for result in kernel(*tensors, *constants))

    def _kernel(self, formula: Formula, tensors: tuple[Tensor, ...], constants: tuple[Hashable, ...]) -> Formula:
        key = (formula, tensors[0].device, constants, *((tensor.shape[-1], tensor.dtype) for tensor in tensors))
        if key not in self._kernels and self.enabled:
            try:
                self._kernels[key] = _compile(formula, tensors, constants)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self.enabled = False
                log.warning("Compiled layers failed their check (%s). They run unfused.", first_line(error))
        return self._kernels.get(key, formula)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype) -> Tensor:
        """(offset + weight) * x / sqrt(mean(x^2) + eps), over the last dimension, in `dtype`."""
        return _RMSNorm.apply(self, x.reshape(-1, x.shape[-1]), weight, eps, offset, dtype).view(x.shape)

    def gated(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        """activation(gate) * up."""
        return _Gated.apply(self, gate.flatten(0, -2), up.flatten(0, -2), activation).view(gate.shape)

    def rope(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """x * cos + rotate_half(x) * sin, for both x [tokens, heads, d], and constant `cos` and `sin` [tokens, d]."""
        rotated = _RoPE.apply(self, query.flatten(1), key.flatten(1), cos, sin)
        return rotated[0].view(query.shape), rotated[1].view(key.shape)


def _compile(formula: Any, tensors: tuple[Tensor, ...], constants: tuple[Hashable, ...]) -> Formula:
    """Compiles the formula for any number of tokens, and checks it on made-up inputs."""
    # Dynamo allows a code object eight variants, and several models can need more, so each variant gets its own.
    copy = FunctionType(formula.__code__.replace(), formula.__globals__, formula.__name__)
    kernel = torch.compile(copy, dynamic=False, options=_OPTIONS)
    generator, inputs = torch.Generator().manual_seed(0), []
    for tensor in tensors:
        shape = (_TUNING_TOKENS, tensor.shape[1]) if tensor.ndim == 2 else tensor.shape
        inputs.append(torch.randn(shape, generator=generator).to(tensor))
        if tensor.ndim == 2:
            torch._dynamo.mark_dynamic(inputs[-1], 0)
    for fused, plain in zip(kernel(*inputs, *constants), formula(*inputs, *constants), strict=True):
        tolerance = max(1e-5, torch.finfo(plain.dtype).eps)
        if not (fused - plain).float().norm() <= tolerance * plain.float().norm():
            raise ArithmeticError("their results differ")
    return kernel


def _normalised(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rstd = (x.float().square().mean(1, keepdim=True) + eps).rsqrt()
    return x.float() * rstd, rstd


def _norm(x: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype) -> tuple[Tensor]:
    return ((_normalised(x, eps)[0] * (weight.float() + offset)).to(dtype),)


def _norm_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor]:
    (unit, rstd), scaled = _normalised(x, eps), grad.float() * (weight.float() + offset)
    return (((scaled - unit * (scaled * unit).mean(1, keepdim=True)) * rstd).to(x.dtype),)


def _norm_weight_backward(grad: Tensor, x: Tensor, eps: float) -> tuple[Tensor]:
    return ((grad.float() * _normalised(x, eps)[0]).sum(0),)


def activate(x: Tensor, activation: Activation) -> Tensor:
    return F.silu(x) if activation == "silu" else F.gelu(x, approximate="none" if activation == "gelu" else "tanh")


def _gated(gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor]:
    return ((activate(gate.float(), activation) * up.float()).to(torch.promote_types(gate.dtype, up.dtype)),)


def _gated_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    x, grad_activated = gate.float(), grad.float() * up.float()
    if activation == "silu":
        grad_gate = torch.ops.aten.silu_backward(grad_activated, x)
    else:
        grad_gate = torch.ops.aten.gelu_backward(
            grad_activated, x, approximate="none" if activation == "gelu" else "tanh"
        )
    return grad_gate.to(gate.dtype), (grad.float() * activate(x, activation)).to(up.dtype)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
    # As [tokens, heads, 2, d / 2], where swapping the halves is a flip. It needs no concatenation, so it is one kernel.
    x, cos, sin = (each.float().unflatten(1, (-1, 2, cos.shape[1] // 2)) for each in (x, cos, sin))
    sin = sin * torch.arange(-1, 2, 2, device=x.device)[:, None]
    return (x * cos + ((x * sin).flip(2) if transposed else x.flip(2) * sin)).flatten(1)


def _rope(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, transposed: bool, dtypes: tuple[torch.dtype, torch.dtype]
) -> tuple[Tensor, Tensor]:
    return _rotate(query, cos, sin, transposed).to(dtypes[0]), _rotate(key, cos, sin, transposed).to(dtypes[1])


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, compiler: Compiler, x: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.run, ctx.eps, ctx.offset = compiler.run, eps, offset
        return compiler.run(_norm, (x, weight), eps, offset, dtype)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        (grad_x,) = ctx.run(_norm_backward, (grad, x, weight), ctx.eps, ctx.offset)
        grad_weight = ctx.run(_norm_weight_backward, (grad, x), ctx.eps)[0] if ctx.needs_input_grad[2] else None
        return None, grad_x, grad_weight, None, None, None


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compiler: Compiler, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.run, ctx.activation = compiler.run, activation
        return compiler.run(_gated, (gate, up), activation)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.run(_gated_backward, (grad, *ctx.saved_tensors), ctx.activation), None


class _RoPE(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compiler: Compiler, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Any:
        ctx.save_for_backward(cos, sin)
        ctx.run, ctx.dtypes = compiler.run, (query.dtype, key.dtype)
        promoted = tuple(torch.promote_types(dtype, cos.dtype) for dtype in ctx.dtypes)
        return compiler.run(_rope, (query, key, cos, sin), False, promoted)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.run(_rope, (*grads, *ctx.saved_tensors), True, ctx.dtypes), None, None
