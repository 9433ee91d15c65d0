"""Continuous batching: finished sequences leave their rows of the batch, and waiting ones take them."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from rollgrad.engines.builtin.cuda_graphs import CudaGraphs
from rollgrad.engines.builtin.kv_cache import CacheShape, DecodeMetadata, KVCache
from rollgrad.engines.builtin.state import GenerationState, SeededSequence, SequenceGroup
from rollgrad.head.logits import spans
from rollgrad.head.sampling import MAX_ROWS
from rollgrad.models import LanguageModel
from rollgrad.models.patches.sampling_weights import LogitsFn
from rollgrad.records import PrefixGroup
from rollgrad.records.tensors import to_device

MAX_SEQUENCES = {"cpu": 128, "cuda": 512}  # A larger batch is no faster on a CPU. The GPU's is a guess.


@dataclass(frozen=True)
class SchedulerConfig:
    max_sequences: int  # in the decode batch
    max_prefill_tokens: int  # in one forward pass, unless one prompt alone is longer
    steps_per_sync: int = 1  # decode steps between host syncs; a sequence that ends in between wastes a few tokens
    graphs: CudaGraphs | None = None


@dataclass(frozen=True)
class _Row:
    """A sequence in the decode batch, or waiting to join it."""

    sequence: SeededSequence
    prompt_index: int  # of its prompt's entry in the cache

    @property
    def prompt_length(self) -> int:
        return len(self.sequence.request.prompt_ids)

    @property
    def cached_length(self) -> int:
        """How many of its completion's tokens are in the cache: all but the last."""
        return len(self.sequence.ids) - 1

    @property
    def finished(self) -> bool:
        return self.sequence.finish is not None


