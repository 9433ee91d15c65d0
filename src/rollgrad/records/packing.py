"""Packs sequences into one row with no padding: each prompt once for all its completions, and branches as a tree.

The shift by one, from a token to the hidden state that predicts it, happens here.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from rollgrad.records.images import PromptImages
from rollgrad.records.trajectory import Trajectory


@dataclass(frozen=True)
class PrefixGroup:
    """Where one prompt lies in a packed batch and, right after it, each of the completions that attend to it.

    With `parents` it is a prefix tree in depth-first order, whose root is `prompt`. A segment attends to its ancestors.
    """

    prompt: range
    completions: tuple[range, ...]
    images: PromptImages | None = None
    parents: tuple[int, ...] = ()  # for each completion, an index into `segments`. Empty: the prompt for all

    @property
    def segments(self) -> tuple[range, ...]:
        return self.prompt, *self.completions

    @property
    def completion_tokens(self) -> range:
        """All the completions together."""
        return range(self.prompt.stop, self.segments[-1].stop)

    @cached_property
    def contexts(self) -> list[list[range]]:
        """For each of `segments`, all that it attends to: its ancestors from the root on, and last itself."""
        contexts = [[self.prompt]]
        for span, parent in zip(self.completions, self.parents or [0] * len(self.completions), strict=True):
            contexts.append([*contexts[parent], span])
        return contexts

    @cached_property
    def prefixes(self) -> dict[range, range]:
        """Each segment that others attend to, with all their tokens, which follow it."""
        return {span: range(span.stop, own.stop) for *ancestors, own in self.contexts for span in ancestors}


@dataclass(frozen=True)
class PackedBatch:
    """The input of one forward pass. Its targets are the trajectories' action tokens, in order."""

    trajectories: tuple[Trajectory, ...]
    prefix_groups: tuple[PrefixGroup, ...]
    rows: tuple[np.ndarray, ...]  # for each trajectory, the index of each of its packed tokens, from the prompt's first
    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], each within its own sequence
    logits_indices: Tensor  # [targets]: the token whose hidden state predicts each target
    targets: Tensor  # [targets]


def pack(trajectories: Sequence[Trajectory], *, whole: bool = False) -> PackedBatch:
    """Neighbours with the same prompt share it. Beside branches, any common prefix is shared, in any order.

    Each trajectory needs at least one action token. With `whole`, the tokens that predict no target are packed too.
    """
    ids: list[np.ndarray] = []
    positions: list[np.ndarray] = []
    trees: list[_Tree] = []
    rows, path, end = [np.zeros(0, np.int64)] * len(trajectories), np.zeros(0, np.int64), 0
    for index, shared in _sharing(trajectories, whole):
        trajectory = trajectories[index]
        new = _tokens(trajectory, whole, shared)
        if not shared:
            trees.append(_Tree(trajectory.images))
            if trajectory.episode_id is None:  # so that a prompt is one segment, whether or not it is shared
                trees[-1].cuts.add(end + len(trajectory.prompt_ids))
        trees[-1].add(range(end, end + len(new)), int(path[shared - 1]) if shared else None)
        rows[index] = path = np.concatenate([path[:shared], np.arange(end, end := end + len(new))])
        ids.append(new)
        positions.append(np.arange(shared, len(path)))
    predictors = [own[len(t.prompt_ids) - 1 + t.actions_array] for t, own in zip(trajectories, rows, strict=True)]
    targets = [t.ids_array[t.actions_array] for t in trajectories]
    arrays = (np.concatenate([np.zeros(0, np.int64), *parts]) for parts in (ids, positions, predictors, targets))
    groups = tuple(tree.prefix_group() for tree in trees)
    return PackedBatch(tuple(trajectories), groups, tuple(rows), *map(torch.from_numpy, arrays))


def packed_length(trajectory: Trajectory) -> int:
    """How many completion tokens are packed. The last action token and what follows it predict no target."""
    mask = trajectory.mask_array
    return trajectory.completion_length - 1 if mask is None else mask.tobytes().rindex(1)


def packed_tokens(trajectories: Sequence[Trajectory]) -> int:
    """How many tokens `pack` makes of them."""
    lengths = sum(len(t.prompt_ids) + packed_length(t) for t in trajectories)
    return lengths - sum(shared for _, shared in _sharing(trajectories, whole=False))


class _Tree:
    """Builds a `PrefixGroup` from runs of tokens, each of which goes on from a token of an earlier run."""

    def __init__(self, images: PromptImages | None) -> None:
        self.images, self.cuts = images, set[int]()
        self._predecessors: dict[int, int] = {}  # of each run's first token

    def add(self, run: range, predecessor: int | None) -> None:
        if run:
            self.cuts |= {run.start, run.stop}
        if run and predecessor is not None:
            self.cuts.add(predecessor + 1)
            self._predecessors[run.start] = predecessor

    def prefix_group(self) -> PrefixGroup:
        cuts = sorted(self.cuts)
        prompt, *others = (range(start, stop) for start, stop in pairwise(cuts))
        parents = tuple(bisect_right(cuts, self._predecessors.get(each.start, each.start - 1)) - 1 for each in others)
        return PrefixGroup(prompt, tuple(others), self.images, parents if any(parents) else ())


def _sharing(trajectories: Sequence[Trajectory], whole: bool) -> Iterator[tuple[int, int]]:
    """The trajectories' indices in packed order, each with how many tokens it shares with the one before."""
    if all(trajectory.episode_id is None for trajectory in trajectories):
        keys = [None, *(trajectory.prompt_key for trajectory in trajectories)]
        yield from ((n, len(t.prompt_ids) * (keys[n] == keys[n + 1])) for n, t in enumerate(trajectories))
        return
    tokens = [_tokens(trajectory, whole) for trajectory in trajectories]
    order = sorted(range(len(tokens)), key=lambda index: tokens[index].tobytes())
    yield order[0], 0
    for before, index in pairwise(order):
        one, other, shared = trajectories[before], trajectories[index], _common(tokens[before], tokens[index])
        if one.routed_experts and other.routed_experts:
            shared = min(shared, _common(one.routed_experts.ids, other.routed_experts.ids))
        is_alike = one.images == other.images and bool(one.routed_experts) == bool(other.routed_experts)
        yield index, shared if is_alike and shared >= (one.images.length if one.images else 0) else 0


def _tokens(trajectory: Trajectory, whole: bool, start: int = 0) -> np.ndarray:
    """Those of its prompt and its completion that are packed, from `start` on."""
    prompt, end = trajectory.prompt_ids, None if whole else packed_length(trajectory)
    return np.concatenate([np.array(prompt[start:], np.int64), trajectory.ids_array[max(start - len(prompt), 0) : end]])


def _common(one: np.ndarray, other: np.ndarray) -> int:
    """How many of their first rows are equal."""
    length = min(len(one), len(other))
    return int(min(np.nonzero(one[:length] != other[:length])[0][:1], default=length))
