"""Advantage estimators: group-relative (GRPO, RLOO, MaxRL, GDPO), by episode or by turn, and GAE."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

_EPSILON = 1e-4


@dataclass(frozen=True)
class Outcomes:
    """The scored completions of a rollout, with one for all of an episode's branches. Tensors are [completions]."""

    reward: Tensor  # float64, after any KL placed in the reward
    group: Tensor  # from 0
    length: Tensor  # in tokens
    # [completions, turns] float64: the part of `reward` that each turn was given, and 0 after the last
    turn_rewards: Tensor = field(default_factory=lambda: torch.zeros(0, 0))
    turns: Tensor = field(default_factory=lambda: torch.zeros(0))  # how many each has: runs of action tokens
    # By name, float64: each reward's value before weighting, or NaN where it gave none; and its weight there.
    rewards: Mapping[str, Tensor] = field(default_factory=dict)
    weights: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def reward_to_go(self) -> Tensor:
        """[completions, turns]: `reward` less that of the earlier turns. After a last turn it stays at its value."""
        earlier = torch.nn.functional.pad(self.turn_rewards.cumsum(1), (1, 0))
        turn = torch.arange(self.turn_rewards.shape[1]).minimum((self.turns[:, None] - 1).clamp(min=0))
        return self.reward[:, None] - earlier.gather(1, turn)

    def group_reduce(self, values: Tensor, how: Literal["sum", "mean", "amax", "amin"]) -> Tensor:
        """For each completion, `values` reduced over its own group. They may have a column for each turn."""
        index = self.group if values.ndim == 1 else self.group[:, None].expand_as(values)
        return torch.zeros_like(values).scatter_reduce(0, index, values, how, include_self=False)[self.group]


@dataclass(frozen=True)
class GroupAdvantage:
    baseline: str = "mean"  # or leave_one_out
    scale: str = "group"  # or batch, mean, none
    level: str = "episode"  # or turn

    def __call__(self, outcomes: Outcomes) -> Tensor:
        """[completions], or by turn [completions, turns]."""
        reward, reduce = outcomes.reward[:, None], outcomes.group_reduce
        size = reduce(torch.ones_like(reward), "sum")
        others = (size - 1).clamp(min=1)

        def varies(values: Tensor) -> Tensor:
            return reduce(values, "amax") > reduce(values, "amin")

        def centred(values: Tensor) -> Tensor:
            # The mean of equal rewards such as 0.1 is not exactly that reward.
            return torch.where(varies(values), values - reduce(values, "mean"), 0)

        advantage = centred(outcomes.reward_to_go if self.level == "turn" else reward)
        if self.baseline == "leave_one_out":
            advantage = advantage * size / others
        if self.scale == "mean":
            mean = reduce(reward, "mean")
            # Rewards that cancel leave a mean of 1e-17 or so, which is 0.
            is_positive = mean > 1e-12 * reduce(reward.abs(), "amax")
            advantage = torch.where(varies(reward) & is_positive, advantage / mean, 0)
        elif self.scale != "none":
            spread = (
                (reduce(centred(reward).square(), "sum") / others).sqrt() if self.scale == "group" else _std(reward)
            )
            advantage = torch.where(varies(reward), advantage / (spread + _EPSILON), 0)
        return advantage if self.level == "turn" else advantage[:, 0]


@dataclass(frozen=True)
class PerRewardAdvantage:
    """GDPO: the weighted sum of each reward's own advantage, whitened over the rollout."""

    each: GroupAdvantage

    def __call__(self, outcomes: Outcomes) -> Tensor:
        total = torch.zeros_like(outcomes.reward)
        for name, values in outcomes.rewards.items():
            given = values.isfinite()
            alone = Outcomes(
                values[given], outcomes.group[given].unique(return_inverse=True)[1], outcomes.length[given]
            )
            total[given] += outcomes.weights[name][given] * self.each(alone)
        # Every group's advantages add up to 0. To centre them again would only give flat groups a rounding error.
        return total / (_std(total) + _EPSILON)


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
