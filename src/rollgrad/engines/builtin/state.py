"""The state of one call of the engine: its sequences, their random numbers and their supports."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from rollgrad.engines.protocol import Request, SamplingParams, SequenceState
from rollgrad.head import Shard
from rollgrad.records import Support, Trajectory


@dataclass(kw_only=True)
class SeededSequence(SequenceState):
    """A sequence whose random numbers are drawn in advance, so that they do not depend on the batch."""

    uniforms: Tensor  # [max_tokens] float64: one for each token
    support_indices: list[int] = field(default_factory=list)  # into the supports of the `GenerationState`


SequenceGroup = list[SeededSequence]  # those of one request
Sampled = tuple[Tensor, Tensor, Tensor | None]  # for each row: an id, its log-prob and the bitmap of its support


class GenerationState:
    def __init__(self, requests: Sequence[Request], params: SamplingParams, vocab_shard: Shard | None = None) -> None:
        self.params, self.vocab_shard = params, vocab_shard
        self.groups: list[SequenceGroup] = []
        for request in requests:
            uniforms = torch.from_numpy(np.random.default_rng(request.seed).random((request.n, request.max_tokens)))
            self.groups.append([SeededSequence(request, params, uniforms=row) for row in uniforms])
        self._supports: list[Support] = []
        self._support_count = 0

    def sample(self, logits: Tensor, uniforms: Tensor) -> Sampled:
        """Samples from each row of logits. The results stay on the device."""
        return self.params.sampler.draw(logits, uniforms, self.vocab_shard)

    def record(self, sequences: Sequence[SeededSequence], parts: Sequence[Sampled]) -> None:
        """Appends each row of the parts to its sequence, unless that has finished. All reach the host together."""
        columns = [part[0] for part in parts], [part[1] for part in parts]
        ids, logprobs = torch.stack([torch.cat(column).double() for column in columns]).tolist()
        for row, (sequence, token, logprob) in enumerate(zip(sequences, map(int, ids), logprobs, strict=True)):
            if sequence.finish is None:
                if math.isnan(logprob):
                    raise FloatingPointError(
                        "The model's logits are not finite. Lower update.lr, or check the weights."
                    )
                sequence.append(token, logprob)
                sequence.support_indices.append(self._support_count + row)
        if bitmaps := [bitmap for _, _, bitmap in parts if bitmap is not None]:
            self._supports.append(Support.from_bitmap(torch.cat(bitmaps)).to(torch.device("cpu")))
            self._support_count += len(sequences)

    def trajectories(self, version: int) -> list[list[Trajectory]]:
        """Those of each request, once every sequence has finished."""
        supports = Support.concat(self._supports) if self._supports else None
        if supports is not None and self.vocab_shard:
            supports = Support.union(self.vocab_shard.group.all_gather_object(supports))
        return [
            [each.trajectory(supports and supports.select(each.support_indices), version) for each in group]
            for group in self.groups
        ]
