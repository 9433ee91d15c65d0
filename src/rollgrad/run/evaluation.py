"""pass@k on held-out prompts."""

from collections.abc import Sequence
from math import comb
from statistics import fmean

from rollgrad.config.schema import EvalConfig
from rollgrad.records import Prompt
from rollgrad.run.sampling import GroupSampler, Metrics

_EVALUATION = 3  # which of the seed's streams
_COMPLETIONS_AT_ONCE = 2048


def pass_at_k(samples: int, successes: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a success. It is unbiased."""
    return 1 - comb(samples - successes, k) / comb(samples, k)


def evaluate(
    sampler: GroupSampler, prompts: Sequence[Prompt], settings: EvalConfig, seed: int, version: int
) -> Metrics:
    """Every evaluation of a run uses the same random numbers, so that differences come from the weights."""
    successes: list[int] = []
    rewards: list[float] = []
    lengths: list[int] = []
    step = max(_COMPLETIONS_AT_ONCE // settings.samples, 1)
    for start in range(0, len(prompts), step):
        part = [prompts[index] for index in range(start, min(start + step, len(prompts)))]
        sampled = sampler.start(part, settings.samples, (seed, _EVALUATION), start, version)()
        for group in sampler.reward(part, sampled, (seed, _EVALUATION, start))[0]:
            scored = [t.reward for t in group if t.reward is not None]
            successes.append(sum(reward > settings.threshold for reward in scored))
            rewards += scored
            lengths += [len(t.completion_ids) for t in group]
    passes: Metrics = {f"pass@{k}": fmean(pass_at_k(settings.samples, c, k) for c in successes) for k in settings.k}
    return passes | {
        "reward/mean": fmean(rewards) if rewards else None,
        "completion/mean_length": fmean(lengths),
        "prompts": len(prompts),
    }
