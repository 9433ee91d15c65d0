"""Continuous batching: decides which sequences run in each pass, and gives them pages of the KV cache."""

from collections import deque
from dataclasses import dataclass, replace
from itertools import chain, islice

import torch

from rollgrad.engines.builtin.page_pool import PagePool, Prefix, page_table
from rollgrad.engines.builtin.paged_decoder import Chunk, PagedDecoder
from rollgrad.engines.builtin.state import SeededSequence, SequenceGroup
from rollgrad.engines.builtin.state_pool import Snapshot, StatePool

# A larger batch is no faster on a CPU. The figures for a GPU are guesses.
MAX_SEQUENCES = {"cpu": 128, "cuda": 512}
MAX_BATCHED_TOKENS = {"cpu": 1024, "cuda": 8192}
_WORTH_WAITING = 16  # tokens in common with a prefill that is under way


@dataclass(frozen=True)
class SchedulerConfig:
    max_sequences: int  # in one pass
    max_batched_tokens: int  # in one pass with prefills, which are cut into chunks to fit
    steps_per_sync: int = 1  # decode steps between host syncs; a sequence that ends in between wastes a few tokens


@dataclass(frozen=True)
class CacheSize:
    pages: int = 0  # of keys and values
    slots: int = 0  # of recurrent states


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
    In a hybrid model, each of those also needs a snapshot of the recurrent state at just that token.
    """

    def __init__(self, decoder: PagedDecoder, config: SchedulerConfig, limit: CacheSize, first: CacheSize) -> None:
        """The caches grow up to `limit`, and start with at least `first`."""
        self.decoder, self.config, self._first = decoder, config, first
        self.states = StatePool(limit.slots, decoder.reserved_slots) if decoder.states else None
        if self.states:  # a quarter of the slots is left to snapshots
            self.config = replace(config, max_sequences=min(config.max_sequences, max(limit.slots * 3 // 4, 1)))
        self.pool = PagePool(limit.pages + decoder.reserved_pages, decoder.cache.page_size)
        self.pool.grow(page_table(), decoder.reserved_pages * self.pool.page_size)
        self.reserved = CacheSize()  # what it has last asked memory for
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
        self.waiting += sorted(self._arrived, key=lambda sequence: -self.pool.find(sequence.cache_key).length)
        self._arrived = []
        self._grow_running()
        copies = self._admit()
        self._reserve()
        for source, destination in copies:
            self.decoder.cache.copy(source, destination)
        if self.states and self.decoder.states:
            for copy in self.states.take_copies():
                self.decoder.states.copy(*copy)

        sampler = self.running[0].params.sampler
        if all(map(_is_decoding, self.running)):
            steps = min(self.config.steps_per_sync, *(sequence.tokens_left for sequence in self.running))
            self.decoder.decode(self.running, steps, sampler)
            for sequence in self.running:
                if sequence.cached_length + steps >= sequence.length:  # its state has gone on past its end
                    self._release_state(sequence, uses=0)
                sequence.cached_length = sequence.length - 1
        else:
            chunks = self._chunks()
            prefills = [chunk for chunk in chunks if not _is_decoding(chunk.sequence)]
            self.decoder.extend(chunks, sampler)
            for chunk in chunks:
                chunk.sequence.cached_length = chunk.positions.stop
            for chunk in reversed(prefills):
                self._after_prefill(chunk)
        return self._retire()

    def _after_prefill(self, chunk: Chunk) -> None:
        """Lets others find what was computed, and queues the sequences that drew their first token from it."""
        first, others = chunk.sequence, chunk.samples_for[1:]
        self._commit(first)
        forked, ended = ([each for each in others if bool(each.finish) == done] for done in (False, True))
        self._groups |= dict.fromkeys(forked, self._groups[first])
        self.waiting.extendleft(reversed(forked))
        for routed_experts in self.decoder.routed_experts([first] if ended else []):
            for sequence in ended:
                sequence.routed_experts = routed_experts
        if self.states and first.slot is not None:
            uses = len(forked) + (first.pause[1] if first.pause[0] == first.cached_length else 0)
            if chunk.samples_for and first.request.continues:
                # The next turn starts here too if the reply's own state goes on past its end, between two host syncs.
                uses += len(ended) + (self.config.steps_per_sync > 1)
            self.states.save(first.slot, first.cache_key[: first.cached_length], uses)

    def _grow_running(self) -> None:
        for sequence in self.running:  # the list may lose its end meanwhile
            while not self.pool.grow(sequence.pages, self._length_after_step(sequence)):
                newest = self.running.pop()
                self._commit(newest)
                self.pool.release(newest.pages, keep=newest.length)
                self._release_state(newest, uses=1)
                self.waiting.appendleft(newest)
                if newest is sequence:
                    return

    def _admit(self) -> list[tuple[int, int]]:
        """Moves waiting sequences into the batch while there is room. Returns the pages to be copied."""
        rows = sum(len(self._samples_for(sequence)) for sequence in self.running) if self.waiting else 0
        tokens, copies = sum(sequence.length - sequence.cached_length for sequence in self.running), []
        under_way = {_next_tokens(each, each.cached_length) for each in self.running if not _is_decoding(each)}
        siblings: list[SeededSequence] = []  # they wait for their prompt, keep their rows, and let others pass
        while self.waiting and rows + len(siblings) < self.config.max_sequences:
            sequence = self.waiting[0]
            if self.running and sequence.params.sampler != self.running[0].params.sampler:
                break
            prefix, snapshot, shared = self._find(sequence)
            new, key = sequence.length - prefix.length, _next_tokens(sequence, prefix.length)
            if new > 1 and sequence.request.first_member and key in under_way:
                siblings.append(self.waiting.popleft())
                continue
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
            if self.states:
                sequence.slot = self.states.start(snapshot)
                self._plan_pause(sequence, shared)
        self.waiting.extendleft(reversed(siblings))
        return copies

    def _find(self, sequence: SeededSequence) -> tuple[Prefix, Snapshot | None, int]:
        """The prefix that it can start from, the state there, and the length of the prefix that has keys and values."""
        key = sequence.cache_key[:-1]  # the last token must run, for its logits
        prefix = self.pool.find(key)
        shared = usable = prefix.length if prefix.length >= sequence.image_length else 0
        if snapshot := self.states.find(key, shared) if self.states else None:
            usable = len(snapshot.tokens)
        elif self.states:
            usable = 0
        return prefix if usable == prefix.length else self.pool.find(key[:usable]), snapshot, shared

    def _plan_pause(self, sequence: SeededSequence, shared: int) -> None:
        """An earlier sequence began as this one does, as with a system prompt. If more do, they get a snapshot."""
        sequence.pause = 0, 0
        if shared - sequence.cached_length >= _WORTH_WAITING:
            key = sequence.cache_key[:shared]
            if any(each.cache_key[:shared] == key for each in islice(self.waiting, self.config.max_sequences)):
                sequence.pause = shared, len(self.waiting)

    def _release_state(self, sequence: SeededSequence, uses: int) -> None:
        if self.states and sequence.slot is not None:
            self.states.release(sequence.slot, sequence.cache_key[: sequence.cached_length], uses)
            sequence.slot = None

    def _reserve(self) -> None:
        """Gives memory to the pages and slots in use. It takes room for the most that the next batch can come to."""
        cache, states, had = self.decoder.cache, self.states, self.reserved

        def grown(size: int, pool: PagePool | StatePool, wanted: int) -> int:
            if pool.touched <= size:
                return size
            return cache_size(max(wanted, pool.touched, 2 * size), pool.capacity, cache.buffer.device)

        if self.pool.touched > had.pages or (states and states.touched > had.slots):
            rows, pages, slots = self.config.max_sequences, self.decoder.reserved_pages, self.decoder.reserved_slots
            for group in dict.fromkeys(map(self._groups.__getitem__, chain(self.running, self.waiting))):
                request, count = group.request, min(group.request.n, rows)
                pages += pages_needed(len(request.prompt_ids), count, request.max_tokens, cache.page_size)
                slots += count + 1
                if not (rows := rows - count):
                    break
            self.reserved = CacheSize(
                grown(had.pages, self.pool, max(pages, self._first.pages)),
                grown(had.slots, states, max(slots, self._first.slots)) if states else 0,
            )
            self.decoder.reserve(self.reserved.pages, self.reserved.slots)
        cache.zero_up_to(self.pool.touched)

    def _chunks(self) -> list[Chunk]:
        budget, chunks = self.config.max_batched_tokens - sum(map(_is_decoding, self.running)), []
        for sequence in self.running:
            end = sequence.length
            if not _is_decoding(sequence):
                end = min(end, sequence.cached_length + max(budget, 0))
                if sequence.cached_length < sequence.pause[0]:
                    end = min(end, sequence.pause[0])
                if end > sequence.cached_length:
                    end = max(end, sequence.image_length)
                budget -= end - sequence.cached_length
            if span := range(sequence.cached_length, end):
                chunks.append(Chunk(sequence, span, self._samples_for(sequence) if end == sequence.length else ()))
        return chunks

    def _retire(self) -> list[SequenceGroup]:
        groups: dict[SequenceGroup, None] = {}
        finished = [sequence for sequence in self.running if sequence.finish]
        for sequence, routed_experts in zip(finished, self.decoder.routed_experts(finished), strict=True):
            group, sequence.routed_experts = self._groups.pop(sequence), routed_experts
            self._release_state(sequence, uses=int(group.request.continues))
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
        self.pool.commit(sequence.pages, sequence.cache_key[: sequence.cached_length])

    def _samples_for(self, sequence: SeededSequence) -> list[SeededSequence]:
        return [sequence] if sequence.ids else self._groups[sequence].sequences

    def _length_after_step(self, sequence: SeededSequence) -> int:
        """The most tokens that it can have in the cache when the next step ends."""
        return sequence.length - 1 + min(self.config.steps_per_sync, sequence.tokens_left)


def _is_decoding(sequence: SeededSequence) -> bool:
    return bool(sequence.ids) and sequence.cached_length == sequence.length - 1


def _next_tokens(sequence: SeededSequence, start: int) -> tuple[int, ...]:
    """The same for two sequences that are about to compute the same thing."""
    return sequence.cache_key[: start + _WORTH_WAITING]
