"""The estimator of pass@k, which evaluation and the comparison of runs share."""

from math import comb


def pass_at_k(samples: int, successes: int, k: int) -> float:
    """The unbiased estimator: the chance that k of the samples, drawn without replacement, hold a success."""
    return 1 - comb(samples - successes, k) / comb(samples, k)
