"""Advantage estimators: group-relative (GRPO, RLOO) and GAE."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

_EPSILON = 1e-4


@dataclass(frozen=True)
class Outcomes:
    """The scored completions of a rollout. Every tensor is [completions]."""

    reward: Tensor  # float64, after any KL placed in the reward
    group: Tensor  # from 0
    length: Tensor  # in tokens

    def group_reduce(self, values: Tensor, how: Literal["sum", "mean", "amax", "amin"]) -> Tensor:
        """For each completion, `values` reduced over its own group."""
        return torch.zeros_like(values).scatter_reduce(0, self.group, values, how, include_self=False)[self.group]


@dataclass(frozen=True)
class GroupAdvantage:
    baseline: str = "mean"  # or leave_one_out
    scale: str = "group"  # or batch, or none

    def __call__(self, outcomes: Outcomes) -> Tensor:
        reward, reduce = outcomes.reward, outcomes.group_reduce
        size = reduce(torch.ones_like(reward), "sum")
        others = (size - 1).clamp(min=1)
        # The mean of equal rewards such as 0.1 is not exactly that reward.
        varies = reduce(reward, "amax") > reduce(reward, "amin")
        centred = torch.where(varies, reward - reduce(reward, "mean"), 0)
        advantage = centred * size / others if self.baseline == "leave_one_out" else centred
        if self.scale == "group":
            return advantage / ((reduce(centred.square(), "sum") / others).sqrt() + _EPSILON)
        if self.scale == "batch":
            return advantage / (_std(reward) + _EPSILON)
        return advantage


def gae(rewards: Tensor, values: Tensor, gamma: float, lambda_: float) -> Tensor:
    """The advantages of one completion's trained tokens, before whitening. The value after the last is 0."""
    deltas = rewards + gamma * torch.cat([values[1:], values.new_zeros(1)]) - values
    advantages, advantage = [], 0.0
    for delta in reversed(deltas.tolist()):
        advantage = delta + gamma * lambda_ * advantage
        advantages.append(advantage)
    return deltas.new_tensor(advantages[::-1])


def whiten(advantages: Tensor) -> Tensor:
    return (advantages - advantages.mean()) / (_std(advantages) + _EPSILON)


def _std(values: Tensor) -> Tensor:
    return values.std() if len(values) > 1 else values.new_zeros(())
