"""Shared-prefix attention from torch's CPU flash kernel, with no mask and no copy of the prompt's keys.

Every segment attends causally to itself; then all that follows a prefix attends to it in one call; the results
merge by their logsumexps (cascade attention). Given the merged output and LSE, each part's backward is exact.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rollgrad.records import PrefixGroup

flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def attend(query: Tensor, key: Tensor, value: Tensor, prefix_groups: Sequence[PrefixGroup], scale: float) -> Tensor:
    query, key, value = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
    return _SharedPrefix.apply(query, key, value, prefix_groups, scale)


class _SharedPrefix(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, prefix_groups: Sequence[PrefixGroup], scale: float
    ) -> Tensor:
        output = query.new_empty(query.shape)
        lse = query.new_empty(query.shape[:2], dtype=torch.promote_types(query.dtype, torch.float32))
        for span, count in _runs(prefix_groups):
            part, part_lse = flash(*(_batch(x, span, count) for x in (query, key, value)), is_causal=True, scale=scale)
            _batch(output, span, count).copy_(part)
            _batch(lse, span, count).copy_(part_lse)
        for group in prefix_groups:
            for prefix, tokens in group.prefixes.items():
                part, part_lse = flash(_batch(query, tokens), _batch(key, prefix), _batch(value, prefix), scale=scale)
                causal_lse = _batch(lse, tokens)
                _batch(output, tokens).lerp_(part, (part_lse - causal_lse).sigmoid_()[..., None].to(part.dtype))
                causal_lse.copy_(causal_lse.logaddexp(part_lse))
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.prefix_groups, ctx.scale = prefix_groups, scale
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse = ctx.saved_tensors
        grad_output = grad_output.contiguous()
        totals = [x.new_empty(x.shape) for x in (query, key, value)]

        def gradients(queries: range, keys: range, count: int, causal: bool) -> Iterator[tuple[Tensor, Tensor]]:
            """For this part's query, key and value: the view that its gradient belongs in, and that gradient."""
            spans = (queries, queries, keys, keys, queries, queries)
            inputs = zip((grad_output, query, key, value, output, lse), spans, strict=True)
            parts = _flash_backward(*(_batch(x, span, count) for x, span in inputs), 0.0, causal, scale=ctx.scale)
            for total, span, part in zip(totals, (queries, keys, keys), parts, strict=True):
                yield _batch(total, span, count), part

        for span, count in _runs(ctx.prefix_groups):
            for total, part in gradients(span, span, count, causal=True):
                total.copy_(part)
        for group in ctx.prefix_groups:
            for prefix, tokens in group.prefixes.items():
                for total, part in gradients(tokens, prefix, 1, causal=False):
                    total.add_(part)
        return *totals, None, None


def _runs(prefix_groups: Sequence[PrefixGroup]) -> Iterator[tuple[range, int]]:
    """Runs of adjacent segments of equal length, which make one batch: each run's tokens and segment count."""
    for _, equal in groupby((span for group in prefix_groups for span in group.segments), key=len):
        segments = list(equal)
        yield range(segments[0].start, segments[-1].stop), len(segments)


def _batch(tensor: Tensor, span: range, count: int = 1) -> Tensor:
    """A [count, heads, length, ...] view of [tokens, heads, ...]."""
    return tensor[span.start : span.stop].unflatten(0, (count, -1)).transpose(1, 2)
