"""A layer's attention parameters, and the eager implementation that defines what they mean."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollgrad.records import PrefixGroup

_QUERY_BLOCK = 512


@dataclass(frozen=True)
class Window:
    """A sliding window of `size` positions or, if `chunked`, chunked attention with chunks of `size`."""

    size: int
    chunked: bool

    def start(self, position: Any) -> Any:
        """The first position that `position`, an int or a tensor, can see. It may be negative."""
        return position - position % self.size if self.chunked else position - self.size + 1


@dataclass(frozen=True)
class AttentionParams:
    scale: float
    window: Window | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: a further logit in each softmax, with no value


# Query [tokens, heads, d], key and value [tokens, kv heads, d], to [tokens, heads, d].
Attend = Callable[[Tensor, Tensor, Tensor, AttentionParams], Tensor]


def attend_in_blocks(
    query: Tensor, key: Tensor, value: Tensor, prefix_groups: Sequence[PrefixGroup], params: AttentionParams
) -> Tensor:
    """Packed attention in plain torch, by blocks of queries: for any device, window, soft cap and sink."""
    spans = [span for group in prefix_groups for span in group.segments]
    # One split each, as every slice would make a gradient the size of the whole batch.
    queries, keys, values = (dict(zip(spans, x.split(list(map(len, spans))), strict=True)) for x in (query, key, value))
    outputs = []
    for context in (context for group in prefix_groups for context in group.contexts):
        seen = (torch.cat([x[span] for span in context]) if context[1:] else x[context[0]] for x in (keys, values))
        outputs += attend_causal(queries[context[-1]], next(seen), next(seen), params)
    return torch.cat(outputs)


def attend_causal(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> list[Tensor]:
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
        output, lse = attention_with_lse(query, key, value, mask_to_bias(visible, query.dtype), params)
        if params.sinks is not None:
            output = output * (lse - params.sinks[:, None]).sigmoid()[..., None].to(output.dtype)
    return output[0].transpose(0, 1)


def attention_with_lse(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, params: AttentionParams
) -> tuple[Tensor, Tensor]:
    """Eager attention on [batch, heads, length, d] without sinks, and the logsumexp by which results merge."""
    scores = (query @ key.mT).to(torch.promote_types(query.dtype, torch.float32)) * params.scale
    if params.softcap is not None:
        scores = (scores / params.softcap).tanh() * params.softcap
    if bias is not None:
        scores = scores + bias
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)


def mask_to_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    # Finite, so that a fully masked query gets no weight in a merge, and no NaN.
    return torch.where(visible, 0, -1e30).to(dtype)
