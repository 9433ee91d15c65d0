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
from rollgrad.head.sampling import Sampler
from rollgrad.models import LanguageModel
from rollgrad.models.patches.sampling_weights import SamplingWeights
from rollgrad.records.tensors import to_device

_CHECKED_LOGITS = 64  # of each row, by which a graph's first replay is compared with a plain step


@dataclass(frozen=True)
class Chunk:
    """The tokens of one sequence that go through the model in one pass."""

    sequence: SeededSequence
    positions: range
    samples_for: Sequence[SeededSequence]  # those that draw a token from its last position: none within a prefill


class PagedDecoder:
    def __init__(
        self, model: LanguageModel, weights: SamplingWeights, cache: KVCache, graphs: CudaGraphs | None
    ) -> None:
        self.model, self.weights, self.cache, self.graphs = model, weights, cache, graphs
        self._shard = model.sharding.tp_plan.vocab_shard

    @property
    def reserved_pages(self) -> int:
        """The rows that fill up a graph's batch write to page 0, so no sequence may have it."""
        return int(self.graphs is not None)

    def reserve(self, pages: int) -> None:
        self.cache.resize(pages)
        if self.graphs:
            self.graphs.keep_if_unmoved([self.cache.buffer, *self.weights.tensors])

    def extend(self, chunks: Sequence[Chunk], sampler: Sampler) -> None:
        """One pass over prefills and single tokens together."""
        device, chunks = self.model.device, sorted(chunks, key=lambda chunk: len(chunk.positions) > 1)
        ids = [token for chunk in chunks for token in _tokens(chunk)]
        positions = np.concatenate([np.arange(chunk.positions.start, chunk.positions.stop) for chunk in chunks])
        prefills = [chunk.positions for chunk in chunks if len(chunk.positions) > 1]
        table = self._block_table([chunk.sequence for chunk in chunks])
        batch = PagedBatch(to_device(table, device), to_device(positions, device), self.cache.page_size, prefills)

        ends = accumulate(len(chunk.positions) for chunk in chunks)
        sampling = {end - 1: chunk.samples_for for end, chunk in zip(ends, chunks, strict=True) if chunk.samples_for}
        last = to_device(torch.tensor(list(sampling), dtype=torch.int64), device)
        attend = paged_attention(self.cache, batch)
        prediction = self.model.run_packed(to_device(ids, device), batch.positions, attend, last)
        if sequences := [sequence for each in sampling.values() for sequence in each]:
            rows = to_device([row for row, each in enumerate(sampling.values()) for _ in each], device)
            uniforms = to_device(np.concatenate([sequence.uniforms(1) for sequence in sequences]), device)
            record(sequences, [draw(sampler, self.weights.head(prediction), uniforms, self._shard, rows)])

    def decode(self, sequences: Sequence[SeededSequence], steps: int, sampler: Sampler) -> None:
        """Samples `steps` tokens for every sequence with no host sync, then records them."""
        graphs, count = self.graphs if self.graphs and not self.graphs.failed else None, len(sequences)
        table = self._block_table(sequences, padded=graphs is not None)
        padding = [(0, 0)] * (len(table) - count)
        inputs = to_device([(each.ids[-1], each.cached_length) for each in sequences] + padding, self.model.device)
        uniforms = np.zeros((steps, len(table)))
        uniforms[:, :count] = np.stack([sequence.uniforms(steps) for sequence in sequences], axis=1)

        (ids, positions), block_table = inputs.T.contiguous(), to_device(table, self.model.device)
        step, sampled = partial(self._step, sampler), []
        for uniform in to_device(uniforms, self.model.device):
            arguments = ids, positions, block_table, uniform
            _, *outputs = graphs.run(sampler, step, arguments) if graphs else step(*arguments)
            ids, logprobs, *bitmap = outputs
            sampled.append(Sampled(ids[:count], logprobs[:count], bitmap[0][:count] if bitmap else None))
            positions = positions + 1
        record(sequences, sampled)

    def _step(self, sampler: Sampler, ids: Tensor, positions: Tensor, table: Tensor, uniform: Tensor) -> list[Tensor]:
        """One decode step with its draw: a few logits, then the fields of `Sampled` that are not None."""
        attend = paged_attention(self.cache, PagedBatch(table, positions, self.cache.page_size))
        logits = self.weights.head(self.model.run_packed(ids, positions, attend, slice(None)))
        checked = logits[:, :_CHECKED_LOGITS].clone()
        return [checked, *(x for x in draw(sampler, logits, uniform, self._shard) if x is not None)]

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
