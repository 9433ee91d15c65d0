"""Packs sequences into one row with no padding, each prompt once for all its completions.

The shift by one, from a token to the hidden state that predicts it, happens here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from rollgrad.records.trajectory import Trajectory


@dataclass(frozen=True)
class PrefixGroup:
    """Where one prompt lies in a packed batch and, right after it, each of the completions that attend to it."""

    prompt: range
    completions: tuple[range, ...]

    @property
    def completion_tokens(self) -> range:
        """All the completions together."""
        return range(self.prompt.stop, self.completions[-1].stop if self.completions else self.prompt.stop)


@dataclass(frozen=True)
class PackedBatch:
    """The input of one forward pass. Its targets are the trajectories' action tokens, in order."""

    trajectories: tuple[Trajectory, ...]
    prefix_groups: tuple[PrefixGroup, ...]
    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], each within its own sequence
    logits_indices: Tensor  # [targets]: the token whose hidden state predicts each target
    targets: Tensor  # [targets]


def pack(trajectories: Sequence[Trajectory]) -> PackedBatch:
    """Neighbours with the same prompt share it. Each trajectory needs at least one action token."""
    ids: list[int] = []
    positions: list[int] = []
    logits_indices: list[int] = []
    targets: list[int] = []
    prefix_groups = []
    for prompt, members in groupby(trajectories, key=lambda trajectory: trajectory.prompt_ids):
        prompt_span = range(len(ids), len(ids) + len(prompt))
        ids += prompt
        positions += range(len(prompt))
        completions = []
        for trajectory in members:
            span, actions = range(len(ids), len(ids) + packed_length(trajectory)), trajectory.actions
            ids += trajectory.completion_ids[: len(span)]
            positions += range(len(prompt), len(prompt) + len(span))
            logits_indices += [span[index - 1] if index else prompt_span[-1] for index in actions]
            targets += [trajectory.completion_ids[index] for index in actions]
            if span:
                completions.append(span)
        prefix_groups.append(PrefixGroup(prompt_span, tuple(completions)))
    tensors = map(torch.tensor, (ids, positions, logits_indices, targets))
    return PackedBatch(tuple(trajectories), tuple(prefix_groups), *tensors)


def packed_length(trajectory: Trajectory) -> int:
    """How many completion tokens are packed. The last action token and what follows it predict no target."""
    mask, last = trajectory.action_mask, len(trajectory.completion_ids) - 1
    return last if mask is None else next(index for index in range(last, -1, -1) if mask[index])
