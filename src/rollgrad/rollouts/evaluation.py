"""pass@k on held-out prompts, with confidence intervals."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from math import comb, sqrt
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any

from rollgrad.config.schema import EvalConfig
from rollgrad.metric_names import is_logged_by_reward
from rollgrad.records import Metrics, Prompt, Trajectory, by_episode, by_group, episode_length
from rollgrad.rollouts.generator import RolloutGenerator
from rollgrad.rollouts.rewarding import combine_metrics
from rollgrad.storage.atomic import replacing

Evaluation = dict[str, Any]

_EVALUATION = 3  # which of the seed's streams
_COMPLETIONS_AT_ONCE = 2048
_INSTANCES_AT_ONCE = 64  # a guess: those of a default step
_Z = NormalDist().inv_cdf(0.975)


def pass_at_k(samples: int, successes: int, k: int) -> float:
    """The unbiased estimator: the chance that k of the samples, drawn without replacement, hold a success."""
    return 1 - comb(samples - successes, k) / comb(samples, k)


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


def evaluate(
    generator: RolloutGenerator,
    prompts: Sequence[Prompt],
    settings: EvalConfig,
    seed: int,
    version: int,
    save: Path | None,
) -> Evaluation:
    """pass@k and the mean reward. All evaluations use the same random numbers, so only the weights differ."""
    successes: list[int] = []
    rewards: list[float] = []
    lengths: list[int] = []
    truncated = 0
    rounds: list[tuple[int, Metrics]] = []
    with ExitStack() as stack:
        file = None
        if save is not None and generator.policy.sharding.mesh.is_rank_zero:
            save.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(stack.enter_context(replacing(save)).open("w", encoding="utf-8", newline="\n"))
        for prompt, branches in _groups(generator, prompts, settings.samples, seed, version, rounds):
            episodes = by_episode(branches)
            group = [each[0] for each in episodes]
            passed = [t.reward is not None and t.reward > settings.threshold for t in group]
            successes.append(sum(passed))
            rewards += [t.reward for t in group if t.reward is not None]
            lengths += map(episode_length, episodes)
            truncated += sum(t.is_truncated for t in group)
            if file:
                file.writelines(_line(prompt, t, success) for t, success in zip(group, passed, strict=True))
    result: Evaluation = {}
    for k in settings.k:
        values = [pass_at_k(settings.samples, count, k) for count in successes]
        low, high = interval(values)
        result |= {f"pass@{k}": fmean(values), f"ci_low/pass@{k}": low, f"ci_high/pass@{k}": high}
    return result | {
        "reward/mean": fmean(rewards) if rewards else None,
        "reward/unscored": len(lengths) - len(rewards),
        "completion/mean_length": fmean(lengths),
        "completion/truncated": truncated / len(lengths),
        "prompts": len(prompts),
        "successes": [successes.count(count) for count in range(settings.samples + 1)],
        **{name: value for name, value in combine_metrics(rounds).items() if is_logged_by_reward(name)},
    }


def _groups(
    generator: RolloutGenerator,
    prompts: Sequence[Prompt],
    samples: int,
    seed: int,
    version: int,
    rounds: list[tuple[int, Metrics]],
) -> Iterator[tuple[Prompt, list[Trajectory]]]:
    """Each prompt with its rewarded samples. It adds each chunk's size and reward metrics to `rounds`."""
    at_once, episodes = _COMPLETIONS_AT_ONCE, generator.episodes
    # An instance lives until the rewards have seen it, which only rank 0 knows.
    if episodes and generator.policy.sharding.mesh.on_rank_zero(lambda: episodes.may_hold_instances):
        at_once = episodes.setup.settings.concurrency or _INSTANCES_AT_ONCE
    chunk = max(at_once // samples, 1)
    for start in range(0, len(prompts), chunk):
        part = [prompts[index] for index in range(start, min(start + chunk, len(prompts)))]
        sampled = generator.start(part, samples, (seed, _EVALUATION), start, version)()
        rewarded, metrics = generator.reward(part, sampled, (seed, _EVALUATION, start), version)
        rounds.append((len(part), metrics))
        # Without their supports and experts, which would otherwise be held while the next chunk is sampled.
        sampled = rewarded = [t.with_fields(support=None, routed_experts=None) for t in rewarded]
        yield from zip(part, by_group(rewarded), strict=True)


def _line(prompt: Prompt, trajectory: Trajectory, success: bool) -> str:
    texts = {"row": prompt.row, "prompt": trajectory.prompt, "completion": trajectory.completion}
    outcome = {"reward": trajectory.reward, "success": success, "finish": trajectory.finish}
    return json.dumps(texts | outcome | ({"extra": trajectory.extra} if trajectory.extra else {})) + "\n"
