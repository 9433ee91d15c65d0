"""Continuous batching: finished samples leave their rows, and waiting ones take them."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from rollgrad.engines.builtin.cuda_graphs import Graphs
from rollgrad.engines.builtin.kv_cache import Extent, KVCache
from rollgrad.engines.requests import Sample, Transcript
from rollgrad.head.logits import spans
from rollgrad.head.sampling import ROWS
from rollgrad.models import LanguageModel
from rollgrad.models.patches.sampling_weights import Head
from rollgrad.records import PrefixGroup

Group = tuple[tuple[int, ...], list[Sample]]  # a prompt and its samples


@dataclass(frozen=True)
class Pace:
    prefill_tokens: int  # in one pass, unless one prompt alone is longer
    steps_per_sync: int = 1  # a sample that ends between two looks from the host draws a few tokens in vain
    graphs: Graphs | None = None


@dataclass(frozen=True)
class _Row:
    sample: Sample
    slot: int  # of its prompt in the cache
    prompt_length: int

    @property
    def age(self) -> int:
        """How many of its tokens are in the cache: all but the last."""
        return len(self.sample.ids) - 1


class Batch:
    """Runs a set of groups to their ends. The live rows are always the first ones of the cache."""

    def __init__(self, model: LanguageModel, head: Head, transcript: Transcript, capacity: Extent, pace: Pace) -> None:
        self.model, self.head, self.transcript, self.capacity, self.pace = model, head, transcript, capacity, pace
        self.cache = KVCache(capacity, model.device)
        self.rows: list[_Row] = []
        self.waiting: deque[_Row] = deque()  # prefilled, with a first token, and without a row yet
        # Allocated once, as CUDA graphs read them in place: last ids, ages, prompt lengths and seats; and sitters.
        self._state = torch.zeros(4, capacity.rows, dtype=torch.int64, device=model.device)
        self._sitters = self._state.new_zeros(capacity.prompts * capacity.seats)

    def run(self, groups: Sequence[Group]) -> None:
        # Longest first, so that prompts that share the batch have similar lengths.
        pending = deque(sorted(groups, key=lambda group: -len(group[0])))
        while True:
            while self._prefill(pending):
                pass
            self._refill()
            if not self.rows:
                return
            self._decode()

    def _prefill(self, pending: deque[Group]) -> bool:
        """Computes, in one pass, prompts for the rows that are free. False when there is nothing to do."""
        going = [row for row in (*self.rows, *self.waiting) if row.sample.finish is None]
        free_slots = sorted(set(range(self.capacity.prompts)) - {row.slot for row in going})
        free_rows, tokens = self.capacity.rows - len(going), self.pace.prefill_tokens
        groups: list[Group] = []
        while pending and free_rows > 0 and len(groups) < len(free_slots):
            if groups and len(pending[0][0]) > tokens:
                break
            groups.append(pending.popleft())
            free_rows, tokens = free_rows - len(groups[-1][1]), tokens - len(groups[-1][0])
        if not groups:
            return False

        device, slots = self.model.device, free_slots[: len(groups)]
        stops = list(accumulate(len(prompt) for prompt, _ in groups))
        prefix_groups = [
            PrefixGroup(range(stop - len(prompt), stop), ()) for stop, (prompt, _) in zip(stops, groups, strict=True)
        ]
        ids = torch.tensor([token for prompt, _ in groups for token in prompt], device=device)
        positions = torch.tensor([place for prompt, _ in groups for place in range(len(prompt))], device=device)
        last = torch.tensor(stops, device=device) - 1
        logits = self.head(self.model.run_packed(ids, positions, self.cache.prefill(prefix_groups, slots), last))

        samples = [sample for _, members in groups for sample in members]
        owners = torch.tensor([index for index, (_, members) in enumerate(groups) for _ in members], device=device)
        uniforms = torch.stack([sample.uniforms[0] for sample in samples]).to(device)
        for part in spans(len(samples), ROWS):
            drawn = self.transcript.draw(logits[owners[part]], uniforms[part])
            self.transcript.record(samples[part], *drawn)
        for slot, (prompt, members) in zip(slots, groups, strict=True):
            self.waiting += [_Row(sample, slot, len(prompt)) for sample in members if sample.finish is None]
        return True

    def _refill(self) -> None:
        """Gives the rows of finished samples to waiting ones, and closes any gaps with the last rows."""
        for index, row in enumerate(self.rows):
            if row.sample.finish is not None and self.waiting:
                self.rows[index] = self.waiting.popleft()
        while self.waiting and len(self.rows) < self.capacity.rows:
            self.rows.append(self.waiting.popleft())
        live = [index for index, row in enumerate(self.rows) if row.sample.finish is None]
        gaps = [index for index, row in enumerate(self.rows[: len(live)]) if row.sample.finish is not None]
        if gaps:
            movers = live[-len(gaps) :]
            self.cache.move(movers, gaps, max(self.rows[index].age for index in movers))
            for gap, mover in zip(gaps, movers, strict=True):
                self.rows[gap] = self.rows[mover]
        del self.rows[len(live) :]

    def _decode(self) -> None:
        """Draws up to `steps_per_sync` tokens for every row without looking at them, then records them."""
        samples = [row.sample for row in self.rows]
        oldest = max(row.age for row in self.rows)
        steps = min(self.pace.steps_per_sync, *(len(sample.uniforms) - len(sample.ids) for sample in samples))
        extent = self._extent(oldest + steps)
        self.cache.reach(extent.length)
        self._upload(extent)
        uniforms = torch.stack([sample.uniforms[len(sample.ids) :][:steps] for sample in samples], dim=1)
        drawn = []
        for uniform in uniforms.to(self.model.device):
            graphs = self.pace.graphs
            logits = graphs.run(extent, lambda: self._step(extent)) if graphs else self._step(extent)
            drawn.append(self.transcript.draw(logits[: len(samples)], uniform))
            self._state[0, : len(samples)] = drawn[-1][0]
            self._state[1, : len(samples)] += 1
        for step in drawn:
            self.transcript.record(samples, *step)

    def _extent(self, length: int) -> Extent:
        if self.pace.graphs and not self.pace.graphs.failed:
            # Few distinct shapes, so that few graphs are captured.
            rows, length = 1 << (max(len(self.rows), 8) - 1).bit_length(), 1 << (max(length, 128) - 1).bit_length()
            return replace(self.capacity, rows=min(rows, self.capacity.rows), length=min(length, self.capacity.length))
        sharing = Counter(row.slot for row in self.rows)
        prompt_length = max(row.prompt_length for row in self.rows)
        return Extent(len(self.rows), length, max(sharing) + 1, prompt_length, max(sharing.values()))

    def _upload(self, extent: Extent) -> None:
        taken: Counter[int] = Counter()
        state, sitters = [], [0] * (extent.prompts * extent.seats)
        for index, row in enumerate(self.rows):
            seat = row.slot * extent.seats + taken[row.slot]
            taken[row.slot] += 1
            sitters[seat] = index
            state.append((row.sample.ids[-1], row.age, row.prompt_length, seat))
        state += [(0, 0, 1, 0)] * (extent.rows - len(state))
        self._state[:, : extent.rows] = torch.tensor(state).T
        self._sitters[: len(sitters)] = torch.tensor(sitters)

    def _step(self, extent: Extent) -> Tensor:
        ids, ages, prompt_lengths, seats = self._state[:, : extent.rows]
        attend = self.cache.step(extent, ages, prompt_lengths, seats, self._sitters[: extent.prompts * extent.seats])
        return self.head(self.model.run_packed(ids, prompt_lengths + ages, attend, slice(None)))
