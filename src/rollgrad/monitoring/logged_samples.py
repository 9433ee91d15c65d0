"""A few completions of a step, token by token, for people to read."""

import math
from typing import Any

import torch

from rollgrad.data.detokenizer import Detokenizer
from rollgrad.learner import Scored
from rollgrad.objective.simko import SimKO


def specimens(scored: Scored, count: int, text: Detokenizer, quantile: float) -> list[dict[str, Any]]:
    """The lines of samples.jsonl, once the update has measured the old policy."""
    return [_specimen(scored, index, text, quantile) for index in _telling_order(scored)[:count]]


def _telling_order(scored: Scored) -> list[int]:
    """Group by group, those whose rewards differ first; within one, the best and the worst by turns."""
    groups: dict[int, list[tuple[float, int]]] = {}
    for index, trajectory in enumerate(scored.trajectories):
        reward = -math.inf if trajectory.reward is None else trajectory.reward
        groups.setdefault(trajectory.group, []).append((-reward, index))
    order: list[int] = []
    for members in sorted(map(sorted, groups.values()), key=lambda members: members[0][0] == members[-1][0]):
        order += dict.fromkeys(index for pair in zip(members, members[::-1], strict=True) for _, index in pair)
    return order


def _specimen(scored: Scored, index: int, text: Detokenizer, quantile: float) -> dict[str, Any]:
    trajectory, places = scored.trajectories[index], scored.actions[index]
    entropies: dict[int, float] = {}
    forks: list[int] = []
    if places:
        entropy = scored.old["entropy"][scored.span(index)]
        is_fork = SimKO(entropy_quantile=quantile).forks(entropy, scored.completions([index]))
        entropies = {at: round(x, 3) for at, x in zip(places, entropy.tolist(), strict=True) if math.isfinite(x)}
        forks = torch.tensor(places)[is_fork].tolist()
    return {
        "step": scored.rollout.step,
        "group": trajectory.group,
        "prompt": trajectory.prompt or text(trajectory.prompt_ids),
        "completion": trajectory.completion or text(trajectory.completion_ids),
        "reward": trajectory.reward,
        "finish": trajectory.finish,
        "tokens": text.pieces(trajectory.completion_ids, trajectory.prompt_ids),
        "entropy": [entropies.get(place) for place in range(len(trajectory.completion_ids))],
        "forks": forks,
    }
