"""The KV cache, preallocated for a batch in which many sequences share each prompt, and attention over it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from rollgrad import native
from rollgrad.models.attention import cpu
from rollgrad.models.attention.eager import Attend, AttentionParams, Window, attention_with_lse, mask_to_bias
from rollgrad.models.attention.packed import PackedAttention
from rollgrad.native.attention import attend_to_cache
from rollgrad.records import PrefixGroup
from rollgrad.records.tensors import to_device

_ZEROED_AT_ONCE = 64  # positions


@dataclass(frozen=True)
class CacheShape:
    """The size of the cache, or of the part of it that one decode step reads."""

    rows: int  # sequences in the batch
    length: int  # of a completion
    prompts: int
    prompt_length: int
    rows_per_prompt: int

    @property
    def slots(self) -> int:
        """The size of the [prompts, rows_per_prompt] grid in which the rows attend to their prompts."""
        return self.prompts * self.rows_per_prompt


@dataclass(frozen=True)
class DecodeMetadata:
    """The attention metadata of one decode step."""

    shape: CacheShape
    cached_lengths: Tensor  # [rows]: how many of its completion's tokens each row has in the cache
    prompt_lengths: Tensor  # [rows]
    slot_mapping: Tensor  # [rows]: each row's slot
    slot_rows: Tensor  # [slots]: the inverse, with any row for an empty slot


class _Layer(NamedTuple):
    keys: Tensor  # [rows, kv heads, length, d]
    values: Tensor
    prompt_keys: Tensor  # [prompts, kv heads, prompt length, d]
    prompt_values: Tensor


class KVCache:
    """A prompt is stored once and attended to once for all its rows. Layers are known by the order of their calls."""

    def __init__(self, capacity: CacheShape, device: torch.device) -> None:
        self.capacity, self.device = capacity, device
        self._layers: list[_Layer] = []
        self._zeroed = 0

    def prefill(self, prefix_groups: Sequence[PrefixGroup], indices: Sequence[int]) -> Attend:
        """Attention for one pass over packed prompts, which also stores each under its entry of `indices`."""
        attention, calls = PackedAttention(prefix_groups, self.device), count()

        def attend(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
            index = next(calls)
            if index == len(self._layers):
                self._layers.append(self._allocate(key, value))
            layer = self._layers[index]
            for group, entry in zip(prefix_groups, indices, strict=True):
                tokens = slice(group.prompt.start, group.prompt.stop)
                layer.prompt_keys[entry, :, : len(group.prompt)] = key[tokens].transpose(0, 1)
                layer.prompt_values[entry, :, : len(group.prompt)] = value[tokens].transpose(0, 1)
            return attention(query, key, value, params)

        return attend

    def zero_up_to(self, length: int) -> None:
        """Initialises the first `length` positions of every row.

        A masked position must hold no NaN. Zeroing positions only as they are reached leaves the pages of a generous
        `max_new_tokens` untouched.
        """
        if length > self._zeroed:
            positions = slice(self._zeroed, length + _ZEROED_AT_ONCE)
            for layer in self._layers:
                layer.keys[:, :, positions] = 0
                layer.values[:, :, positions] = 0
            self._zeroed = positions.stop

    def move(self, sources: Sequence[int], destinations: Sequence[int], length: int) -> None:
        old, new = to_device([sources, destinations], self.device)
        for layer in self._layers:
            layer.keys[new, :, :length] = layer.keys[old, :, :length]
            layer.values[new, :, :length] = layer.values[old, :, :length]

    def decode(self, metadata: DecodeMetadata) -> Attend:
        """Attention for one new token in each row, which also stores its key and value."""
        layers, attention = iter(self._layers), _DecodeAttention(metadata)
        return lambda query, key, value, params: attention(next(layers), query, key, value, params)

    def _allocate(self, key: Tensor, value: Tensor) -> _Layer:
        size = self.capacity
        completions = (x.new_empty(size.rows, x.shape[1], size.length, x.shape[2]) for x in (key, value))
        prompts = (x.new_zeros(size.prompts, x.shape[1], size.prompt_length, x.shape[2]) for x in (key, value))
        return _Layer(*completions, *prompts)


class _DecodeAttention:
    """Attends to each row's completion and to its shared prompt apart, and merges the two by their log-sum-exps."""

    def __init__(self, metadata: DecodeMetadata) -> None:
        self.metadata = metadata
        # These follow from the metadata and the window alone, so the layers share them.
        self._kernel_inputs: dict[Window | None, Tensor] = {}
        self._masks: dict[tuple[Window | None, int], tuple[Tensor, Tensor, Tensor]] = {}

    def __call__(self, layer: _Layer, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        simple = params.softcap is None and params.sinks is None and key.shape == value.shape
        if simple and native.accepts(query, layer.keys) and query.shape[2] % native.panel_width() == 0:
            return attend_to_cache(query, key, value, layer, self._kernel_input(params.window), params.scale)

        metadata, shape, kv_heads = self.metadata, self.metadata.shape, key.shape[1]
        # The query heads that share a key head become a short sequence, so that its keys are read once.
        query = query.unflatten(1, (kv_heads, -1))
        rows, completion_mask, prompt_mask = self._mask(params.window, query.shape[2], query.dtype)
        layer.keys[rows, :, metadata.cached_lengths] = key
        layer.values[rows, :, metadata.cached_lengths] = value
        keys, values = (x[: shape.rows, :, : shape.length] for x in layer[:2])
        output, lse = _attend(query, keys, values, completion_mask, params)

        grid = query[metadata.slot_rows].unflatten(0, (shape.prompts, -1)).transpose(1, 2).flatten(2, 3)
        keys, values = (x[: shape.prompts, :, : shape.prompt_length] for x in layer[2:])
        prompt_output, prompt_lse = (
            x.unflatten(2, (shape.rows_per_prompt, -1)).transpose(1, 2).flatten(0, 1)[metadata.slot_mapping]
            for x in _attend(grid, keys, values, prompt_mask, params)
        )

        output = output.lerp_(prompt_output, (prompt_lse - lse).sigmoid_()[..., None].to(output.dtype))
        if params.sinks is not None:
            output *= (lse.logaddexp(prompt_lse) - params.sinks.view(kv_heads, -1)).sigmoid_()[..., None]
        return output.flatten(1, 2)

    def _first_visible(self, window: Window | None) -> Tensor:
        cached = self.metadata.cached_lengths
        return window.start(self.metadata.prompt_lengths + cached) if window else torch.zeros_like(cached)

    def _kernel_input(self, window: Window | None) -> Tensor:
        if window not in self._kernel_inputs:
            metadata, first = self.metadata, self._first_visible(window)
            prompts = metadata.slot_mapping // metadata.shape.rows_per_prompt
            self._kernel_inputs[window] = torch.stack(
                [metadata.cached_lengths, metadata.prompt_lengths, prompts, first]
            )
        return self._kernel_inputs[window]

    def _mask(self, window: Window | None, repeats: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """The rows' indices, and the additive masks for their completions and for their prompts."""
        if (window, repeats) not in self._masks:
            metadata, shape = self.metadata, self.metadata.shape
            lengths, first = metadata.prompt_lengths[:, None], self._first_visible(window)[:, None]
            sizes = (shape.rows, shape.length, shape.prompt_length)
            rows, in_completion, in_prompt = (torch.arange(size, device=lengths.device) for size in sizes)
            completion = (in_completion <= metadata.cached_lengths[:, None]) & (in_completion + lengths >= first)
            prompt = ((in_prompt < lengths) & (in_prompt >= first))[metadata.slot_rows]
            prompt = prompt.view(shape.prompts, 1, shape.rows_per_prompt, 1, -1).expand(-1, -1, -1, repeats, -1)
            masks = mask_to_bias(completion[:, None, None], dtype), mask_to_bias(prompt.flatten(2, 3), dtype)
            self._masks[window, repeats] = rows, *masks
        return self._masks[window, repeats]


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, params: AttentionParams) -> tuple[Tensor, Tensor]:
    if query.is_cpu and params.softcap is None and key.shape == value.shape and query.stride(-1) == 1:
        return cpu.flash(query, key, value, attn_mask=bias, scale=params.scale)
    return attention_with_lse(query, key, value, bias, params)
