"""Forwards for linear and embedding layers that keep nothing of their weight's size for a micro-batch.

Autograd would allocate a weight's whole gradient and then add it, and under autocast it would save each cast weight.
These add straight into `weight.grad`, and cast again in the backward pass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from rollgrad import native
from rollgrad.models.patches.forwards import inherits_forward
from rollgrad.models.patches.widening import Widened, cast, stored
from rollgrad.models.quantization import is_4bit, is_4bit_layer
from rollgrad.native.matmul import addmm_, beats_torch, mm


def linear_forwards(model: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
    """For the layers that nothing else has patched."""
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for module in model.modules():
        if inherits_forward(module, nn.Linear) or is_4bit_layer(module):
            forwards[module] = partial(linear, module)
        elif inherits_forward(module, nn.Embedding) and module.max_norm is None and not module.scale_grad_by_freq:
            forwards[module] = partial(_embedding, module)
    return forwards


def has_gradient(weight: Tensor) -> bool:
    return weight.is_leaf and weight.grad is not None


def linear(layer: Any, x: Tensor) -> Tensor:
    weight, bias, device = layer.weight, layer.bias, x.device.type
    rounds = torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if rounds else weight.dtype
    if weight.requires_grad and torch.is_grad_enabled():
        custom = has_gradient(weight)
    elif isinstance(weight, Widened):
        custom = True
    else:  # where `native` has faster matmuls, frozen layers and no-grad passes use them too
        custom = not rounds and x.is_cpu and beats_torch() and native.accepts(x, weight)
    if not custom:
        return F.linear(x, weight, bias)
    return _Linear.apply(x.to(dtype), weight, None if bias is None else bias.to(dtype))


def _embedding(layer: Any, ids: Tensor) -> Tensor:
    # A sparse gradient is added to a dense one in place.
    return F.embedding(ids, layer.weight, layer.padding_idx, sparse=has_gradient(layer.weight))


def _operand(weight: Tensor, x: Tensor) -> Tensor:
    """The weight for `mm`, which widens bfloat16 as it goes."""
    narrow = stored(weight)
    return narrow if narrow.dtype == torch.bfloat16 and not is_4bit(narrow) else cast(weight, x.dtype)


class _Linear(torch.autograd.Function):
    """Computes in the dtype of `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.grad, ctx.shape = weight.grad if weight.requires_grad else None, x.shape
        ctx.save_for_backward(None if ctx.grad is None else x, weight)
        if not x.is_cpu or x.dtype != torch.float32:
            return F.linear(x, cast(weight, x.dtype), bias)
        # Over-allocated, as glibc before 2.38 cannot reuse a freed block for an aligned one of just the same size.
        # Exact sizes would lose a fifth of the activations' memory to fragmentation.
        shape = torch.Size([*x.shape[:-1], len(weight)])
        out = x.new_empty(shape.numel() + 64).resize_(shape)
        mm(x.reshape(-1, x.shape[-1]), _operand(weight, x).T, out.view(-1, len(weight)))
        return out if bias is None else out.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        x, weight = ctx.saved_tensors
        flat = grad_output.reshape(-1, len(weight))
        if ctx.grad is not None and flat.dtype == ctx.grad.dtype:
            addmm_(ctx.grad, flat.T, x.reshape(-1, x.shape[-1]))
        elif ctx.grad is not None:
            ctx.grad += flat.T @ x.reshape(-1, x.shape[-1])
        for_input, _, for_bias = ctx.needs_input_grad
        grad_input = mm(flat, _operand(weight, flat)).view(ctx.shape) if for_input else None
        return grad_input, None, flat.sum(0) if for_bias else None
