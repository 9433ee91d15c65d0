"""A few completions of each step, token by token with their entropies, for samples.jsonl and the trackers."""

import math
from typing import Any

import torch

from rollgrad.data.tokenization import Detokenizer
from rollgrad.learner.batch import Batch, OldPolicy
from rollgrad.objective.simko import SimKO
from rollgrad.storage.images import thumbnail_name


def logged_samples(
    batch: Batch, old: OldPolicy | None, count: int, detokenize: Detokenizer, quantile: float
) -> list[dict[str, Any]]:
    """The lines of samples.jsonl. A fork is a token whose entropy is above `quantile` of its completion."""
    lines = []
    for member in _most_informative_first(batch)[:count]:
        trajectory, entropies, forks = batch.trajectories[member], {}, []
        if old is not None and batch.lengths[member]:
            actions, entropy = trajectory.actions, old.entropy[batch.span(member)]
            is_fork = SimKO(entropy_quantile=quantile).forks(entropy, batch.completions([member]))
            entropies = {i: round(x, 3) for i, x in zip(actions, entropy.tolist(), strict=True) if math.isfinite(x)}
            forks = torch.tensor(actions)[is_fork].tolist()
        line = {
            "step": batch.rollout.step,
            "group": trajectory.group,
            "prompt": trajectory.prompt or detokenize(trajectory.prompt_ids),
            "completion": trajectory.completion or detokenize(trajectory.completion_ids),
            "reward": trajectory.reward,
            "finish": trajectory.finish,
            "tokens": detokenize.token_texts(trajectory.completion_ids, trajectory.prompt_ids),
            "entropy": [entropies.get(index) for index in range(len(trajectory.completion_ids))],
            "forks": forks,
        }
        if trajectory.images:
            line["images"] = list(map(thumbnail_name, trajectory.images.images))
        lines.append(line | ({"extra": trajectory.extra} if trajectory.extra else {}))
    return lines


def _most_informative_first(batch: Batch) -> list[int]:
    """Group by group, those whose rewards differ first; within one, the best and the worst by turns."""
    groups: dict[int, list[tuple[float, int]]] = {}
    for index, trajectory in enumerate(batch.trajectories):
        reward = -math.inf if trajectory.reward is None else trajectory.reward
        groups.setdefault(trajectory.group, []).append((-reward, index))
    order: list[int] = []
    for members in sorted(map(sorted, groups.values()), key=lambda members: members[0][0] == members[-1][0]):
        order += dict.fromkeys(index for pair in zip(members, members[::-1], strict=True) for _, index in pair)
    return order
