"""How an engine is to sample, and a sample while it grows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from rollgrad.head import Shard
from rollgrad.head.sampling import Sampler
from rollgrad.records import Completion, Finish, Request, Support


@dataclass(frozen=True)
class Decoding:
    """How tokens are drawn and when a completion ends."""

    sampler: Sampler
    max_new_tokens: int
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    decode: Callable[[Sequence[int]], str] | None = None  # needed with stop strings

    def of(self, request: Request) -> "Decoding":
        return self if request.max_tokens is None else replace(self, max_new_tokens=request.max_tokens)

    def finish(self, ids: list[int]) -> Finish | None:
        """Why a completion ends with its last id, if it does."""
        if ids[-1] in self.stop_ids:
            return "stop"
        for stop in self.stop_strings:
            assert self.decode is not None
            # A token holds at least one byte. The spare ones keep a tokenizer from trimming a leading space.
            if stop in self.decode(ids[-len(stop.encode()) - 4 :]):
                return "stop"
        return "length" if len(ids) == self.max_new_tokens else None


@dataclass
class Sample:
    decoding: Decoding  # its request's
    uniforms: Tensor  # [max_new_tokens] float64: one for each draw
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    support_rows: list[int] = field(default_factory=list)  # in the `Transcript`
    finish: Finish | None = None


class Transcript:
    """The samples of one call of an engine."""

    def __init__(self, requests: Sequence[Request], decoding: Decoding, shard: Shard | None = None) -> None:
        self.decoding, self.shard = decoding, shard
        self.samples = [
            [Sample(own, row) for row in torch.from_numpy(np.random.default_rng(request.seed).random(shape))]
            for request in requests
            for own in [decoding.of(request)]
            for shape in [(request.samples, own.max_new_tokens)]
        ]
        self._supports: list[Support] = []
        self._support_rows = 0

    def draw(self, logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.decoding.sampler.draw(logits, uniforms, self.shard)

    def record(self, samples: Sequence[Sample], ids: Tensor, logprobs: Tensor, bitmap: Tensor | None) -> None:
        """Adds one drawn token to each of the samples that is still going."""
        for row, (sample, token, logprob) in enumerate(zip(samples, ids.tolist(), logprobs.tolist(), strict=True)):
            if sample.finish is None:
                if logprob != logprob:
                    raise FloatingPointError(
                        "The model's logits are not finite. Lower update.lr, or check the weights."
                    )
                sample.ids.append(token)
                sample.logprobs.append(logprob)
                sample.support_rows.append(self._support_rows + row)
                sample.finish = sample.decoding.finish(sample.ids)
        if bitmap is not None:
            self._supports.append(Support.from_bitmap(bitmap).to(torch.device("cpu")))
            self._support_rows += len(samples)

    def completions(self) -> list[list[Completion]]:
        supports = Support.concat(self._supports) if self._supports else None
        if supports is not None and self.shard:
            supports = Support.union(self.shard.group.all_gather_object(supports))

        def completion(sample: Sample) -> Completion:
            assert sample.finish is not None
            support = None if supports is None else supports.select(sample.support_rows)
            return Completion(tuple(sample.ids), tuple(sample.logprobs), sample.finish, support)

        return [[completion(sample) for sample in group] for group in self.samples]
