"""Applies an advantage estimator of `objective.advantages` to a batch, so that each trained token has its own."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rollgrad.config.objective import AdvantageConfig
from rollgrad.head import View
from rollgrad.learner.batch import Batch
from rollgrad.learner.reference_models import Anchor
from rollgrad.objective.advantages import Outcomes, gae, whiten

# From a batch and its [tokens] KL penalty, the batch with its advantages.
AdvantageEstimator = Callable[[Batch, Tensor], Batch]


def kl_penalty(batch: Batch, anchors: Sequence[Anchor], view: View) -> Tensor:
    """[tokens]: what these anchors subtract from the reward."""
    penalty = torch.zeros(batch.tokens, dtype=torch.float64)
    for anchor in anchors:
        assert batch.old is not None
        penalty += anchor.coef * (batch.old.logprob_in[view] - batch.anchor_logprob[anchor.name])
    return penalty


def with_group_advantages(rule: Callable[[Outcomes], Tensor], batch: Batch, penalty: Tensor) -> Batch:
    """One advantage for each completion, as in GRPO. An unscored one is no part of any statistic, and gets 0."""
    rewards = {member: t.reward for member, t in enumerate(batch.trajectories) if t.reward is not None}
    if not rewards:
        return batch
    numbers: dict[int, int] = {}
    outcomes = Outcomes(
        torch.stack([reward - penalty[batch.span(member)].sum() for member, reward in rewards.items()]),
        torch.tensor([numbers.setdefault(batch.trajectories[member].group, len(numbers)) for member in rewards]),
        torch.tensor([batch.trajectories[member].completion_length for member in rewards]),
    )
    advantage = torch.zeros(batch.tokens)
    for member, value in zip(rewards, rule(outcomes).tolist(), strict=True):
        advantage[batch.span(member)] = value
    return replace(batch, advantage=advantage)


def with_gae_advantages(settings: AdvantageConfig, batch: Batch, penalty: Tensor) -> Batch:
    """One advantage and one return for each token, from the critic's values, as in PPO."""
    assert batch.old is not None and batch.old.value is not None
    values = batch.old.value.double()
    raw = torch.full_like(values, torch.nan)
    for member in batch.trained:
        if (reward := batch.trajectories[member].reward) is not None:
            span = batch.span(member)
            rewards = -penalty[span]
            rewards[-1] += reward
            raw[span] = gae(rewards, values[span], settings.gamma, settings.lambda_)
    advantage, scored = torch.zeros(batch.tokens), raw.isfinite()
    advantage[scored] = whiten(raw[scored]).float()
    return replace(batch, advantage=advantage, returns=(raw + values).float())
