"""The preallocated keys and values of a batch in which many rows share each prompt, and attention over them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from rollgrad import native
from rollgrad.models.attention import cpu
from rollgrad.models.attention.packed import PackedAttention, as_bias, weigh
from rollgrad.models.attention.params import Attend, AttentionParams, Window
from rollgrad.native.decoding import attend_to_cache
from rollgrad.records import PrefixGroup

_CLEARED_AT_ONCE = 64


@dataclass(frozen=True)
class Extent:
    """How much of the cache there is, or how much of it one step reads."""

    rows: int
    length: int  # of a completion
    prompts: int
    prompt_length: int
    seats: int  # rows to one prompt


class _Layer(NamedTuple):
    keys: Tensor  # [rows, kv heads, length, d]
    values: Tensor
    prompt_keys: Tensor  # [prompts, kv heads, prompt length, d]
    prompt_values: Tensor


class KVCache:
    """A prompt is stored once and attended to once for all its rows. Layers are known by the order of their calls."""

    def __init__(self, capacity: Extent, device: torch.device) -> None:
        self.capacity, self.device = capacity, device
        self._layers: list[_Layer] = []
        self._cleared = 0

    def prefill(self, prefix_groups: Sequence[PrefixGroup], slots: Sequence[int]) -> Attend:
        """Attention for one pass over packed prompts, which stores each in its slot."""
        attention, calls = PackedAttention(prefix_groups, self.device), count()

        def attend(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
            index = next(calls)
            if index == len(self._layers):
                self._layers.append(self._allocate(key, value))
            layer = self._layers[index]
            for group, slot in zip(prefix_groups, slots, strict=True):
                rows = slice(group.prompt.start, group.prompt.stop)
                layer.prompt_keys[slot, :, : len(group.prompt)] = key[rows].transpose(0, 1)
                layer.prompt_values[slot, :, : len(group.prompt)] = value[rows].transpose(0, 1)
            return attention(query, key, value, params)

        return attend

    def reach(self, length: int) -> None:
        """Readies the first `length` places of every row.

        A masked place must hold no NaN. Clearing places only as they are reached leaves the pages of a generous
        `max_new_tokens` untouched.
        """
        if length > self._cleared:
            places = slice(self._cleared, length + _CLEARED_AT_ONCE)
            for layer in self._layers:
                layer.keys[:, :, places] = 0
                layer.values[:, :, places] = 0
            self._cleared = places.stop

    def move(self, sources: Sequence[int], destinations: Sequence[int], length: int) -> None:
        old, new = torch.tensor([sources, destinations], device=self.device)
        for layer in self._layers:
            layer.keys[new, :, :length] = layer.keys[old, :, :length]
            layer.values[new, :, :length] = layer.values[old, :, :length]

    def step(self, extent: Extent, ages: Tensor, prompt_lengths: Tensor, seats: Tensor, sitters: Tensor) -> Attend:
        """Attention for one new token in each row.

        Args:
            ages: [rows], how many of its own tokens each row has stored.
            prompt_lengths: [rows].
            seats: [rows], each row's place in the [prompts, seats] grid.
            sitters: [prompts * seats], the row in each place, or any row for an empty one.
        """
        layers, step = iter(self._layers), _Step(extent, ages, prompt_lengths, seats, sitters)
        return lambda query, key, value, params: step.attend(next(layers), query, key, value, params)

    def _allocate(self, key: Tensor, value: Tensor) -> _Layer:
        size = self.capacity
        own = (x.new_empty(size.rows, x.shape[1], size.length, x.shape[2]) for x in (key, value))
        shared = (x.new_zeros(size.prompts, x.shape[1], size.prompt_length, x.shape[2]) for x in (key, value))
        return _Layer(*own, *shared)


@dataclass(frozen=True)
class _Step:
    """One step's attention. What follows from the rows' state is worked out once for each kind of window."""

    extent: Extent
    ages: Tensor
    prompt_lengths: Tensor
    seats: Tensor
    sitters: Tensor
    states: dict[Window | None, Tensor] = field(default_factory=dict)
    biases: dict[tuple[Window | None, int], tuple[Tensor, Tensor, Tensor]] = field(default_factory=dict)

    def attend(self, layer: _Layer, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        simple = params.softcap is None and params.sinks is None and key.shape == value.shape
        if simple and native.serves(query, layer.keys) and query.shape[2] % native.panel_width() == 0:
            return attend_to_cache(query, key, value, layer, self._state(params.window), params.scale)

        extent, key_heads = self.extent, key.shape[1]
        # The query heads that share a key head become a short sequence, so that its keys are read once.
        query = query.unflatten(1, (key_heads, -1))
        rows, own_bias, shared_bias = self._biases(params.window, query.shape[2], query.dtype)
        layer.keys[rows, :, self.ages] = key
        layer.values[rows, :, self.ages] = value
        keys, values = (x[: extent.rows, :, : extent.length] for x in layer[:2])
        output, log_mass = _attend(query, keys, values, own_bias, params)

        grid = query[self.sitters].unflatten(0, (extent.prompts, extent.seats)).transpose(1, 2).flatten(2, 3)
        keys, values = (x[: extent.prompts, :, : extent.prompt_length] for x in layer[2:])
        from_prompt, prompt_mass = (
            x.unflatten(2, (extent.seats, -1)).transpose(1, 2).flatten(0, 1)[self.seats]
            for x in _attend(grid, keys, values, shared_bias, params)
        )

        output = output.lerp_(from_prompt, (prompt_mass - log_mass).sigmoid_()[..., None].to(output.dtype))
        if params.sinks is not None:
            output *= (log_mass.logaddexp(prompt_mass) - params.sinks.view(key_heads, -1)).sigmoid_()[..., None]
        return output.flatten(1, 2)

    def _first_visible(self, window: Window | None) -> Tensor:
        return window.start(self.prompt_lengths + self.ages) if window else torch.zeros_like(self.ages)

    def _state(self, window: Window | None) -> Tensor:
        if window not in self.states:
            slots = self.seats // self.extent.seats
            self.states[window] = torch.stack([self.ages, self.prompt_lengths, slots, self._first_visible(window)])
        return self.states[window]

    def _biases(self, window: Window | None, repeats: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """The rows' numbers, and the masks for their own tokens and for their prompts."""
        if (window, repeats) not in self.biases:
            extent, lengths, first = self.extent, self.prompt_lengths[:, None], self._first_visible(window)[:, None]
            sizes = (extent.rows, extent.length, extent.prompt_length)
            rows, own_places, prompt_places = (torch.arange(size, device=lengths.device) for size in sizes)
            own = (own_places <= self.ages[:, None]) & (own_places + lengths >= first)
            shared = ((prompt_places < lengths) & (prompt_places >= first))[self.sitters]
            shared = shared.view(extent.prompts, 1, extent.seats, 1, -1).expand(-1, -1, -1, repeats, -1).flatten(2, 3)
            self.biases[window, repeats] = rows, as_bias(own[:, None, None], dtype), as_bias(shared, dtype)
        return self.biases[window, repeats]


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, params: AttentionParams) -> tuple[Tensor, Tensor]:
    if query.is_cpu and params.softcap is None and key.shape == value.shape and query.stride(-1) == 1:
        return cpu.flash(query, key, value, attn_mask=bias, scale=params.scale)
    return weigh(query, key, value, bias, params)
