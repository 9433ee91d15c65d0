"""Packs sequences into one row with no padding, each prompt once for all its completions.

The shift by one, from a token to the hidden state that predicts it, happens here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from rollgrad.records.images import PromptImages
from rollgrad.records.trajectory import Trajectory


@dataclass(frozen=True)
class PrefixGroup:
    """Where one prompt lies in a packed batch and, right after it, each of the completions that attend to it."""

    prompt: range
    completions: tuple[range, ...]
    images: PromptImages | None = None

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


def pack(trajectories: Sequence[Trajectory], *, whole: bool = False) -> PackedBatch:
    """Neighbours with the same prompt share it. Each trajectory needs at least one action token.

    With `whole`, the tokens that predict no target are packed too.
    """
    ids: list[np.ndarray] = []
    positions: list[np.ndarray] = []
    logits_indices: list[np.ndarray] = []
    targets: list[np.ndarray] = []
    prefix_groups, end = [], 0
    for _, same in groupby(trajectories, key=lambda trajectory: trajectory.prompt_key):
        members = list(same)
        prompt = members[0].prompt_ids
        prompt_span = range(end, end := end + len(prompt))
        ids.append(np.array(prompt, np.int64))
        positions.append(np.arange(len(prompt)))
        completions = []
        for trajectory in members:
            tokens, actions = trajectory.ids_array, trajectory.actions_array
            span = range(end, end := end + (len(tokens) if whole else packed_length(trajectory)))
            ids.append(tokens[: len(span)])
            positions.append(np.arange(len(prompt), len(prompt) + len(span)))
            logits_indices.append(np.where(actions, span.start + actions - 1, prompt_span.stop - 1))
            targets.append(tokens[actions])
            if span:
                completions.append(span)
        prefix_groups.append(PrefixGroup(prompt_span, tuple(completions), members[0].images))
    arrays = (np.concatenate([np.zeros(0, np.int64), *parts]) for parts in (ids, positions, logits_indices, targets))
    return PackedBatch(tuple(trajectories), tuple(prefix_groups), *map(torch.from_numpy, arrays))


def packed_length(trajectory: Trajectory) -> int:
    """How many completion tokens are packed. The last action token and what follows it predict no target."""
    mask = trajectory.mask_array
    return trajectory.completion_length - 1 if mask is None else mask.tobytes().rindex(1)
