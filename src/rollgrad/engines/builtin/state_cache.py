"""The memory of a hybrid model's recurrent states: one buffer, in which a slot holds one sequence's for all layers."""

from itertools import count

import torch
from torch import Tensor

from rollgrad import native
from rollgrad.engines.builtin.kv_cache import resize_rows
from rollgrad.models.recurrence import fla
from rollgrad.models.recurrence.convolution import convolve, next_history
from rollgrad.models.recurrence.segments import Segments
from rollgrad.native.scan import ScanInputs, scan_cached


class StateCache:
    """Layers are known by the order of their calls. States are float32 in any arithmetic, as their errors add up."""

    def __init__(self, slot_elements: int, device: torch.device) -> None:
        self.buffer = torch.empty(0, slot_elements, dtype=torch.float32, device=device)  # [slots, elements]
        self.slot_bytes = slot_elements * self.buffer.itemsize
        self._layers: list[Tensor] = []

    @property
    def slots(self) -> int:
        return len(self.buffer)

    def resize(self, slots: int) -> None:
        resize_rows(self.buffer, slots)
        self._layers = []

    def copy(self, source: int | None, destination: int) -> None:
        """With no source, it is the state before any token."""
        if source is None:
            self.buffer[destination].zero_()
        elif source != destination:
            self.buffer[destination].copy_(self.buffer[source])

    def layer(self, index: int, shape: tuple[int, ...]) -> Tensor:
        """[slots, *shape]: the part for one convolution or scan."""
        if index == len(self._layers):
            start = sum(each.shape[1:].numel() for each in self._layers)
            self._layers.append(self.buffer.narrow(1, start, torch.Size(shape).numel()).view(self.slots, *shape))
        return self._layers[index]


class CachedRecurrence:
    """The `Recurrence` of one of the engine's passes. It also writes each sequence's new state to the cache."""

    def __init__(self, cache: StateCache, segments: Segments, slots: Tensor) -> None:
        """`slots` is [2, sequences]: where each one's state is, and where it goes."""
        self._cache, self._segments, self._slots, self._calls = cache, segments, slots, count()
        self._sources, self._destinations = slots

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
        channels, width = weight.shape
        states = self._cache.layer(next(self._calls), (width - 1, channels))
        history = states.index_select(0, self._sources)
        states.index_put_((self._destinations,), next_history(x, history, self._segments))
        return convolve(x, history, weight, bias, self._segments, silu=silu)

    def scan(self, inputs: ScanInputs) -> Tensor:
        states = self._cache.layer(next(self._calls), inputs.state_shape)
        if native.accepts(*inputs.tensors, dtypes=(torch.float32, torch.bfloat16)):
            return scan_cached(inputs, self._segments.bounds, states, self._slots)
        output, last = fla.scan(inputs, self._segments, states.index_select(0, self._sources))
        states.index_put_((self._destinations,), last)
        return output
