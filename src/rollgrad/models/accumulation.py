"""Layers whose backward pass adds straight into the weight's existing gradient.

Autograd would make a new tensor of the weight's size for each micro-batch and then add it: a pass over memory for
every layer, and for the embeddings two more of the largest tensors in the model.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from rollgrad.models.patching import is_stock


def accumulating_forwards(model: nn.Module, dtype: torch.dtype) -> dict[nn.Module, Callable[..., Any]]:
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for module in model.modules():
        # Under autocast a linear layer's gradient passes through a cast, so there is no product to add into it.
        if dtype == torch.float32 and is_stock(module, nn.Linear):
            forwards[module] = partial(_linear, module)
        elif is_stock(module, nn.Embedding) and module.max_norm is None and not module.scale_grad_by_freq:
            forwards[module] = partial(_embedding, module)
    return forwards


def _has_gradient(weight: Tensor) -> bool:
    return weight.is_leaf and weight.grad is not None


def _linear(layer: Any, x: Tensor) -> Tensor:
    return (_Linear.apply if _has_gradient(layer.weight) else F.linear)(x, layer.weight, layer.bias)


def _embedding(layer: Any, ids: Tensor) -> Tensor:
    # A sparse gradient is added to a dense one in place.
    return F.embedding(ids, layer.weight, layer.padding_idx, sparse=ids.is_cpu and _has_gradient(layer.weight))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.total = weight.grad
        # A little too large. Many of these die at once, and glibc before 2.38 cannot put an aligned block in a gap of
        # just its size, so exact ones would leave a fifth of the activations' memory in gaps.
        shape = torch.Size([*x.shape[:-1], len(weight)])
        out = x.new_empty(shape.numel() + 64).resize_(shape)
        torch.mm(x.reshape(-1, x.shape[-1]), weight.T, out=out.view(-1, len(weight)))
        return out if bias is None else out.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        x, weight = ctx.saved_tensors
        rows = upstream.reshape(-1, len(weight))
        ctx.total.addmm_(rows.T, x.reshape(-1, x.shape[-1]))
        for_input, _, for_bias = ctx.needs_input_grad
        return (rows @ weight).view(x.shape) if for_input else None, None, rows.sum(0) if for_bias else None
