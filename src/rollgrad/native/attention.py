"""Attention over a packed batch, with gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rollgrad.native import library

# Each thread sums a private copy of the keys' gradients. With more, torch's own kernel is the better choice.
_MAX_THREADS = 8


def accepts(query: Tensor) -> bool:
    few_threads = torch.get_num_threads() <= _MAX_THREADS
    return few_threads and library.accepts(query) and query.shape[2] % library.panel_width() == 0


def attend(query: Tensor, key: Tensor, value: Tensor, segments: Tensor, scale: float) -> Tensor:
    """Causal attention within segments, each of which may also attend to one earlier segment, its prefix.

    `query` is [tokens, heads, d], and `key` and `value` are [tokens, kv heads, d]. `segments` is [count, 4] int64, in
    token order: start, length, prefix start and prefix length (0 for none).
    """
    return _Attention.apply(query.contiguous(), key.contiguous(), value.contiguous(), segments, float(scale))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, segments: Tensor, scale: float) -> Tensor:
        output, lse = torch.empty_like(query), query.new_empty(query.shape[:2])
        ctx.scalars = (len(segments), *query.shape, key.shape[1], scale)
        library.call("attention", (query, key, value, segments, output, lse), *ctx.scalars)
        ctx.save_for_backward(query, key, value, segments, output, lse)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        saved, parts = ctx.saved_tensors, torch.get_num_threads()
        d_query, (d_key, d_value) = torch.empty_like(saved[0]), saved[1].new_zeros(2, parts, *saved[1].shape)
        library.call(
            "attention_backward", (*saved, grad_output.contiguous(), d_query, d_key, d_value), parts, *ctx.scalars
        )
        return d_query, d_key.sum(0), d_value.sum(0), None, None
