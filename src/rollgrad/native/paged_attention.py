"""Attention over a paged KV cache, for prefills and decode steps alike."""

import torch
from torch import Tensor

from rollgrad.native import library

PAGE_SIZE = 16  # tokens
# The order in memory of a page's [tokens, kv heads, d]. A key's tokens are innermost, so one vector holds 16 scores.
KEY_ORDER, VALUE_ORDER = (1, 2, 0), (1, 0, 2)
_NONE = torch.empty(0)


def accepts(cache: Tensor, page_size: int) -> bool:
    return page_size == PAGE_SIZE and library.accepts(cache, dtypes=(torch.float32, torch.bfloat16))


def attend(
    inputs: tuple[Tensor, Tensor, Tensor],
    cache: tuple[Tensor, Tensor],
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    positions: Tensor,
    *,
    scale: float,
    window: int = 0,
    chunked: bool = False,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Writes the new keys and values to the cache, and attends causally to it. The result is float32.

    Args:
        inputs: the query [tokens, heads, d], and the key and value [tokens, kv heads, d] in the cache's dtype.
        cache: keys and values, [pages, PAGE_SIZE, kv heads, d] with pages laid out in `KEY_ORDER` and `VALUE_ORDER`.
        block_table: [sequences, pages] int32: the pages of each sequence.
        cu_seqlens_q: [sequences + 1] int32: where each sequence's tokens begin.
        positions: [tokens] int64, consecutive within a sequence.
        window: the size of a sliding window or, if `chunked`, of a chunk. 0 is none.
    """
    (query, key, value), (keys, values) = (x.float().contiguous() for x in inputs), cache
    (tokens, heads, key_dim), (kv_heads, value_dim) = query.shape, value.shape[1:]
    if (key.shape[1:], value.shape[1:], key.shape[2]) != (keys.shape[2:], values.shape[2:], key_dim):
        raise RuntimeError(f"keys of shape {list(key.shape)} do not fit a cache of {list(keys.shape)}")
    out, sinks = query.new_empty(tokens, heads, value_dim), _NONE if sinks is None else sinks.float().contiguous()
    library.call(
        "paged_attention",
        (query, key, value, sinks, block_table, cu_seqlens_q, positions, out, keys, values),
        *(int(keys.dtype == torch.bfloat16), *block_table.shape, kv_heads, heads // kv_heads, key_dim, value_dim),
        *(keys.stride(0), window, int(chunked), float(scale), float(softcap or 0)),
    )
    return out
