"""Applies an advantage estimator of `objective.advantages` to a batch, so that each trained token has its own."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rollgrad.config.objective import AdvantageConfig
from rollgrad.head import View
from rollgrad.learner.batch import Batch
from rollgrad.learner.reference_models import Anchor
from rollgrad.objective.advantages import Outcomes, gae, whiten
from rollgrad.records import Trajectory, episode_length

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
    """One advantage for each episode, as in GRPO, or each turn. An unscored one is in no statistic, and gets 0."""
    scored = [members for members in batch.episodes if batch.trajectories[members[0]].reward is not None]
    if not scored:
        return batch
    spans = [slice(batch.offsets[members[0]], batch.offsets[members[-1] + 1]) for members in scored]
    episodes = [[batch.trajectories[member] for member in members] for members in scored]
    numbers: dict[int, int] = {}
    by_turn = [torch.from_numpy(np.concatenate(list(map(_turn_rewards, branches)))) for branches in episodes]
    outcomes = Outcomes(
        torch.stack([(each[0].reward or 0) - penalty[span].sum() for each, span in zip(episodes, spans, strict=True)]),
        torch.tensor([numbers.setdefault(branches[0].group, len(numbers)) for branches in episodes]),
        torch.tensor(list(map(episode_length, episodes))),
        pad_sequence(by_turn, batch_first=True),
        torch.tensor(list(map(len, by_turn))),
        *_by_reward([branches[0] for branches in episodes]),
    )
    advantage = torch.zeros(batch.tokens)
    for members, span, values in zip(scored, spans, rule(outcomes), strict=True):
        if values.ndim:
            lengths = [_turn_lengths(batch.trajectories[m]) * bool(batch.lengths[m]) for m in members]
            values = values[: sum(map(len, lengths))].repeat_interleave(torch.from_numpy(np.concatenate(lengths)))
        advantage[span] = values
    return replace(batch, advantage=advantage)


def with_equal_advantages(batch: Batch, penalty: Tensor) -> Batch:
    """For SFT, which trains every token alike."""
    return replace(batch, advantage=torch.ones(batch.tokens))


def with_gae_advantages(settings: AdvantageConfig, batch: Batch, penalty: Tensor) -> Batch:
    """One advantage and one return for each token, from the critic's values, as in PPO."""
    assert batch.old is not None and batch.old.value is not None
    values = batch.old.value.double()
    raw = torch.full_like(values, torch.nan)
    for member in batch.trained:
        trajectory = batch.trajectories[member]
        if (reward := trajectory.reward) is not None:
            span = batch.span(member)
            rewards = -penalty[span]
            if settings.level == "turn":
                given = torch.from_numpy(_sum_rewards(trajectory, trajectory.actions_array))
                rewards, reward = rewards + given, reward - float(given.sum())
            rewards[-1] += reward
            raw[span] = gae(rewards, values[span], settings.gamma, settings.lambda_)
    advantage, scored = torch.zeros(batch.tokens), raw.isfinite()
    advantage[scored] = whiten(raw[scored]).float()
    return replace(batch, advantage=advantage, returns=(raw + values).float())


def _by_reward(trajectories: Sequence[Trajectory]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """`Outcomes.rewards` and `Outcomes.weights`."""
    parts = list(map(_reward_terms, trajectories))
    names = sorted({name for each in parts for name in each})
    pairs = {name: torch.tensor([x.get(name, (math.nan, 0)) for x in parts], dtype=torch.float64) for name in names}
    return {name: pair[:, 0] for name, pair in pairs.items()}, {name: pair[:, 1] for name, pair in pairs.items()}


def _reward_terms(t: Trajectory) -> dict[str, tuple[float, float]]:
    """Each reward's value and weight. A total that they do not explain, as after a user's edit, is one reward."""
    weights, total = t.reward_weights or {}, t.reward or 0.0
    terms = {name: (value, weights.get(name, 1.0)) for name, value in (t.rewards or {}).items() if value is not None}
    products = [value * weight for value, weight in terms.values()]
    is_explained = terms and abs(sum(products) - total) <= 1e-6 * sum(map(abs, products))
    return terms if is_explained else {"reward": (total, 1.0)}


def _turn_bounds(trajectory: Trajectory) -> np.ndarray:
    """[turns, 2]: where each run of action tokens starts and stops."""
    mask = np.ones(trajectory.completion_length, bool) if trajectory.mask_array is None else trajectory.mask_array
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def _turn_lengths(trajectory: Trajectory) -> np.ndarray:
    return np.diff(_turn_bounds(trajectory))[:, 0]


def _turn_rewards(trajectory: Trajectory) -> np.ndarray:
    return _sum_rewards(trajectory, _turn_bounds(trajectory)[:, 0])


def _sum_rewards(trajectory: Trajectory, starts: np.ndarray) -> np.ndarray:
    """The token rewards from each of these tokens up to the next. Any before the first go to the first."""
    if (rewards := trajectory.rewards_array) is None or not len(starts):
        return np.zeros(len(starts))
    return np.add.reduceat(rewards, [0, *starts[1:]])
