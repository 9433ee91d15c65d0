"""pass@k on held-out prompts, with confidence intervals."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from math import comb, sqrt
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any

from rollgrad.config.schema import EvalConfig
from rollgrad.records import Prompt, Trajectory
from rollgrad.rollouts.generator import GroupSampler
from rollgrad.storage.atomic import replacing

Evaluation = dict[str, Any]

_EVALUATION = 3  # which of the seed's streams
_COMPLETIONS_AT_ONCE = 2048
_Z = NormalDist().inv_cdf(0.975)


def pass_at_k(samples: int, successes: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a success. It is unbiased."""
    return 1 - comb(samples - successes, k) / comb(samples, k)


def interval(values: Sequence[float]) -> tuple[float, float]:
    """95% for the mean of values in [0, 1]: Wilson's, for as many coin flips as would have the same variance."""
    count, mean = len(values), fmean(values)
    flips, largest = float(count), mean * (1 - mean)
    if largest > 0:
        # With one more value of the largest possible variance, as a few prompts that agree prove little.
        flips = count**2 * largest / (sum((value - mean) ** 2 for value in values) + largest)
    centre = mean + _Z**2 / (2 * flips)
    half, scale = _Z * sqrt(largest / flips + _Z**2 / (4 * flips**2)), 1 + _Z**2 / flips
    return min(max((centre - half) / scale, 0.0), mean), max(min((centre + half) / scale, 1.0), mean)


def evaluate(
    sampler: GroupSampler, prompts: Sequence[Prompt], settings: EvalConfig, seed: int, version: int, save: Path | None
) -> Evaluation:
    """Every evaluation of a run uses the same random numbers, so that differences come from the weights."""
    successes: list[int] = []
    rewards: list[float] = []
    lengths: list[int] = []
    cut_off = 0
    with ExitStack() as stack:
        file = None
        if save is not None and sampler.policy.sharding.mesh.is_rank_zero:
            save.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(stack.enter_context(replacing(save)).open("w", encoding="utf-8", newline="\n"))
        for prompt, group in _groups(sampler, prompts, settings.samples, seed, version):
            passed = [t.reward is not None and t.reward > settings.threshold for t in group]
            successes.append(sum(passed))
            rewards += [t.reward for t in group if t.reward is not None]
            lengths += [len(t.completion_ids) for t in group]
            cut_off += sum(t.finish == "length" for t in group)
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
        "completion/truncated": cut_off / len(lengths),
        "prompts": len(prompts),
        "successes": [successes.count(count) for count in range(settings.samples + 1)],
    }


def _groups(
    sampler: GroupSampler, prompts: Sequence[Prompt], samples: int, seed: int, version: int
) -> Iterator[tuple[Prompt, list[Trajectory]]]:
    step = max(_COMPLETIONS_AT_ONCE // samples, 1)
    for start in range(0, len(prompts), step):
        part = [prompts[index] for index in range(start, min(start + step, len(prompts)))]
        sampled = sampler.start(part, samples, (seed, _EVALUATION), start, version)()
        yield from zip(part, sampler.reward(part, sampled, (seed, _EVALUATION, start))[0], strict=True)


def _line(prompt: Prompt, trajectory: Trajectory, success: bool) -> str:
    texts = {"row": prompt.row, "prompt": trajectory.prompt, "completion": trajectory.completion}
    return json.dumps(texts | {"reward": trajectory.reward, "success": success, "finish": trajectory.finish}) + "\n"
