"""Gives each trained token its advantage."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rollgrad.config.objective import AdvantageConfig
from rollgrad.learner.batch import Scored
from rollgrad.learner.reference_models import Anchor
from rollgrad.objective.advantages import Outcomes, gae, whiten


def reward_penalties(scored: Scored, anchors: Sequence[Anchor], view: str) -> Tensor:
    """[tokens]: what these anchors take from the reward."""
    penalty = torch.zeros(scored.tokens, dtype=torch.float64)
    for anchor in anchors:
        penalty += anchor.coef * (scored.old[f"logprob/{view}"] - scored.anchor_logprob[anchor.name])
    return penalty


def assign_by_group(scored: Scored, penalty: Tensor, rule: Callable[[Outcomes], Tensor]) -> None:
    """Unscored completions are no part of any statistic, and keep an advantage of 0."""
    rewards = {index: t.reward for index, t in enumerate(scored.trajectories) if t.reward is not None}
    if not rewards:
        return
    numbers: dict[int, int] = {}
    outcomes = Outcomes(
        torch.stack([reward - penalty[scored.span(index)].sum() for index, reward in rewards.items()]),
        torch.tensor([numbers.setdefault(scored.trajectories[index].group, len(numbers)) for index in rewards]),
        torch.tensor([len(scored.trajectories[index].completion_ids) for index in rewards]),
    )
    for index, advantage in zip(rewards, rule(outcomes).tolist(), strict=True):
        scored.advantage[scored.span(index)] = advantage


def assign_by_gae(scored: Scored, penalty: Tensor, settings: AdvantageConfig) -> None:
    values = scored.old["value"].double()
    advantage = torch.full_like(values, torch.nan)
    for index in scored.trained:
        if (reward := scored.trajectories[index].reward) is not None:
            span = scored.span(index)
            rewards = -penalty[span]
            rewards[-1] += reward
            advantage[span] = gae(rewards, values[span], settings.gamma, settings.lambda_)
    scored.returns = (advantage + values).float()
    known = advantage.isfinite()
    scored.advantage[known] = whiten(advantage[known]).float()
