"""Continuous batching: decides which sequences run in each pass, and gives them pages of the KV cache."""

from collections import deque
from dataclasses import dataclass
from itertools import chain

import torch

from rollgrad.engines.builtin.page_pool import PagePool, page_table
from rollgrad.engines.builtin.paged_decoder import Chunk, PagedDecoder
from rollgrad.engines.builtin.state import SeededSequence, SequenceGroup

# A larger batch is no faster on a CPU. The figures for a GPU are guesses.
MAX_SEQUENCES = {"cpu": 128, "cuda": 512}
MAX_BATCHED_TOKENS = {"cpu": 1024, "cuda": 8192}
_WORTH_WAITING = 16  # tokens in common with a prefill that is under way


@dataclass(frozen=True)
class SchedulerConfig:
    max_sequences: int  # in one pass
    max_batched_tokens: int  # in one pass with prefills, which are cut into chunks to fit
    steps_per_sync: int = 1  # decode steps between host syncs; a sequence that ends in between wastes a few tokens


def pages_needed(prompt_length: int, sequences: int, max_tokens: int, page_size: int) -> int:
    """The most that a request's sequences can use. They share the prompt's full pages. No last token is fed back."""
    shared, rest = divmod(prompt_length, page_size)
    return shared + sequences * -(-(rest + max_tokens - 1) // page_size)


def cache_budget(asked: int | None, free: int) -> int:
    """In bytes. Even a larger `asked` leaves a tenth of the free memory to the activations."""
    return free // 2 if asked is None else min(asked, free * 9 // 10)


def cache_size(wanted: int, budget: int, device: torch.device) -> int:
    """Growing holds the old buffer beside the new, so on a GPU it never starts from over half of the budget."""
    return budget if device.type != "cpu" and 2 * wanted > budget else min(wanted, budget)


class Scheduler:
    """First come, first served. When the cache is full, the newest sequences are preempted, and later recomputed.

    A request's first sequence prefills the prompt, and all draw their first token from it. The others then find the
    prompt in the cache, as a later turn finds its conversation, and as a preempted sequence finds what is left of it.
    """

    def __init__(self, decoder: PagedDecoder, config: SchedulerConfig, max_pages: int, first_size: int = 0) -> None:
        """The cache grows up to `max_pages`, and starts with at least `first_size`."""
        self.decoder, self.config, self._first_size = decoder, config, first_size
        self.pool = PagePool(max_pages + decoder.reserved_pages, decoder.cache.page_size)
        self.pool.grow(page_table(), decoder.reserved_pages * self.pool.page_size)
        self.reserved = 0  # the pages that it has last asked memory for
        self.running: list[SeededSequence] = []  # oldest first
        self.waiting: deque[SeededSequence] = deque()
        self._groups: dict[SeededSequence, SequenceGroup] = {}  # of the running and the waiting
        self._arrived: list[SeededSequence] = []

    @property
    def has_unfinished(self) -> bool:
        return bool(self._groups)

    def add(self, group: SequenceGroup, min_pages: int) -> None:
        """`min_pages` hold one of its sequences at its longest. The cache may grow to that, whatever its limit."""
        self.pool.capacity = max(self.pool.capacity, min_pages + self.decoder.reserved_pages)
        self._groups[group.sequences[0]] = group
        self._arrived.append(group.sequences[0])

    def step(self) -> list[SequenceGroup]:
        """One pass with prefills, or up to `steps_per_sync` decode steps. Returns the requests that it finished."""
        # Or, when not all conversations fit, each would evict the one whose turn comes next.
        self.waiting += sorted(self._arrived, key=lambda sequence: -self.pool.find(sequence.tokens).length)
        self._arrived = []
        self._grow_running()
        copies = self._admit()
        self._reserve()
        for source, destination in copies:
            self.decoder.cache.copy(source, destination)

        sampler = self.running[0].params.sampler
        if all(map(_is_decoding, self.running)):
            steps = min(self.config.steps_per_sync, *(sequence.tokens_left for sequence in self.running))
            self.decoder.decode(self.running, steps, sampler)
            for sequence in self.running:
                sequence.cached_length = sequence.length - 1
        else:
            chunks = self._chunks()
            prefills = [chunk for chunk in chunks if not _is_decoding(chunk.sequence)]
            self.decoder.extend(chunks, sampler)
            for chunk in chunks:
                chunk.sequence.cached_length = chunk.positions.stop
            for chunk in reversed(prefills):
                self._commit(chunk.sequence)
                forked = [sequence for sequence in chunk.samples_for[1:] if not sequence.finish]
                self._groups |= dict.fromkeys(forked, self._groups[chunk.sequence])
                self.waiting.extendleft(reversed(forked))
        return self._retire()

    def _grow_running(self) -> None:
        for sequence in self.running:  # the list may lose its end meanwhile
            while not self.pool.grow(sequence.pages, self._length_after_step(sequence)):
                newest = self.running.pop()
                self._commit(newest)
                self.pool.release(newest.pages, keep=newest.length)
                self.waiting.appendleft(newest)
                if newest is sequence:
                    return

    def _admit(self) -> list[tuple[int, int]]:
        """Moves waiting sequences into the batch while there is room. Returns the pages to be copied."""
        rows = sum(len(self._samples_for(sequence)) for sequence in self.running) if self.waiting else 0
        tokens, copies = sum(sequence.length - sequence.cached_length for sequence in self.running), []
        under_way = {_next_tokens(each, each.cached_length) for each in self.running if not _is_decoding(each)}
        while self.waiting and rows < self.config.max_sequences:
            sequence = self.waiting[0]
            if self.running and sequence.params.sampler != self.running[0].params.sampler:
                break
            prefix = self.pool.find(sequence.tokens[:-1])  # the last token must run, for its logits
            new, key = sequence.length - prefix.length, _next_tokens(sequence, prefix.length)
            must_wait = (new > 1 and tokens >= self.config.max_batched_tokens) or (
                new > _WORTH_WAITING and key in under_way
            )
            if must_wait or not self.pool.grow(sequence.pages, self._length_after_step(sequence), prefix):
                break
            if prefix.to_copy is not None:
                copies.append((prefix.to_copy, sequence.pages[len(prefix.pages)]))
            sequence.cached_length = prefix.length
            self.running.append(self.waiting.popleft())
            rows, tokens = rows + len(self._samples_for(sequence)), tokens + new
            under_way.add(key)
        return copies

    def _reserve(self) -> None:
        """Gives memory to the pages in use. It takes room for the longest that the next batch can get."""
        cache, capacity = self.decoder.cache, self.pool.capacity
        if self.pool.touched > cache.pages:
            rows, wanted = self.config.max_sequences, self.decoder.reserved_pages
            for group in dict.fromkeys(map(self._groups.__getitem__, chain(self.running, self.waiting))):
                request, count = group.request, min(group.request.n, rows)
                wanted += pages_needed(len(request.prompt_ids), count, request.max_tokens, cache.page_size)
                if not (rows := rows - count):
                    break
            size = max(wanted, self.pool.touched, 2 * cache.pages, self._first_size)
            self.reserved = cache_size(size, capacity, cache.buffer.device)
            self.decoder.reserve(self.reserved)
        cache.zero_up_to(self.pool.touched)

    def _chunks(self) -> list[Chunk]:
        budget, chunks = self.config.max_batched_tokens - sum(map(_is_decoding, self.running)), []
        for sequence in self.running:
            end = sequence.length
            if not _is_decoding(sequence):
                end = min(end, sequence.cached_length + max(budget, 0))
                budget -= end - sequence.cached_length
            if span := range(sequence.cached_length, end):
                chunks.append(Chunk(sequence, span, self._samples_for(sequence) if end == sequence.length else ()))
        return chunks

    def _retire(self) -> list[SequenceGroup]:
        groups: dict[SequenceGroup, None] = {}
        for sequence in [sequence for sequence in self.running if sequence.finish]:
            group = self._groups.pop(sequence)
            groups[group], keep = None, 0
            if group.request.continues:
                self._commit(sequence)
                keep = sequence.length
            elif any(not each.finish and not each.pages for each in reversed(group.sequences)):
                keep = len(group.request.prompt_ids)
            self.pool.release(sequence.pages, keep)
        if groups:
            self.running = [sequence for sequence in self.running if not sequence.finish]
        return [group for group in groups if group.finished]

    def _commit(self, sequence: SeededSequence) -> None:
        self.pool.commit(sequence.pages, sequence.tokens[: sequence.cached_length])

    def _samples_for(self, sequence: SeededSequence) -> list[SeededSequence]:
        return [sequence] if sequence.ids else self._groups[sequence].sequences

    def _length_after_step(self, sequence: SeededSequence) -> int:
        """The most tokens that it can have in the cache when the next step ends."""
        return sequence.length - 1 + min(self.config.steps_per_sync, sequence.tokens_left)


def _is_decoding(sequence: SeededSequence) -> bool:
    return bool(sequence.ids) and sequence.cached_length == sequence.length - 1


def _next_tokens(sequence: SeededSequence, start: int) -> tuple[int, ...]:
    """The same for two sequences that are about to compute the same thing."""
    return sequence.tokens[: start + _WORTH_WAITING]
