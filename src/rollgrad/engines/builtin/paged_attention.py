"""Attention over the paged KV cache: in C++ on a CPU, on torch's flash kernel on CUDA, and in plain torch."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from importlib import import_module
from inspect import signature
from itertools import accumulate, count

import torch
import torch.nn.functional as F
from torch import Tensor

from rollgrad import fast_paths
from rollgrad.engines.builtin.kv_cache import PAGE_SIZES, KVCache, LayerCache
from rollgrad.errors import first_line
from rollgrad.hardware import is_out_of_memory
from rollgrad.models.attention.eager import (
    Attend,
    AttentionParams,
    Window,
    attend_causal,
    attention_with_lse,
    mask_to_bias,
)
from rollgrad.models.attention.varlen import MAX_HEAD_DIM
from rollgrad.native import paged_attention as native
from rollgrad.records.tensors import to_device

log = logging.getLogger(__name__)

_GATHERED_ELEMENTS = 2**27  # of the keys that plain attention copies out of their pages at a time


@dataclass(frozen=True)
class PagedBatch:
    """The attention metadata of one forward pass. Sequences with one new token come first, and then the prefills."""

    block_table: Tensor  # [sequences, pages] int32, padded with any page that is in use
    positions: Tensor  # [tokens]
    page_size: int
    prefills: Sequence[range] = ()  # the positions of each
    _biases: dict[Window | None, Tensor] = field(default_factory=dict)

    @property
    def decodes(self) -> int:
        return len(self.block_table) - len(self.prefills)

    @property
    def max_length(self) -> int:
        return self.block_table.shape[1] * self.page_size

    @cached_property
    def cu_seqlens_q(self) -> Tensor:
        if not self.prefills:  # a CUDA graph cannot copy from the host
            return self._arange(self.decodes + 1)
        starts = [*range(self.decodes), *accumulate(map(len, self.prefills), initial=self.decodes)]
        return to_device(torch.tensor(starts, dtype=torch.int32), self.positions.device)

    @cached_property
    def cu_seqlens_k(self) -> Tensor:
        return self._arange(len(self.block_table) + 1) * self.max_length

    @cached_property
    def seqused_k(self) -> Tensor:
        return (self.positions[self.cu_seqlens_q[1:] - 1] if self.prefills else self.positions).int() + 1

    @cached_property
    def slot_mapping(self) -> tuple[Tensor, Tensor]:
        """Each token's page, and its index there."""
        rows = self.cu_seqlens_q[:-1]
        if self.prefills:
            rows = torch.repeat_interleave(self.cu_seqlens_q.diff(), output_size=len(self.positions))
        return self.block_table[rows, self.positions // self.page_size].long(), self.positions % self.page_size

    def bias(self, window: Window | None, dtype: torch.dtype) -> Tensor:
        """[decodes, 1, 1, max_length]: the additive mask of the sequences with one new token."""
        if window not in self._biases:
            queries, keys = self.positions[: self.decodes, None, None, None], self._arange(self.max_length)
            visible = (keys <= queries) & (keys >= window.start(queries)) if window else keys <= queries
            self._biases[window] = mask_to_bias(visible, dtype)
        return self._biases[window]

    def _arange(self, end: int) -> Tensor:
        return torch.arange(end, dtype=torch.int32, device=self.positions.device)


def paged_attention(kv_cache: KVCache, batch: PagedBatch, layers: Sequence[int] = ()) -> Attend:
    """The attention function for one pass. It also writes each new key and value to the cache.

    `layers` has the cache's layer for each call, if not every call has its own.
    """
    calls = iter(layers) if layers else count()

    def attend(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        layer, dtype = kv_cache.layer(next(calls), key, value), query.dtype
        if dtype != layer.keys.dtype:
            query, key, value = (x.to(layer.keys.dtype) for x in (query, key, value))
        if kv_cache.is_native:
            return _attend_natively((query, key, value), layer, batch, params).to(dtype)
        layer.keys.index_put_(batch.slot_mapping, key)
        layer.values.index_put_(batch.slot_mapping, value)
        if _flash_accepts(query, layer, params):
            fast_paths.used.add("flash_attention")
            return attend_with_flash(query, layer, batch, params).to(dtype)
        return attend_plainly(query, layer, batch, params).to(dtype)

    return attend


def _attend_natively(
    inputs: tuple[Tensor, Tensor, Tensor], layer: LayerCache, batch: PagedBatch, params: AttentionParams
) -> Tensor:
    window = params.window or Window(0, chunked=False)
    return native.attend(
        *(inputs, layer, batch.block_table, batch.cu_seqlens_q, batch.positions),
        scale=params.scale,
        window=window.size,
        chunked=window.chunked,
        softcap=params.softcap,
        sinks=params.sinks,
    )


def attend_plainly(query: Tensor, layer: LayerCache, batch: PagedBatch, params: AttentionParams) -> Tensor:
    """Gathers each sequence's keys and values from their pages."""
    outputs, kv_heads = [], layer.keys.shape[2]
    step = max(_GATHERED_ELEMENTS // (batch.block_table.shape[1] * layer.keys.shape[1:].numel()), 1)
    for start in range(0, batch.decodes, step):
        rows = slice(start, min(start + step, batch.decodes))
        keys, values = (x[batch.block_table[rows]].flatten(1, 2).transpose(1, 2) for x in layer)
        # The query heads that share a key head become a short sequence, so that its keys are read once.
        grouped, bias = query[rows].unflatten(1, (kv_heads, -1)), batch.bias(params.window, query.dtype)[rows]
        if params.softcap is None and params.sinks is None:
            outputs.append(
                F.scaled_dot_product_attention(grouped, keys, values, bias, scale=params.scale).flatten(1, 2)
            )
        else:
            output, lse = attention_with_lse(grouped, keys, values, bias, params)
            outputs.append(_with_sinks(output.flatten(1, 2), lse.flatten(1), params))
    queries = query[batch.decodes :].split([len(span) for span in batch.prefills]) if batch.prefills else ()
    for row, (own, span) in enumerate(zip(queries, batch.prefills, strict=True), batch.decodes):
        pages = batch.block_table[row, : -(-span.stop // batch.page_size)]
        keys, values = (x[pages].flatten(0, 1)[: span.stop] for x in layer)
        outputs += attend_causal(own, keys, values, params)
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def attend_with_flash(query: Tensor, layer: LayerCache, batch: PagedBatch, params: AttentionParams) -> Tensor:
    varlen = import_module("torch.nn.attention.varlen")
    output, lse = varlen.varlen_attn(
        query.contiguous(),
        *layer,
        batch.cu_seqlens_q,
        batch.cu_seqlens_k,  # the kernel demands it, though it reads `seqused_k`
        max(map(len, batch.prefills), default=1),
        batch.max_length,
        return_aux=varlen.AuxRequest(lse=True),
        scale=params.scale,
        window_size=(params.window.size - 1 if params.window else -1, 0),
        enable_gqa=layer.keys.shape[2] != query.shape[1],
        seqused_k=batch.seqused_k,
        block_table=batch.block_table,
    )
    return _with_sinks(output, lse.T, params)


def _with_sinks(output: Tensor, lse: Tensor, params: AttentionParams) -> Tensor:
    return output if params.sinks is None else output * (lse - params.sinks).sigmoid()[..., None].to(output.dtype)


def _flash_accepts(query: Tensor, layer: LayerCache, params: AttentionParams) -> bool:
    if not query.is_cuda or query.dtype != torch.bfloat16 or not fast_paths.is_enabled("flash_attention"):
        return False
    if (
        params.softcap is not None
        or (params.window and params.window.chunked)
        or layer.keys.shape != layer.values.shape
        or query.shape[2] > MAX_HEAD_DIM
    ):
        return False
    return flash_agrees(query.device, query.shape[1], *layer.keys.shape[2:], params.sinks is not None)


@cache
def flash_agrees(device: torch.device, heads: int, kv_heads: int, head_dim: int, has_sinks: bool) -> bool:
    """Whether the paged kernel runs for this shape and matches plain attention, in a prefill and in a decode step."""
    if "block_table" not in signature(import_module("torch.nn.attention.varlen").varlen_attn).parameters:
        log.info("Paged flash attention needs torch 2.12. Without it, long completions decode slower.")
        return False
    size, generator = PAGE_SIZES["cuda"], torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return to_device(torch.randn(shape, generator=generator).bfloat16(), device)

    # Strided as in the real cache, where a page holds other layers too.
    layer = LayerCache(*noise(4, 3, size, kv_heads, head_dim).unbind(1)[1:])
    table = to_device(torch.tensor([[2, 0], [3, 2], [2, 1]], dtype=torch.int32), device)
    prefill, params = range(size - 3, size + 4), AttentionParams(head_dim**-0.5)
    batches = [PagedBatch(table, to_device([size + 9, 2, size], device), size)]
    batches.append(PagedBatch(table, to_device([size + 9, 2, *prefill], device), size, [prefill]))
    try:
        for batch in batches:
            query = noise(len(batch.positions), heads, head_dim)
            for window in (None, Window(4, chunked=False)):
                case = replace(params, window=window, sinks=noise(heads) if has_sinks else None)
                fast, plain = (attend(query, layer, batch, case) for attend in (attend_with_flash, attend_plainly))
                if not ((fast - plain).flatten(1).norm(dim=1) <= 0.03 * plain.flatten(1).norm(dim=1)).all():
                    raise ArithmeticError("its results differ")
    except Exception as error:
        if is_out_of_memory(error):
            raise
        log.warning("Paged flash attention failed its check (%s). Decoding gathers its keys.", first_line(error))
        return False
    return True
