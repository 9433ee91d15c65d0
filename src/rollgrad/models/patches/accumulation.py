"""Layers whose backward pass adds straight into the weight's existing gradient.

Autograd would make a new tensor of the weight's size for each micro-batch and then add it: a pass over memory for
every layer, and for the embeddings two more of the largest tensors in the model. Where `native` has faster products,
frozen layers and passes without a gradient come here too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from rollgrad.models.patches.forwards import is_kind
from rollgrad.native import serves
from rollgrad.native.matmul import beats_torch, multiply, multiply_into


def accumulating_forwards(model: nn.Module, dtype: torch.dtype) -> dict[nn.Module, Callable[..., Any]]:
    """For a layer whose forward has been replaced, as by the sampler, the caller must leave it out."""
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for module in model.modules():
        # Under autocast a linear layer's gradient passes through a cast, so there is no product to add into it.
        if dtype == torch.float32 and is_kind(module, nn.Linear):
            forwards[module] = partial(_linear, module)
        elif is_kind(module, nn.Embedding) and module.max_norm is None and not module.scale_grad_by_freq:
            forwards[module] = partial(_embedding, module)
    return forwards


def _has_gradient(weight: Tensor) -> bool:
    return weight.is_leaf and weight.grad is not None


def _linear(layer: Any, x: Tensor) -> Tensor:
    weight = layer.weight
    if weight.requires_grad and torch.is_grad_enabled():
        is_ours = _has_gradient(weight)
    else:
        is_ours = x.is_cpu and beats_torch() and serves(x, weight)
    return (_Linear.apply if is_ours else F.linear)(x, weight, layer.bias)


def _embedding(layer: Any, ids: Tensor) -> Tensor:
    # A sparse gradient is added to a dense one in place.
    return F.embedding(ids, layer.weight, layer.padding_idx, sparse=ids.is_cpu and _has_gradient(layer.weight))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.total, ctx.shape = weight.grad if weight.requires_grad else None, x.shape
        ctx.save_for_backward(None if ctx.total is None else x, weight)
        # A little too large. Many of these die at once, and glibc before 2.38 cannot put an aligned block in a gap of
        # just its size, so exact ones would leave a fifth of the activations' memory in gaps.
        shape = torch.Size([*x.shape[:-1], len(weight)])
        out = x.new_empty(shape.numel() + 64).resize_(shape)
        multiply(x.reshape(-1, x.shape[-1]), weight.T, out.view(-1, len(weight)))
        return out if bias is None else out.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        x, weight = ctx.saved_tensors
        rows = upstream.reshape(-1, len(weight))
        if ctx.total is not None:
            multiply_into(ctx.total, rows.T, x.reshape(-1, x.shape[-1]))
        for_input, _, for_bias = ctx.needs_input_grad
        return multiply(rows, weight).view(ctx.shape) if for_input else None, None, rows.sum(0) if for_bias else None