class Scheduler:
    """Prefills and decodes until every sequence has finished. Running sequences fill the first rows of the cache."""

    def __init__(
        self,
        model: LanguageModel,
        head: LogitsFn,
        state: GenerationState,
        capacity: CacheShape,
        config: SchedulerConfig,
    ) -> None:
        self.model, self.head, self.state, self.capacity, self.config = model, head, state, capacity, config
        self.cache = KVCache(capacity, model.device)
        self.running: list[_Row] = []
        self.waiting: deque[_Row] = deque()  # prefilled, with a first token, and without a row yet
        # Allocated once, as CUDA graphs read them in place: the last ids, then the fields of `DecodeMetadata`.
        self._inputs = torch.zeros(4, capacity.rows, dtype=torch.int64, device=model.device)
        self._slot_rows = self._inputs.new_zeros(capacity.slots)

    def run(self, groups: Sequence[SequenceGroup]) -> None:
        # Longest first, so that prompts that share the batch have similar lengths.
        pending = deque(sorted(groups, key=lambda group: -len(group[0].request.prompt_ids)))
        while True:
            while admitted := self._admit(pending):
                self._prefill(admitted)
            self._refill()
            if not self.running:
                return
            self._decode()

    def _admit(self, pending: deque[SequenceGroup]) -> dict[int, SequenceGroup]:
        """Takes the groups for one prefill pass, as far as rows are free, each with a free prompt entry."""
        unfinished = [row for row in (*self.running, *self.waiting) if not row.finished]
        free_rows, tokens = self.capacity.rows - len(unfinished), self.config.max_prefill_tokens
        admitted: dict[int, SequenceGroup] = {}
        for index in sorted(set(range(self.capacity.prompts)) - {row.prompt_index for row in unfinished}):
            if not pending or free_rows <= 0 or (admitted and len(pending[0][0].request.prompt_ids) > tokens):
                break
            admitted[index] = group = pending.popleft()
            free_rows, tokens = free_rows - len(group), tokens - len(group[0].request.prompt_ids)
        return admitted

    def _prefill(self, groups: dict[int, SequenceGroup]) -> None:
        """Runs each prompt once, in one packed forward pass, and samples the first token of all its sequences."""
        device, prompts = self.model.device, [group[0].request.prompt_ids for group in groups.values()]
        ends = list(accumulate(map(len, prompts)))
        layout = [PrefixGroup(range(end - len(prompt), end), ()) for end, prompt in zip(ends, prompts, strict=True)]
        ids = to_device([token for prompt in prompts for token in prompt], device)
        positions = to_device([position for prompt in prompts for position in range(len(prompt))], device)
        last = to_device(ends, device) - 1
        logits = self.head(self.model.run_packed(ids, positions, self.cache.prefill(layout, list(groups)), last))

        sequences = [sequence for group in groups.values() for sequence in group]
        prompt_of = to_device([index for index, group in enumerate(groups.values()) for _ in group], device)
        uniforms = to_device(torch.stack([sequence.uniforms[0] for sequence in sequences]), device)
        parts = spans(len(sequences), MAX_ROWS)
        self.state.record(sequences, [self.state.sample(logits[prompt_of[part]], uniforms[part]) for part in parts])
        for index, group in groups.items():
            self.waiting += [_Row(sequence, index) for sequence in group if sequence.finish is None]

    def _refill(self) -> None:
        """Gives the rows of finished sequences to waiting ones, and closes any gaps with the last rows."""
        for index, row in enumerate(self.running):
            if row.finished and self.waiting:
                self.running[index] = self.waiting.popleft()
        while self.waiting and len(self.running) < self.capacity.rows:
            self.running.append(self.waiting.popleft())
        live = [index for index, row in enumerate(self.running) if not row.finished]
        if gaps := [index for index, row in enumerate(self.running[: len(live)]) if row.finished]:
            sources = live[-len(gaps) :]
            self.cache.move(sources, gaps, max(self.running[index].cached_length for index in sources))
            for gap, source in zip(gaps, sources, strict=True):
                self.running[gap] = self.running[source]
        del self.running[len(live) :]

    def _decode(self) -> None:
        """Samples up to `steps_per_sync` tokens for every row with no host sync, then records them."""
        sequences, graphs = [row.sequence for row in self.running], self.config.graphs
        steps = min(self.config.steps_per_sync, *(sequence.tokens_left for sequence in sequences))
        shape = self._step_shape(max(row.cached_length for row in self.running) + steps)
        self.cache.zero_up_to(shape.length)
        self._prepare_inputs(shape)
        uniforms = torch.stack([sequence.uniforms[len(sequence.ids) :][:steps] for sequence in sequences], dim=1)
        sampled = []
        for uniform in to_device(uniforms, self.model.device):
            logits = graphs.run(shape, lambda: self._step(shape)) if graphs else self._step(shape)
            sampled.append(self.state.sample(logits[: len(sequences)], uniform))
            self._inputs[0, : len(sequences)] = sampled[-1][0]
            self._inputs[1, : len(sequences)] += 1
        self.state.record(sequences * steps, sampled)

    def _step_shape(self, length: int) -> CacheShape:
        """How much of the cache the next steps read."""
        if self.config.graphs and not self.config.graphs.failed:
            # Rounded up to powers of two, so that few graphs are captured.
            rows, length = (1 << (size - 1).bit_length() for size in (max(len(self.running), 8), max(length, 128)))
            return replace(self.capacity, rows=min(rows, self.capacity.rows), length=min(length, self.capacity.length))
        sharing = Counter(row.prompt_index for row in self.running)
        prompt_length = max(row.prompt_length for row in self.running)
        return CacheShape(len(self.running), length, max(sharing) + 1, prompt_length, max(sharing.values()))

    def _prepare_inputs(self, shape: CacheShape) -> None:
        taken: Counter[int] = Counter()
        inputs, slot_rows = [], [0] * shape.slots
        for index, row in enumerate(self.running):
            slot = row.prompt_index * shape.rows_per_prompt + taken[row.prompt_index]
            taken[row.prompt_index] += 1
            slot_rows[slot] = index
            inputs.append((row.sequence.ids[-1], row.cached_length, row.prompt_length, slot))
        inputs += [(0, 0, 1, 0)] * (shape.rows - len(inputs))
        self._inputs[:, : shape.rows] = to_device(inputs, self.model.device).T
        self._slot_rows[: shape.slots] = to_device(slot_rows, self.model.device)

    def _step(self, shape: CacheShape) -> Tensor:
        """One decode step's [rows, vocabulary] logits."""
        ids, cached_lengths, prompt_lengths, slot_mapping = self._inputs[:, : shape.rows]
        metadata = DecodeMetadata(shape, cached_lengths, prompt_lengths, slot_mapping, self._slot_rows[: shape.slots])
        return self.head(
            self.model.run_packed(ids, prompt_lengths + cached_lengths, self.cache.decode(metadata), slice(None))
        )
