"""Attention over a packed batch, in which each completion sees its prompt and itself. Picks a kernel for each layer."""

from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollgrad.models.attention import cpu, varlen
from rollgrad.models.attention.params import AttentionParams
from rollgrad.native import attention as native_attention
from rollgrad.records import PrefixGroup

_QUERY_BLOCK = 512


class PackedAttention:
    """The attention function for one packed batch. It picks the fastest kernel that has what each layer needs."""

    def __init__(self, prefix_groups: Sequence[PrefixGroup], device: torch.device) -> None:
        self.prefix_groups, self.device = prefix_groups, device
        self.longest = max(len(group.prompt) + max(map(len, group.completions), default=0) for group in prefix_groups)

    @cached_property
    def _varlen(self) -> varlen.Layout:
        return varlen.Layout.of(self.prefix_groups, self.device)

    @cached_property
    def _segments(self) -> Tensor:
        segments = []
        for group in self.prefix_groups:
            prompt = (group.prompt.start, len(group.prompt))
            segments += [(*prompt, 0, 0), *((span.start, len(span), *prompt) for span in group.completions)]
        return torch.tensor(segments)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        window = params.window if params.window and params.window.size < self.longest else None
        if params.softcap is None and params.sinks is None and key.shape == value.shape:
            if window is None and native_attention.serves(query):
                return native_attention.attend(query, key, value, self._segments, params.scale)
            if window is None and query.is_cpu:
                return cpu.attend(query, key, value, self.prefix_groups, params.scale)
            if not (window and window.chunked) and varlen.serves(query, key, attend_in_blocks):
                return varlen.attend(query, key, value, self._varlen, params.scale, window)
        return attend_in_blocks(query, key, value, self.prefix_groups, params)


def attend_in_blocks(
    query: Tensor, key: Tensor, value: Tensor, prefix_groups: Sequence[PrefixGroup], params: AttentionParams
) -> Tensor:
    """Packed attention in plain torch, by blocks of queries: for any device, window, soft cap and sink."""
    sizes = [len(span) for group in prefix_groups for span in (group.prompt, *group.completions)]
    # One split each, as every slice would make a gradient the size of the whole batch.
    segments = zip(*(x.split(sizes) for x in (query, key, value)), strict=True)
    outputs = []
    for group in prefix_groups:
        prompt_query, prompt_key, prompt_value = next(segments)
        outputs += _attend_causal(prompt_query, prompt_key, prompt_value, params)
        for _ in group.completions:
            completion_query, completion_key, completion_value = next(segments)
            keys, values = torch.cat([prompt_key, completion_key]), torch.cat([prompt_value, completion_value])
            outputs += _attend_causal(completion_query, keys, values, params)
    return torch.cat(outputs)


def _attend_causal(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> list[Tensor]:
    """Causal attention, in which `key` starts at position 0 and `query` is aligned with its end."""
    outputs, position = [], len(key) - len(query)
    for block in query.split(_QUERY_BLOCK):
        seen = slice(max(params.window.start(position), 0) if params.window else 0, position + len(block))
        inputs = (block, key[seen], value[seen], position, seen.start, params)
        # Checkpointed, so that neither a block's mask nor its weights outlive it.
        outputs.append(checkpoint(_attend_block, *inputs, use_reentrant=False, preserve_rng_state=False))
        position += len(block)
    return outputs


def _attend_block(
    query: Tensor, key: Tensor, value: Tensor, position: int, first: int, params: AttentionParams
) -> Tensor:
    queries = torch.arange(position, position + len(query), device=query.device)[:, None]
    keys = torch.arange(first, first + len(key), device=query.device)
    visible = keys <= queries
    if params.window:
        visible &= keys >= params.window.start(queries)
    repeats = query.shape[1] // key.shape[1]
    query = query.transpose(0, 1)[None]
    key, value = (x.transpose(0, 1).repeat_interleave(repeats, 0)[None] for x in (key, value))
    if params.softcap is None and params.sinks is None:
        output = F.scaled_dot_product_attention(query, key, value, visible, scale=params.scale)
    else:
        output, lse = weigh(query, key, value, as_bias(visible, query.dtype), params)
        if params.sinks is not None:
            output = output * (lse - params.sinks[:, None]).sigmoid()[..., None].to(output.dtype)
    return output[0].transpose(0, 1)


def weigh(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, params: AttentionParams
) -> tuple[Tensor, Tensor]:
    """Eager attention on [batch, heads, length, d] without sinks, and the logsumexp by which results merge."""
    scores = (query @ key.mT).to(torch.promote_types(query.dtype, torch.float32)) * params.scale
    if params.softcap is not None:
        scores = (scores / params.softcap).tanh() * params.softcap
    if bias is not None:
        scores = scores + bias
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)


def as_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    # Finite, so that a fully masked query gets no weight in a merge, and no NaN.
    return torch.where(visible, 0, -1e30).to(dtype)
