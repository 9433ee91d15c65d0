"""Attention for prompts whose tokens also see later ones, as those of an image do in Gemma."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rollgrad.models.attention.eager import Attend, AttentionParams, attention_with_lse, mask_to_bias
from rollgrad.models.patches.attention_interface import AttentionMetadata


def with_reach(mask: Any, reaches: Sequence[tuple[int, Tensor]], embeddings: Tensor) -> Any:
    """A layer's causal `attention_mask`, changed for the prompts that start at these tokens.

    Each has, in [tokens, 2], the first and last of its tokens that each of them sees. `embeddings` are the pass's.
    """
    (batch, length, _), device = embeddings.shape, embeddings.device
    blocks = [_block(start, reach, device) for start, reach in reaches]
    if isinstance(mask, AttentionMetadata):
        return replace(mask, attend=partial(_attend, mask.attend, blocks))
    if mask is None:  # which tells SDPA to be causal
        mask = torch.ones(length, length, dtype=torch.bool, device=device).tril()
    whole = (mask if mask.dtype == torch.bool else mask == 0).expand(batch, 1, length, length).clone()
    for queries, _, visible in blocks:
        whole.view(-1, length)[queries, : visible.shape[1]] = visible
    return mask_to_bias(whole, embeddings.dtype)


def _block(start: int, reach: Tensor, device: torch.device) -> tuple[slice, slice, Tensor]:
    """The queries from the first that sees ahead to the last that is seen so, their keys, and the mask between them."""
    ahead = (reach[:, 1] > torch.arange(len(reach))).nonzero()[:, 0]
    first, stop = int(ahead[0]), int(reach[ahead, 1].max()) + 1
    keys, reach = torch.arange(stop, device=device), reach[first:stop].to(device)
    visible = (reach[:, :1] <= keys) & (keys <= reach[:, 1:])
    return slice(start + first, start + stop), slice(start, start + stop), visible


def _attend(
    causal: Attend,
    blocks: Sequence[tuple[slice, slice, Tensor]],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    params: AttentionParams,
) -> Tensor:
    """`causal` runs for every token, as it may also fill a KV cache. The blocks' queries are then computed again."""
    output = causal(query, key, value, params).clone()
    for queries, keys, visible in blocks:
        output[queries] = _attend_masked(query[queries], key[keys], value[keys], visible, params)
    return output


def _attend_masked(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, params: AttentionParams) -> Tensor:
    key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], 1) for x in (key, value))
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    if params.softcap is None:
        output = F.scaled_dot_product_attention(query, key, value, visible, scale=params.scale)
    else:
        output, _ = attention_with_lse(query, key, value, mask_to_bias(visible, query.dtype), params)
    return output[0].transpose(0, 1)
