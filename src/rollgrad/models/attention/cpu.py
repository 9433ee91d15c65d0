"""Shared-prefix attention from torch's CPU flash kernel, with no mask and no copy of the prompt's keys.

Every segment attends causally to itself; then all of a prompt's completions attend to it in one call; the two results
merge by their softmax masses. Given the merged output and mass, the backward kernel gives each part's exact share.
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
        log_mass = query.new_empty(query.shape[:2], dtype=torch.promote_types(query.dtype, torch.float32))
        for rows, count in _runs(prefix_groups):
            part, mass = flash(*(_batch(x, rows, count) for x in (query, key, value)), is_causal=True, scale=scale)
            _batch(output, rows, count).copy_(part)
            _batch(log_mass, rows, count).copy_(mass)
        for group in prefix_groups:
            if group.completion_tokens:
                prompt = (_batch(x, group.prompt) for x in (key, value))
                part, mass = flash(_batch(query, group.completion_tokens), *prompt, scale=scale)
                own_mass = _batch(log_mass, group.completion_tokens)
                _batch(output, group.completion_tokens).lerp_(
                    part, (mass - own_mass).sigmoid_()[..., None].to(part.dtype)
                )
                own_mass.copy_(own_mass.logaddexp(mass))
        ctx.save_for_backward(query, key, value, output, log_mass)
        ctx.prefix_groups, ctx.scale = prefix_groups, scale
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_mass = ctx.saved_tensors
        upstream = upstream.contiguous()
        totals = [x.new_empty(x.shape) for x in (query, key, value)]

        def gradients(queries: range, keys: range, count: int, causal: bool) -> Iterator[tuple[Tensor, Tensor]]:
            """Where the gradients of this part's query, key and value belong, and what they are."""
            inputs = zip(
                (upstream, query, key, value, output, log_mass),
                (queries, queries, keys, keys, queries, queries),
                strict=True,
            )
            parts = _flash_backward(*(_batch(x, rows, count) for x, rows in inputs), 0.0, causal, scale=ctx.scale)
            for total, rows, part in zip(totals, (queries, keys, keys), parts, strict=True):
                yield _batch(total, rows, count), part

        for rows, count in _runs(ctx.prefix_groups):
            for total, part in gradients(rows, rows, count, causal=True):
                total.copy_(part)
        for group in ctx.prefix_groups:
            if group.completion_tokens:
                for total, part in gradients(group.completion_tokens, group.prompt, 1, causal=False):
                    total.add_(part)
        return *totals, None, None


def _runs(prefix_groups: Sequence[PrefixGroup]) -> Iterator[tuple[range, int]]:
    """The rows of each run of neighbouring segments of one length, and how many segments it has."""
    for _, equal in groupby((rows for group in prefix_groups for rows in (group.prompt, *group.completions)), key=len):
        segments = list(equal)
        yield range(segments[0].start, segments[-1].stop), len(segments)


def _batch(tensor: Tensor, rows: range, count: int = 1) -> Tensor:
    """A [count, heads, length, ...] view of [rows, heads, ...]."""
    return tensor[rows.start : rows.stop].unflatten(0, (count, -1)).transpose(1, 2)
