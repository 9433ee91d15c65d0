"""pass@k on held-out prompts, with confidence intervals."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import sqrt
from statistics import NormalDist, fmean
from typing import Any

from rollgrad.config.schema import EvalConfig
from rollgrad.data.columns import short_columns
from rollgrad.data.thoughts import reply_of
from rollgrad.metric_names import DISTINCT, is_logged_by_reward
from rollgrad.pass_at_k import pass_at_k
from rollgrad.records import Metrics, Prompt, Trajectory, by_episode, by_group, episode_length, provenance
from rollgrad.rollouts.generator import RolloutGenerator
from rollgrad.rollouts.metrics import reward_means
from rollgrad.rollouts.rewarding import combine_metrics

Evaluation = dict[str, Any]

_EVALUATION = 3  # which of the seed's streams
_COMPLETIONS_AT_ONCE = 2048
_INSTANCES_AT_ONCE = 64  # a guess: those of a default step
_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Chunk:
    """Some held-out prompts, their rewarded samples, and the metrics of those rewards."""

    prompts: Sequence[Prompt]
    trajectories: Sequence[Trajectory]
    metrics: Metrics


def interval(values: Sequence[float]) -> tuple[float, float]:
    """A 95% Wilson interval for the mean of values in [0, 1]. Their variance gives the effective sample size."""
    count, mean = len(values), fmean(values)
    effective, max_variance = float(count), mean * (1 - mean)
    if max_variance > 0:
        # With one more value of the largest possible variance, as a few prompts that agree prove little.
        effective = count**2 * max_variance / (sum((value - mean) ** 2 for value in values) + max_variance)
    centre = mean + _Z**2 / (2 * effective)
    half, scale = _Z * sqrt(max_variance / effective + _Z**2 / (4 * effective**2)), 1 + _Z**2 / effective
    return min(max((centre - half) / scale, 0.0), mean), max(min((centre + half) / scale, 1.0), mean)


class Tally:
    """The counts and rewards of held-out samples, from which their metrics follow."""

    def __init__(self, settings: EvalConfig) -> None:
        self._settings, self._truncated = settings, 0
        self._lengths: list[int] = []
        # The rest is of the samples that rewards were asked about.
        self._successes: list[int] = []  # for each prompt
        self._distinct = 0  # right answers, over all prompts
        self._totals: list[float | None] = []
        self._values: list[Mapping[str, float | None] | None] = []
        self._rounds: list[tuple[int, Metrics]] = []

    def add(self, chunk: Chunk, *, is_scored: bool) -> None:
        episodes = by_episode(chunk.trajectories)
        mains = [branches[0] for branches in episodes]
        self._lengths += map(episode_length, episodes)
        self._truncated += sum(t.is_truncated for t in mains)
        if is_scored:
            self._successes += [sum(_passes(t, self._settings) for t in group) for group in by_group(mains)]
            self._distinct += sum(sum(_new_right_answers(group, self._settings)) for group in by_group(mains))
            self._totals += [t.reward for t in mains]
            self._values += [t.rewards for t in mains]
            self._rounds.append((len(chunk.prompts), chunk.metrics))

    def result(self) -> Evaluation:
        if not self._lengths:
            return {}
        lengths = {
            "completion/mean_length": fmean(self._lengths),
            "completion/truncated": self._truncated / len(self._lengths),
        }
        if not self._successes:
            return lengths
        samples, rewards = self._settings.samples, [total for total in self._totals if total is not None]
        result: Evaluation = {}
        for k in self._settings.k:
            values = [pass_at_k(samples, count, k) for count in self._successes]
            low, high = interval(values)
            result |= {f"pass@{k}": fmean(values), f"ci_low/pass@{k}": low, f"ci_high/pass@{k}": high}
        logged = combine_metrics(self._rounds).items()
        return result | {
            "reward/mean": fmean(rewards) if rewards else None,
            "reward/unscored": len(self._totals) - len(rewards),
            **reward_means(self._values),
            **lengths,
            DISTINCT: self._distinct / len(self._successes),
            "successes": [self._successes.count(count) for count in range(samples + 1)],
            **{name: x for name, x in logged if is_logged_by_reward(name) or name == "reward/judge_failures"},
        }


def sampled_chunks(
    generator: RolloutGenerator, prompts: Sequence[Prompt], samples: int, seed: int, version: int
) -> Iterator[Chunk]:
    """All evaluations use the same random numbers, so only the weights differ."""
    at_once, episodes = _COMPLETIONS_AT_ONCE, generator.episodes
    # An instance lives until the rewards have seen it, which only rank 0 knows.
    if episodes and generator.policy.sharding.mesh.on_rank_zero(lambda: episodes.may_hold_instances):
        at_once = episodes.setup.settings.concurrency or _INSTANCES_AT_ONCE
    size = max(at_once // samples, 1)
    for start in range(0, len(prompts), size):
        part = prompts[start : start + size]
        sampled = generator.start(part, samples, (seed, _EVALUATION), start, version)()
        rewarded, metrics = generator.reward(part, sampled, (seed, _EVALUATION, start), version)
        # Without their supports and experts, which would otherwise be held while the next chunk is sampled.
        sampled = rewarded = [t.with_fields(support=None, routed_experts=None) for t in rewarded]
        yield Chunk(part, rewarded, metrics)


def sample_lines(chunk: Chunk, settings: EvalConfig) -> Iterator[str]:
    """Those of a file of evaluation samples."""
    for prompt, branches in zip(chunk.prompts, by_group(chunk.trajectories), strict=True):
        mains = [main for main, *_ in by_episode(branches)]
        for t, is_new in zip(mains, _new_right_answers(mains, settings), strict=True):
            line = {"row": prompt.row, "prompt": t.prompt, "completion": t.completion, "reward": t.reward}
            line |= {"success": _passes(t, settings), "distinct": is_new, "finish": t.finish, **provenance(t)}
            optional = {"columns": short_columns(prompt.columns), "extra": t.extra}
            yield json.dumps(line | {key: value for key, value in optional.items() if value}) + "\n"


def _new_right_answers(samples: Sequence[Trajectory], settings: EvalConfig) -> Iterator[bool]:
    """Whether each of a prompt's samples passes, with a reply that no earlier one passed with.

    Thinking and spacing are left out, or every sample of a reasoning model would be new.
    """
    seen: set[tuple[str, ...] | None] = {None}
    for t in samples:
        words = tuple(reply_of(t.completion or "", t.prompt or "").split()) if _passes(t, settings) else None
        yield words not in seen
        seen.add(words)


def _passes(trajectory: Trajectory, settings: EvalConfig) -> bool:
    return trajectory.reward is not None and trajectory.reward > settings.threshold
