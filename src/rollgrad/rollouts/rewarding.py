"""Gives trajectories their rewards: those of the reward functions and models, plus the environment's own."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from rollgrad.data.detokenizer import Detokenizer
from rollgrad.metric_names import is_logged_by_reward
from rollgrad.records import ENVIRONMENT_REWARD, Episode, Metrics, Prompt, Trajectory
from rollgrad.rewards import Rewards, Scores
from rollgrad.usercode.seeding import Seed


def reward_fields(
    rewards: Mapping[str | None, Rewards],
    prompts: Sequence[Prompt],
    trajectories: Sequence[Trajectory],
    detokenize: Detokenizer,
    seed: Seed,
    steps_done: int,
    environments: Sequence[Any],
) -> tuple[list[dict[str, Any]], Metrics]:
    """The fields that each trajectory gains from its source's rewards, and their metrics.

    Sources that share their rewards are scored in one call.
    """
    distinct, rounds = list(dict.fromkeys(rewards.values())), list[tuple[int, Metrics]]()
    fields: list[dict[str, Any]] = [{} for _ in trajectories]
    for number, each in enumerate(distinct):
        if not (indices := [index for index, prompt in enumerate(prompts) if rewards[prompt.source] is each]):
            continue
        own_seed = seed if len(distinct) == 1 else (*seed, number)
        chosen = [prompts[index] for index in indices], [trajectories[index] for index in indices]
        instances = [environments[index] for index in indices] if environments else ()
        scores = compute_rewards(each, *chosen, detokenize, own_seed, steps_done, instances)
        rounds.append((len(indices), scores.metrics))
        for index, total, extra, values in zip(indices, scores.totals, scores.extras, scores.values, strict=True):
            given = {"extra": extra, "rewards": values, "reward_weights": scores.weights}
            fields[index] = {"reward": total} | {name: value or None for name, value in given.items()}
    return fields, rounds[0][1] if len(rounds) == 1 else combine_metrics(rounds)


def compute_rewards(
    rewards: Rewards,
    prompts: Sequence[Prompt],
    trajectories: Sequence[Trajectory],
    detokenize: Detokenizer,
    seed: Seed,
    steps_done: int,
    environments: Sequence[Any] = (),
) -> Scores:
    """Scores trajectories, given the prompt of each. One whose environment or reward has failed is unscored."""
    episodes = [t.episode for t in trajectories if t.episode]
    kept = {n: t for n, t in enumerate(trajectories) if not (t.episode and t.episode.is_broken_off)}
    scores = rewards.score(
        [
            replace(prompts[index], content=t.episode.prompt) if t.episode else prompts[index]
            for index, t in kept.items()
        ],
        [t.completion or "" for t in kept.values()],
        [array("i", t.ids_array.tobytes()) for t in kept.values()],
        [t.episode for t in kept.values()],
        contexts=[_context(t, detokenize) for t in kept.values()] if rewards.reads_contexts else (),
        seed=seed,
        global_step=steps_done,
        environments=[environments[index] for index in kept] if environments else (),
        groups=[t.group for t in kept.values()],
    )
    if not episodes:
        return scores
    totals: list[float | None] = [None] * len(trajectories)
    extras: list[dict[str, Any]] = [{} for _ in trajectories]
    values: list[dict[str, float | None]] = [{} for _ in trajectories]
    for position, (index, t) in enumerate(kept.items()):
        assert t.episode is not None
        extras[index], values[index] = scores.extras[position], scores.values[position]
        if t.episode.reward is not None:
            values[index][ENVIRONMENT_REWARD] = t.episode.reward
        if position not in scores.failed:
            totals[index] = _total(scores.totals[position], t.episode, has_rewards=bool(rewards))
    given = [t.episode.reward for t in kept.values() if t.episode and t.episode.reward is not None]
    metrics = {
        "environment/reward/mean": fmean(given) if given else None,
        "environment/timeouts": sum(episode.timed_out for episode in episodes),
        "environment/failures": sum(episode.failed for episode in episodes),
        "environment/retries": sum(episode.retries for episode in episodes),
    }
    return Scores(tuple(totals), scores.metrics | metrics, tuple(extras), values=tuple(values), weights=scores.weights)


def combine_metrics(rounds: Sequence[tuple[int, Metrics]]) -> Metrics:
    """The reward metrics of several calls, each with its number of groups. Means are weighted, and counts add up."""
    combined: Metrics = {}
    for name in dict.fromkeys(name for _, metrics in rounds for name in metrics):
        known = [(value, groups) for groups, metrics in rounds if (value := metrics.get(name)) is not None]
        values, weights = [value for value, _ in known], [groups for _, groups in known]
        is_mean = name.endswith("/mean") or is_logged_by_reward(name)
        combined[name] = None if not known else fmean(values, weights) if is_mean else sum(values)
    return combined


def _total(from_rewards: float | None, episode: Episode, *, has_rewards: bool) -> float | None:
    if from_rewards is None and episode.reward is None:
        # An episode that a limit cut off before its only reward has failed. Any other None is no judgement.
        return None if has_rewards or episode.done else 0.0
    return (from_rewards or 0.0) + (episode.reward or 0.0)


def _context(trajectory: Trajectory, detokenize: Detokenizer) -> str:
    """What the model had read before the text that rewards judge: in a chat, its last reply."""
    if trajectory.episode is None or isinstance(trajectory.episode.prompt, str):
        return trajectory.prompt or detokenize(trajectory.prompt_ids)
    start = 0 if (mask := trajectory.mask_array) is None else mask.tobytes().rfind(0) + 1
    return detokenize((*trajectory.prompt_ids, *trajectory.ids_array[:start].tolist()))
