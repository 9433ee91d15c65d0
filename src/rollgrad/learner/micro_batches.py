"""Splits a rollout into mini-batches, one for each optimizer step, and those into micro-batches that fit memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import ceil

import numpy as np

from rollgrad.records import Trajectory
from rollgrad.records.packing import packed_length

# A family is cut for speed only while computing its prompt again adds at most this share to its work.
_WORTH_RECOMPUTING = 1 / 16


@dataclass(frozen=True)
class Budget:
    """The size of a micro-batch, in rows."""

    limit: int  # exceeded only by a single completion
    target: int  # more gains no speed; exceeded, up to the limit, to keep a prompt with its completions
    shares_prompts: bool = True  # False for a model that is run on a padded batch


def minibatches(completions: int, parts: int, seed: Sequence[int]) -> list[list[int]]:
    """A seeded shuffle of the completions, cut into parts whose sizes differ by at most one."""
    order = np.random.default_rng(seed).permutation(completions)
    return [sorted(part.tolist()) for part in np.array_split(order, parts)]


def micro_batches(trajectories: Sequence[Trajectory], chosen: Iterable[int], budget: Budget) -> list[list[int]]:
    """The chosen indices into `trajectories`, in batches in which those with the same prompt are neighbours."""
    if not budget.shares_prompts:
        return _padded(trajectories, chosen, budget.target)
    families: dict[tuple[int, ...], list[int]] = {}
    for index in chosen:
        families.setdefault(trajectories[index].prompt_ids, []).append(index)
    batches: list[list[int]] = []
    room = 0
    for members in families.values():
        for piece, rows in _cut_family(trajectories, members, budget):
            if rows > room:
                batches.append([])
                room = budget.target
            batches[-1] += piece
            room -= rows
    return batches


def _cut_family(trajectories: Sequence[Trajectory], members: list[int], budget: Budget) -> list[tuple[list[int], int]]:
    """Pieces of about equal size, each with its number of rows."""
    prompt = len(trajectories[members[0]].prompt_ids)
    sizes = {index: packed_length(trajectories[index]) for index in members}
    total = sum(sizes.values())
    room = min(budget.limit - prompt, max(budget.target - prompt, int(prompt / _WORTH_RECOMPUTING)))
    even = total / max(ceil(total / max(room, 1)), 1)
    pieces: list[tuple[list[int], int]] = []
    # By length, so that completions of one length are neighbours and share one call of the attention kernel.
    for index in sorted(members, key=lambda index: -sizes[index]):
        piece, used = pieces[-1] if pieces else ([], 0)
        if piece and used + sizes[index] <= room and (used < even or not sizes[index]):
            pieces[-1] = ([*piece, index], used + sizes[index])
        else:
            pieces.append(([index], sizes[index]))
    return [(piece, prompt + used) for piece, used in pieces]


def _padded(trajectories: Sequence[Trajectory], chosen: Iterable[int], rows: int) -> list[list[int]]:
    batches: list[list[int]] = []
    for index in sorted(chosen, key=lambda index: -trajectories[index].length):
        if not batches or (len(batches[-1]) + 1) * trajectories[batches[-1][0]].length > rows:
            batches.append([])
        batches[-1].append(index)
    return batches


def rounds(
    trajectories: Sequence[Trajectory], chosen: Iterable[int], budget: Budget, ranks: int
) -> list[list[list[int]]]:
    """Micro-batches, `ranks` at a time; the last round may have fewer.

    Ranks wait for each other in every round, so a round's batches are of about the same number of tokens.
    """
    chosen = list(chosen)
    batches = micro_batches(trajectories, chosen, budget)
    if ranks == 1:
        return [[batch] for batch in batches]

    def rows(batch: list[int]) -> int:
        prompts = {trajectories[index].prompt_ids for index in batch}
        return sum(map(len, prompts)) + sum(packed_length(trajectories[index]) for index in batch)

    def duration(plan: list[list[int]]) -> int:
        return sum(sorted(map(rows, plan), reverse=True)[::ranks])

    # Smaller batches fill the last round, at the price of computing some prompts again. The quickest plan is taken.
    even = ceil(sum(map(rows, batches)) / (ranks * ceil(len(batches) / ranks))) if batches else 1
    sizes = [min(ceil(even * slack), budget.limit) for slack in (1, 1.1, 1.25, 1.5)]
    smaller = [micro_batches(trajectories, chosen, replace(budget, limit=size, target=size)) for size in sizes]
    best = sorted(min(batches, *smaller, key=duration), key=rows, reverse=True)
    return [best[start : start + ranks] for start in range(0, len(best), ranks)]
