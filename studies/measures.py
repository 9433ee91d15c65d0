"""The columns of the studies' tables. Each is a run's value for every held-out prompt, or one from its training."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from rollgrad.monitoring.diagnostics.trend import ends
from rollgrad.pass_at_k import pass_at_k
from studies.runs import Record


@dataclass(frozen=True)
class Measure:
    name: str
    of: Callable[[Record], float | list[float]]
    decimals: int = 1


def pass_at(k: int) -> Measure:
    return Measure(f"pass@{k}", lambda run: [100 * pass_at_k(run["samples"], n, k) for n in run["successes"]])


def last(name: str, key: str) -> Measure:
    """As in a sweep's table: the mean over the last 10 steps."""
    return Measure(name, lambda run: ends(run["curves"][key])[1], decimals=2)


def overall(name: str, *keys: str, factor: float = 1, decimals: int = 1) -> Measure:
    """The mean over all steps, of the sum of these metrics."""
    return Measure(name, lambda run: factor * sum(fmean(run["curves"][key]) for key in keys), decimals)


def rank(k: int) -> Measure:
    """The geometric mean of the k-th most likely token's probability, in percent."""
    logprob = last("", f"top_logprob/{k}")
    return Measure(f"rank {k}", lambda run: 100 * math.exp(logprob.of(run)), 1 if k == 1 else 2)


DISTINCT = Measure("distinct right", lambda run: run["distinct"])
ENTROPY = last("entropy", "entropy")
