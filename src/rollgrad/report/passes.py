"""pass@k against k, from one line of eval.jsonl."""

import re

import numpy as np

from rollgrad.storage.logs import Row, number, numbers

_EVERY_K_UP_TO = 64


def logged_ks(row: Row) -> list[int]:
    return sorted(int(match[1]) for key in numbers(row) if (match := re.fullmatch(r"pass@([1-9][0-9]{0,8})", key)))


def pass_by_k(row: Row) -> dict[int, float]:
    """For each k up to the number of samples where the line has `successes`, and else for those that were logged."""
    logged = {k: row[f"pass@{k}"] for k in logged_ks(row)}
    counts = row.get("successes")  # counts[c] prompts had c successes
    if not (isinstance(counts, list) and all(number(n) is not None and n >= 0 for n in counts) and sum(counts)):
        return logged
    samples = len(counts) - 1
    drawn = np.arange(samples)
    missed = np.zeros(samples)  # [k - 1]: C(n - c, k) / C(n, k), summed over the prompts
    for successes, prompts in enumerate(counts):
        if prompts:
            missed += float(prompts) * np.cumprod(np.maximum(samples - successes - drawn, 0) / (samples - drawn))
    ks = set(range(1, min(samples, _EVERY_K_UP_TO) + 1))
    if samples > _EVERY_K_UP_TO:
        ks |= {round(k) for k in np.geomspace(_EVERY_K_UP_TO, samples, 25).tolist()}
    return dict(sorted(({k: 1 - float(missed[k - 1]) / sum(counts) for k in ks} | logged).items()))


def interval(row: Row, k: int) -> tuple[float, float] | None:
    low, high = number(row.get(f"ci_low/pass@{k}")), number(row.get(f"ci_high/pass@{k}"))
    return None if low is None or high is None else (low, high)
