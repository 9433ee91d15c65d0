"""The order in which training draws its prompts: shuffled passes, mixed by weight, and thinned by a curriculum."""

import zlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from random import Random
from typing import Any

import numpy as np

from rollgrad.data import Mixture
from rollgrad.records import Prompt, Trajectory

# These go into checkpoints, as JSON. Data without names is the source "".
Draw = tuple[str, int]  # a source, and an index into its prompts
Cursor = dict[str, tuple[int, float]]  # by source: the position in its endless stream, and the prompts that it is owed

# Guesses.
_CHANCES = (1.0, 0.25, 0.1)  # that a prompt is taken, by how many of its last groups in a row were flat
_FLAT = 0.1  # of the source's recent widest range of rewards: a small length penalty does not make a group informative
_FORGETTING = 0.99  # for each group, so that one outlier does not set that range for good


class Curriculum:
    """Remembers the prompts whose completions all got about the same reward: always solved, or never."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._streaks: dict[Draw, int] = {}
        self._ranges: dict[str, float] = {}

    def __len__(self) -> int:
        """How many prompts it holds back."""
        return len(self._streaks)

    def takes(self, draw: Draw, position: int) -> bool:
        streak = self._streaks.get(draw, 0)
        return not streak or Random(f"{self._seed} {draw[0]} {position}").random() < _CHANCES[streak]

    def observe(self, draw: Draw, group: Sequence[Trajectory]) -> None:
        if len(rewards := [t.reward for t in group if t.reward is not None]) < 2:
            return
        spread = max(rewards) - min(rewards)
        widest = self._ranges[draw[0]] = max(spread, _FORGETTING * self._ranges.get(draw[0], 0.0))
        if spread > _FLAT * widest:
            self._streaks.pop(draw, None)
        else:
            self._streaks[draw] = min(self._streaks.get(draw, 0) + 1, len(_CHANCES) - 1)

    def state(self) -> dict[str, Any]:
        return {"streaks": [[*draw, streak] for draw, streak in self._streaks.items()], "ranges": dict(self._ranges)}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._streaks = {(source, index): streak for source, index, streak in state["streaks"]}
        self._ranges = dict(state["ranges"])


class PromptStream:
    """Draws prompts. The caller holds the cursor, so a step that fails can draw the same ones again."""

    def __init__(
        self, prompts: Mixture, weights: Mapping[str | None, float], seed: int, curriculum: Curriculum | None = None
    ) -> None:
        self._parts, self._seed, self.curriculum = prompts.parts, seed, curriculum
        # By name, so that the order of a file's keys does not matter.
        named = sorted((name or "", weight) for name, weight in weights.items() if weight)
        self._shares = {name: weight / sum(weight for _, weight in named) for name, weight in named}

    def draw(self, cursor: Cursor, count: int) -> tuple[list[Draw], Cursor]:
        """Each prompt comes from the source that is owed the most, so the shares hold in every step."""
        positions = {name: position for name, (position, _) in cursor.items()}
        owed, draws = {name: cursor.get(name, (0, 0.0))[1] for name in self._shares}, list[Draw]()
        for _ in range(count):
            owed = {name: owed[name] + share for name, share in self._shares.items()}
            source = max(owed, key=owed.__getitem__)
            owed[source] -= 1
            index, positions[source] = self._next(source, positions.get(source, 0))
            draws.append((source, index))
        return draws, {name: (positions.get(name, 0), owed.get(name, 0.0)) for name in {**positions, **owed}}

    def prompts(self, draws: Sequence[Draw]) -> list[Prompt]:
        return [self._parts[source or None][index] for source, index in draws]

    def _next(self, source: str, position: int) -> tuple[int, int]:
        """The source's next prompt, and the position after it."""
        size, seed = len(self._parts[source or None]), self._seed + zlib.crc32(source.encode())
        while True:
            (index,) = prompt_order(size, seed, position, 1)
            position += 1
            if self.curriculum is None or self.curriculum.takes((source, index), position):
                return index, position


def read_cursor(stored: int | Cursor) -> Cursor:
    """Checkpoints from before mixtures have one position."""
    return {"": (stored, 0.0)} if isinstance(stored, int) else stored


def prompt_order(count: int, seed: int, start: int, n: int) -> list[int]:
    """Positions `start` to `start + n` of an endless stream in which each epoch is a new shuffle of `range(count)`."""
    if count < 1:
        raise ValueError("There is no order of 0 prompts.")
    return [int(_shuffle(count, seed, position // count)[position % count]) for position in range(start, start + n)]


@lru_cache(maxsize=128)  # the current epoch of each source
def _shuffle(count: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy keeps a bit generator's stream the same between releases, but not `permutation`'s: a resume needs that.
    return np.random.PCG64([epoch, seed]).random_raw(count).argsort(kind="stable")
