"""Splits a rollout into mini-batches, one for each optimizer step, and those into micro-batches that fit memory."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Self

import numpy as np
import torch

from rollgrad.records import Trajectory, episode_indices
from rollgrad.records.packing import packed_tokens

# A prefix group is split for speed only while computing its prompt again adds at most this share to its work.
_WORTH_RECOMPUTING = 1 / 16
_CHECKPOINTING_COST = 4 / 3  # a second forward pass, beside the first and a backward pass that costs two
# On a CPU, matmuls reach their full rate within some hundreds of tokens, and more only costs memory. Narrow models need
# more to outweigh Python's own time, and can afford them. The figure for a GPU is a guess.
_CPU_TOKENS = (128, 4096)
_CPU_ACTIVATIONS = 640 * 2**20
_GPU_TOKENS = 16384


@dataclass(frozen=True)
class TokenBudget:
    """The size of a micro-batch, in packed tokens."""

    limit: int  # exceeded only by a single completion, or an episode that must stay whole
    target: int  # more gains no speed; exceeded, up to the limit, to keep a prompt with its completions
    shares_prompts: bool = True  # False for a model that is run on a padded batch
    # Under `activation_checkpointing=auto`, the tokens that fit without it. `limit` is then what fits with it.
    plain_capacity: int | None = None
    is_fixed: bool = False  # the user set the size, so it is not lowered to do without checkpointing
    splits_episodes: bool = False  # the loss needs no episode's branches in one piece

    def at_most(self, limit: int) -> Self:
        return replace(self, limit=min(self.limit, limit), target=min(self.target, limit))


def target_tokens(device: torch.device, token_bytes: int) -> int:
    """The micro-batch size beyond which there is no speed to gain."""
    fewest, most = _CPU_TOKENS
    return min(max(_CPU_ACTIVATIONS // token_bytes, fewest), most) if device.type == "cpu" else _GPU_TOKENS


def choose_checkpointing(
    trajectories: Sequence[Trajectory], members: Sequence[int], budget: TokenBudget
) -> tuple[bool, TokenBudget]:
    """Whether `auto` checkpoints a pass over these members, and the budget of that pass.

    It does if a micro-batch would not fit otherwise, or if it lets so many more completions share their prompt that
    it takes less time.
    """
    if budget.plain_capacity is None:
        return False, budget
    plain = budget if budget.is_fixed else budget.at_most(budget.plain_capacity)
    sizes, larger = (micro_batch_sizes(trajectories, members, each) for each in (plain, budget))
    if max(sizes, default=0) > budget.plain_capacity or sum(sizes) > _CHECKPOINTING_COST * sum(larger):
        return True, budget
    return False, plain


def micro_batch_sizes(trajectories: Sequence[Trajectory], members: Iterable[int], budget: TokenBudget) -> list[int]:
    batches = micro_batches(trajectories, members, budget)
    return [batch_tokens([trajectories[index] for index in batch], budget.shares_prompts) for batch in batches]


def batch_tokens(trajectories: Sequence[Trajectory], shares_prompts: bool) -> int:
    """How many tokens a model runs for them: packed, or else padded."""
    if not shares_prompts:
        return len(trajectories) * max(trajectory.length for trajectory in trajectories)
    return packed_tokens(trajectories)


def minibatches(completions: int, parts: int, seed: Sequence[int]) -> list[list[int]]:
    """A seeded shuffle of the completions, cut into parts whose sizes differ by at most one."""
    order = np.random.default_rng(seed).permutation(completions)
    return [sorted(part.tolist()) for part in np.array_split(order, parts)]


def micro_batches(trajectories: Sequence[Trajectory], members: Iterable[int], budget: TokenBudget) -> list[list[int]]:
    """Splits `members`, which are indices into `trajectories`, so that those with the same prompt are neighbours."""
    units = indivisible_units(trajectories, members, budget)
    if not budget.shares_prompts:
        return _padded_batches(trajectories, units, budget.target)
    uses = Counter(trajectories[index].prompt_key for unit in units for index in unit)
    by_prompt: dict[tuple[Hashable, int], list[list[int]]] = {}
    for unit in units:
        usual = max((trajectories[index] for index in unit), key=lambda trajectory: uses[trajectory.prompt_key])
        by_prompt.setdefault((usual.prompt_key, len(usual.prompt_ids)), []).append(unit)
    batches: list[list[int]] = []
    room = 0
    for (_, prompt), group in by_prompt.items():
        for part, tokens in _split_group(trajectories, group, prompt, budget):
            if tokens > room:
                batches.append([])
                room = budget.target
            batches[-1] += part
            room -= tokens
    return batches


def indivisible_units(
    trajectories: Sequence[Trajectory], members: Iterable[int], budget: TokenBudget
) -> list[list[int]]:
    """The members that go into one micro-batch together: an episode's branches, or those of them that fit."""

    def split(branches: list[int]) -> list[list[int]]:
        may_split = budget.splits_episodes and len(branches) > 1
        if not may_split or batch_tokens([trajectories[i] for i in branches], budget.shares_prompts) <= budget.limit:
            return [branches]
        return split(branches[: len(branches) // 2]) + split(branches[len(branches) // 2 :])

    return [unit for branches in episode_indices(trajectories, members) for unit in split(branches)]


def _split_group(
    trajectories: Sequence[Trajectory], units: list[list[int]], prompt: int, budget: TokenBudget
) -> list[tuple[list[int], int]]:
    """Splits the units that share a prompt of this length into parts of about equal size, each with its tokens."""
    sizes = [packed_tokens([trajectories[index] for index in unit]) - prompt for unit in units]
    total = sum(sizes)
    room = min(budget.limit - prompt, max(budget.target - prompt, int(prompt / _WORTH_RECOMPUTING)))
    even = total / max(ceil(total / max(room, 1)), 1)
    parts: list[tuple[list[int], int]] = []
    # By length, so that completions of one length are neighbours and share one call of the attention kernel.
    for size, unit in sorted(zip(sizes, units, strict=True), key=lambda pair: -pair[0]):
        part, used = parts[-1] if parts else ([], 0)
        if part and used + size <= room and (used < even or not size):
            part += unit
            parts[-1] = (part, used + size)
        else:
            parts.append((unit, size))
    return [(part, prompt + used) for part, used in parts]


def _padded_batches(trajectories: Sequence[Trajectory], units: list[list[int]], tokens: int) -> list[list[int]]:
    def width(unit: list[int]) -> int:
        return max(trajectories[index].length for index in unit)

    batches: list[list[int]] = []
    widest = 0
    for unit in sorted(units, key=lambda unit: -width(unit)):
        if not batches or (len(batches[-1]) + len(unit)) * widest > tokens:
            batches.append([])
            widest = width(unit)
        batches[-1] += unit
    return batches


def micro_batches_by_rank(
    trajectories: Sequence[Trajectory], members: Iterable[int], budget: TokenBudget, ranks: int
) -> list[list[list[int]]]:
    """The micro-batches of data-parallel ranks, `ranks` at a time. The last round may have fewer.

    Ranks wait for each other in every round, so a round's batches are of about the same number of tokens.
    """
    members = list(members)
    batches = micro_batches(trajectories, members, budget)
    if ranks == 1:
        return [[batch] for batch in batches]

    def tokens(batch: list[int]) -> int:
        return batch_tokens([trajectories[index] for index in batch], shares_prompts=True)

    def duration(plan: list[list[int]]) -> int:
        return sum(sorted(map(tokens, plan), reverse=True)[::ranks])

    # Smaller batches fill the last round, at the price of computing some prompts again. The quickest plan is taken.
    even = ceil(sum(map(tokens, batches)) / (ranks * ceil(len(batches) / ranks))) if batches else 1
    sizes = [min(ceil(even * slack), budget.limit) for slack in (1, 1.1, 1.25, 1.5)]
    smaller = [micro_batches(trajectories, members, replace(budget, limit=size, target=size)) for size in sizes]
    best = sorted(min(batches, *smaller, key=duration), key=tokens, reverse=True)
    return [best[start : start + ranks] for start in range(0, len(best), ranks)]
