"""Forwards for linear and embedding layers that allocate nothing of their weight's size."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from rollgrad import native
from rollgrad.models.patches.forwards import inherits_forward
from rollgrad.native.matmul import addmm_, beats_torch, mm


def linear_forwards(model: nn.Module, dtype: torch.dtype) -> dict[nn.Module, Callable[..., Any]]:
    """Forwards for linear and embedding layers whose backward adds straight into `weight.grad`.

    Autograd would allocate a weight-sized tensor for each micro-batch, and then add it. Where `native` has faster
    matmuls, frozen layers and no-grad passes use them here too.
    """
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for module in model.modules():
        # Under autocast a linear layer's gradient passes through a cast, so there is no matmul to fuse it with.
        if dtype == torch.float32 and inherits_forward(module, nn.Linear):
            forwards[module] = partial(_linear, module)
        elif inherits_forward(module, nn.Embedding) and module.max_norm is None and not module.scale_grad_by_freq:
            forwards[module] = partial(_embedding, module)
    return forwards


def _has_gradient(weight: Tensor) -> bool:
    return weight.is_leaf and weight.grad is not None


def _linear(layer: Any, x: Tensor) -> Tensor:
    weight = layer.weight
    if weight.requires_grad and torch.is_grad_enabled():
        custom = _has_gradient(weight)
    else:
        custom = x.is_cpu and beats_torch() and native.accepts(x, weight)
    return (_Linear.apply if custom else F.linear)(x, weight, layer.bias)


def _embedding(layer: Any, ids: Tensor) -> Tensor:
    # A sparse gradient is added to a dense one in place.
    return F.embedding(ids, layer.weight, layer.padding_idx, sparse=ids.is_cpu and _has_gradient(layer.weight))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.grad, ctx.shape = weight.grad if weight.requires_grad else None, x.shape
        ctx.save_for_backward(None if ctx.grad is None else x, weight)
        # Over-allocated, as glibc before 2.38 cannot reuse a freed block for an aligned one of just the same size.
        # Exact sizes would lose a fifth of the activations' memory to fragmentation.
        shape = torch.Size([*x.shape[:-1], len(weight)])
        out = x.new_empty(shape.numel() + 64).resize_(shape)
        mm(x.reshape(-1, x.shape[-1]), weight.T, out.view(-1, len(weight)))
        return out if bias is None else out.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        x, weight = ctx.saved_tensors
        flat = grad_output.reshape(-1, len(weight))
        if ctx.grad is not None:
            addmm_(ctx.grad, flat.T, x.reshape(-1, x.shape[-1]))
        for_input, _, for_bias = ctx.needs_input_grad
        return mm(flat, weight).view(ctx.shape) if for_input else None, None, flat.sum(0) if for_bias else None
