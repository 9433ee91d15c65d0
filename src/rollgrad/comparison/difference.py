"""The mean difference between two arms, with a 95% interval that counts both seeds and prompts as random."""

import math
from dataclasses import dataclass
from functools import cache

import mpmath
import numpy as np
from numpy.typing import ArrayLike

MISS_RATE = 0.05
_FEW_PROMPTS = 5  # where fewer differ, their spread says too little


@dataclass(frozen=True)
class Difference:
    """An arm's mean minus the baseline's."""

    mean: float
    interval: tuple[float, float] | None  # None with one seed, which shows nothing of the spread between runs
    seeds: int
    prompts: int | None  # None if each run has only one number

    @property
    def is_clear(self) -> bool:
        return self.interval is not None and not self.interval[0] <= 0 <= self.interval[1]

    @property
    def verdict(self) -> str:
        return "cannot tell" if not self.is_clear else "higher" if self.mean > 0 else "lower"

    def as_text(self, factor: float = 1) -> tuple[str, str]:
        """The mean and the interval, with enough decimals to show the interval's width."""
        width = factor * (self.interval[1] - self.interval[0] if self.interval else abs(self.mean))
        decimals = min(max(1 - math.floor(math.log10(width)), 0), 6) if width else 0
        mean, *ends = (f"{factor * number:+z.{decimals}f}" for number in (self.mean, *(self.interval or ())))
        return mean, " to ".join(ends) or "needs more seeds"


def paired_difference(arm: ArrayLike, baseline: ArrayLike) -> Difference:
    """Both are [seeds, prompts], or [seeds].

    Each difference is taken to be the true one plus an effect of its seed, one of its prompt, and noise. The spread of
    the seeds' means holds the first and the last, which is the paired t interval. But all seeds see the same prompts,
    so the prompts' effect is added: a two-way analysis of variance. Each part weighs in with its own t quantile, as
    in Cochran and Cox's test. Satterthwaite's single quantile covers only 90% with two seeds.
    """
    both = np.array([arm, baseline], dtype=float)
    differences = (both[0] - both[1]).reshape(len(both[0]), -1)
    seeds, prompts = differences.shape
    mean, interval = float(differences.mean()), None
    if seeds > 1:
        parts = [(float(differences.mean(1).var(ddof=1)) / seeds, seeds - 1)]
        if prompts > 1:
            parts.append((_variance_from_prompts(differences, float(np.ptp(both)) or 1.0), prompts - 1))
        half = 0.0
        if variance := sum(part for part, _ in parts):
            half = sum(part * _t_quantile(freedom) for part, freedom in parts) / math.sqrt(variance)
        # Runs that differ by rounding alone do so in the same direction at every seed.
        half = max(half, 1e-6 * float(np.abs(both).mean()))
        interval = mean - half, mean + half
    return Difference(mean, interval, seeds, prompts if both.ndim == 3 else None)


def _variance_from_prompts(differences: np.ndarray, span: float) -> float:
    """What the choice of prompts adds to the variance of the mean. `span` is the range of a prompt's result."""
    seeds, prompts = differences.shape
    by_prompt = differences.mean(0)
    noise = differences - by_prompt - differences.mean(1, keepdims=True) + differences.mean()
    variance = max(by_prompt.var(ddof=1) - (noise**2).sum() / ((seeds - 1) * (prompts - 1) * seeds), 0) / prompts
    # As when both arms solve nearly every prompt. The next one drawn may be one that only one of them solves.
    is_sparse = differences.any(0).sum() < min(_FEW_PROMPTS, prompts)
    return float(variance + is_sparse * (span / prompts) ** 2)


@cache
def _t_quantile(freedom: int) -> float:
    def excess(t: float) -> float:
        return mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t * t), regularized=True) - MISS_RATE

    return float(mpmath.findroot(excess, (1.9, 13), solver="ridder"))  # it is 12.7 at 1, and falls to 1.96
