"""The engine's forward passes over the paged KV cache: from scheduled sequences to their next tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from rollgrad.engines.builtin.cuda_graphs import CudaGraphs
from rollgrad.engines.builtin.kv_cache import KVCache
from rollgrad.engines.builtin.paged_attention import PagedBatch, paged_attention
from rollgrad.engines.builtin.state import Sampled, SeededSequence, draw, record
from rollgrad.engines.builtin.state_cache import CachedRecurrence, StateCache
from rollgrad.head.sampling import Sampler
from rollgrad.models import LanguageModel, Prediction
from rollgrad.models.patches.sampling_weights import SamplingWeights
from rollgrad.models.recurrence.segments import Segments
from rollgrad.models.routing import Routers
from rollgrad.models.vision.spans import ImageSpan
from rollgrad.records import RoutedExperts
from rollgrad.records.tensors import to_device

_CHECKED_LOGITS = 64  # of each row, by which a graph's first replay is compared with a plain step
_ZEROS, _SCRATCH = 0, 1  # the slots of the state cache that the rows which fill up a graph's batch read and write


@dataclass(frozen=True)
class Chunk:
    """The tokens of one sequence that go through the model in one pass."""

    sequence: SeededSequence
    positions: range
    samples_for: Sequence[SeededSequence]  # those that draw a token from its last position: none within a prefill


class PagedDecoder:
    def __init__(
        self,
        model: LanguageModel,
        weights: SamplingWeights,
        cache: KVCache,
        states: StateCache | None,
        graphs: CudaGraphs | None,
        routers: Routers | None,
    ) -> None:
        """A hybrid model has `states`. With `routers`, it records their choices."""
        self.model, self.weights, self.cache, self.states, self.graphs = model, weights, cache, states, graphs
        self._routers = routers
        if routers:
            cache.record_experts(len(routers), routers.top_k)
        self._shard = model.sharding.tp_plan.vocab_shard

    @property
    def reserved_pages(self) -> int:
        """The rows that fill up a graph's batch write to page 0, so no sequence may have it."""
        return int(self.graphs is not None)

    @property
    def reserved_slots(self) -> int:
        return len((_ZEROS, _SCRATCH)) if self.graphs else 0

    def reserve(self, pages: int, slots: int) -> None:
        self.cache.resize(pages)
        if self.states:
            self.states.resize(slots)
        if self.graphs:
            buffers = self.cache.buffer, self.cache.experts, self.states.buffer if self.states else None
            self.graphs.keep_if_unmoved([*(each for each in buffers if each is not None), *self.weights.tensors])

    def routed_experts(self, sequences: Sequence[SeededSequence]) -> Sequence[RoutedExperts | None]:
        """Those of each sequence's cached tokens, if they are recorded."""
        if self.cache.experts is None or not sequences:
            return [None] * len(sequences)
        pages = to_device(np.concatenate([sequence.pages for sequence in sequences]), self.model.device)
        ends = np.cumsum([len(sequence.pages) for sequence in sequences]) * self.cache.page_size
        parts = np.split(self.cache.experts[pages].flatten(0, 1).cpu().numpy(), ends)
        return [RoutedExperts(part[: each.cached_length].copy()) for each, part in zip(sequences, parts, strict=False)]

    def extend(self, chunks: Sequence[Chunk], sampler: Sampler) -> None:
        """One pass over prefills and single tokens together."""
        device, chunks = self.model.device, sorted(chunks, key=lambda chunk: len(chunk.positions) > 1)
        ids = [token for chunk in chunks for token in _tokens(chunk)]
        positions = np.concatenate([np.arange(chunk.positions.start, chunk.positions.stop) for chunk in chunks])
        prefills = [chunk.positions for chunk in chunks if len(chunk.positions) > 1]
        table = self._block_table(members := [chunk.sequence for chunk in chunks])
        batch = PagedBatch(to_device(table, device), to_device(positions, device), self.cache.page_size, prefills)

        ends = list(accumulate(lengths := [len(chunk.positions) for chunk in chunks]))
        sampling = {end - 1: chunk.samples_for for end, chunk in zip(ends, chunks, strict=True) if chunk.samples_for}
        last = to_device(torch.tensor(list(sampling), dtype=torch.int64), device)
        images = [
            ImageSpan(end - len(chunk.positions), each)
            for end, chunk in zip(ends, chunks, strict=True)
            if (each := chunk.sequence.request.images) and not chunk.positions.start
        ]
        shifted = batch.positions
        if any(offsets := self._offsets(members)):
            shifted = to_device(positions + np.repeat(offsets, lengths), device)
        slots = self._slots(members, len(members))
        prediction = self._forward(to_device(ids, device), shifted, batch, slots, last, images)
        if sequences := [sequence for each in sampling.values() for sequence in each]:
            rows = to_device([row for row, each in enumerate(sampling.values()) for _ in each], device)
            uniforms = to_device(np.concatenate([sequence.uniforms(1) for sequence in sequences]), device)
            record(sequences, [draw(sampler, self.weights.head(prediction), uniforms, self._shard, rows)])

    def decode(self, sequences: Sequence[SeededSequence], steps: int, sampler: Sampler) -> None:
        """Samples `steps` tokens for every sequence with no host sync, then records them."""
        graphs, count = self.graphs if self.graphs and not self.graphs.failed else None, len(sequences)
        table = self._block_table(sequences, padded=graphs is not None)
        pairs, padding = zip(sequences, self._offsets(sequences), strict=True), [(0, 0, 0)] * (len(table) - count)
        rows = [(each.ids[-1], each.cached_length, each.cached_length + offset) for each, offset in pairs] + padding
        uniforms = np.zeros((steps, len(table)))
        uniforms[:, :count] = np.stack([sequence.uniforms(steps) for sequence in sequences], axis=1)

        inputs, block_table = (to_device(x, self.model.device) for x in (np.array(rows).T.copy(), table))
        ids, positions, step, sampled = inputs[0], inputs[1:], partial(self._step, sampler), []
        # A state cannot take the same token twice, so a graph that is being tried leaves the new ones in a spare slot.
        slots = self._slots(sequences, len(table))
        harmless = self._slots(sequences, len(table), _SCRATCH) if graphs else None
        for uniform in to_device(uniforms, self.model.device):
            arguments: tuple[Tensor, ...] = ids, positions, block_table, uniform
            rehearsal = None if harmless is None else (*arguments, harmless)
            arguments += () if slots is None else (slots,)
            _, *outputs = graphs.run(sampler, step, arguments, rehearsal) if graphs else step(*arguments)
            ids, logprobs, *bitmap = outputs
            sampled.append(Sampled(ids[:count], logprobs[:count], bitmap[0][:count] if bitmap else None))
            positions = positions + 1
        record(sequences, sampled)

    def _step(
        self,
        sampler: Sampler,
        ids: Tensor,
        positions: Tensor,
        table: Tensor,
        uniform: Tensor,
        slots: Tensor | None = None,
    ) -> list[Tensor]:
        """One decode step with its draw: a few logits, then the fields of `Sampled` that are not None.

        `positions` is [2, rows]: in the cache, and as the model is told them, which images may shift.
        """
        batch = PagedBatch(table, positions[0], self.cache.page_size)
        logits = self.weights.head(self._forward(ids, positions[1], batch, slots, slice(None)))
        checked = logits[:, :_CHECKED_LOGITS].clone()
        return [checked, *(x for x in draw(sampler, logits, uniform, self._shard) if x is not None)]

    def _forward(
        self,
        ids: Tensor,
        positions: Tensor,
        batch: PagedBatch,
        slots: Tensor | None,
        indices: Tensor | slice,
        images: Sequence[ImageSpan] = (),
    ) -> Prediction:
        model, patches, chosen = self.model, [], list[Tensor]()
        if self.states and slots is not None:
            segments = Segments([1] * batch.decodes + list(map(len, batch.prefills)), model.device)
            patches += model.recurrence_patches(CachedRecurrence(self.states, segments, slots))
        if self._routers:
            patches.append(partial(self._routers.recording, chosen))
        attend = paged_attention(self.cache, batch, model.profile.kv_layers)
        prediction = model.run_packed(ids, positions, attend, indices, patches, images)
        if self.cache.experts is not None:
            self.cache.experts.index_put_(batch.slot_mapping, torch.stack(chosen, 1).to(torch.int16))
        return prediction

    def _offsets(self, sequences: Sequence[SeededSequence]) -> list[int]:
        return [self.model.position_offset(sequence.request.images) for sequence in sequences]

    def _slots(self, sequences: Sequence[SeededSequence], rows: int, destination: int | None = None) -> Tensor | None:
        """[2, rows] for a hybrid model: where each row's state is, and where it goes."""
        if self.states is None:
            return None
        own, padding = [sequence.slot for sequence in sequences], rows - len(sequences)
        destinations = own + [_SCRATCH] * padding if destination is None else [destination] * rows
        return to_device([own + [_ZEROS] * padding, destinations], self.model.device)

    def _block_table(self, sequences: Sequence[SeededSequence], *, padded: bool = False) -> np.ndarray:
        """[rows, pages]. If `padded`, both are rounded up, so that few graphs are captured."""
        rows, width = len(sequences), max(len(sequence.pages) for sequence in sequences)
        if padded:
            rows, width = min(_power_of_two(max(rows, 8)), -(-rows // 64) * 64), _power_of_two(width)
        table = np.zeros((rows, width), np.int32)
        for row, sequence in zip(table, sequences, strict=False):
            row[: len(sequence.pages)] = sequence.pages
        return table


def _tokens(chunk: Chunk) -> Sequence[int]:
    sequence, span = chunk.sequence, chunk.positions
    if sequence.ids and span.start == sequence.length - 1:
        return sequence.ids[-1:]
    return sequence.tokens[span.start : span.stop]


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
