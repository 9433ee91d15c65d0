"""A request while the engine works on it: its sequences, with their random numbers, pages and supports."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollgrad.engines.builtin.page_pool import PageTable, page_table
from rollgrad.engines.protocol import Request, SequenceState
from rollgrad.engines.sampling_params import SamplingParams
from rollgrad.head import Shard
from rollgrad.head.logits import spans
from rollgrad.head.sampling import MAX_ROWS, Sampler
from rollgrad.records import RoutedExperts, SupportBuilder, append_supports

_UNIFORMS_AT_ONCE = 256
_CUDA_ROWS = 256  # drawn at a time. A guess: sorting them for top-p takes about 1 GB at 152k ids


@dataclass(kw_only=True, eq=False)
class SeededSequence(SequenceState):
    """A sequence with one random number for each of its tokens, which the seed fixes whatever the batch."""

    member: int  # which of the samples of its request's seed
    pages: PageTable = field(default_factory=page_table)
    cached_length: int = 0  # how many of its tokens, with the prompt's, have their keys and values in `pages`
    slot: int | None = None  # of its recurrent state after those tokens, in a hybrid model
    pause: tuple[int, int] = (0, 0)  # a length at which its prefill stops for a snapshot, and how many wait for that
    routed_experts: RoutedExperts | None = None  # once it has finished
    support: SupportBuilder = field(default_factory=SupportBuilder)
    _uniforms: np.ndarray = field(default_factory=lambda: np.empty(0))
    _first_uniform: int = 0

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def length(self) -> int:
        return len(self.request.prompt_ids) + len(self.ids)

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.request.prompt_ids + tuple(self.ids)

    @property
    def cache_key(self) -> tuple[int, ...]:
        """Its tokens as prefix caching knows them. With images, the first is a number that stands for those too."""
        return self._prompt_key + tuple(self.ids)

    @cached_property
    def _prompt_key(self) -> tuple[int, ...]:
        prompt, images = self.request.prompt_ids, self.request.images
        if images is None:
            return prompt
        identity = repr((prompt[: images.length], [image.digest for image in images.images]))
        return (-1 - int.from_bytes(hashlib.sha256(identity.encode()).digest()), *prompt[1:])

    @property
    def image_length(self) -> int:
        """How many of its first tokens must go through the model together, as they hold its images."""
        return self.request.images.length if self.request.images else 0

    def uniforms(self, count: int) -> np.ndarray:
        """Those of its next tokens: a part of row `member` of the seed's [n, max_tokens] numbers."""
        start = len(self.ids) - self._first_uniform
        if start + count > len(self._uniforms):
            bits = np.random.PCG64(self.request.seed).advance(self.member * self.request.max_tokens + len(self.ids))
            self._uniforms = np.random.Generator(bits).random(max(count, min(_UNIFORMS_AT_ONCE, self.tokens_left)))
            self._first_uniform, start = len(self.ids), 0
        return self._uniforms[start : start + count]


@dataclass(frozen=True, eq=False)
class SequenceGroup:
    """The sequences of one request."""

    id: int
    request: Request
    params: SamplingParams
    version: int

    @cached_property
    def sequences(self) -> list[SeededSequence]:
        return [SeededSequence(self.request, self.params, member=member) for member in self.request.members]

    @property
    def finished(self) -> bool:
        return all(sequence.finish for sequence in self.sequences)


class Sampled(NamedTuple):
    """One token for each of some rows, on the device."""

    ids: Tensor
    logprobs: Tensor
    bitmap: Tensor | None  # of the supports


def draw(
    sampler: Sampler, logits: Tensor, uniforms: Tensor, shard: Shard | None, rows: Tensor | None = None
) -> Sampled:
    """Samples from each row of the logits, which it overwrites, or from each of `rows`, which may repeat."""
    parts = spans(len(uniforms), MAX_ROWS if logits.is_cpu else _CUDA_ROWS)
    return _concat([Sampled(*sampler.draw(logits[p if rows is None else rows[p]], uniforms[p], shard)) for p in parts])


def record(sequences: Sequence[SeededSequence], steps: Sequence[Sampled]) -> None:
    """Appends each step's tokens to the sequences, up to the end of each. All reach the host together."""
    sampled, builders = _concat(steps), list[SupportBuilder | None]()
    ids, logprobs = torch.stack([sampled.ids.double(), sampled.logprobs.double()]).tolist()
    for sequence, token, logprob in zip([*sequences] * len(steps), map(int, ids), logprobs, strict=True):
        builders.append(None if sequence.finish else sequence.support)
        if not sequence.finish:
            if math.isnan(logprob):
                raise FloatingPointError("The model's logits are not finite. Lower update.lr, or check the weights.")
            sequence.append(token, logprob)
    if sampled.bitmap is not None:
        append_supports(builders, sampled.bitmap)


def _concat(parts: Sequence[Sampled]) -> Sampled:
    if len(parts) == 1:
        return parts[0]
    ids, logprobs, bitmaps = zip(*parts, strict=True)
    return Sampled(torch.cat(ids), torch.cat(logprobs), None if bitmaps[0] is None else torch.cat(bitmaps))
