"""The points of the charts: a mean over seeds with its band, and pass@k against k."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from rollgrad.monitoring.diagnostics.held_out import logged_ks
from rollgrad.report.runs import Series
from rollgrad.storage.logs import Row, as_number

MAX_POINTS = 125  # about one for every three pixels of a chart
_EVERY_K_UP_TO = 64


@dataclass(frozen=True)
class Curve:
    x: list[float]
    y: list[float]
    width: int = 1  # the most steps behind one point
    band: list[tuple[float, float]] | None = None  # the lowest and the highest value behind each point
    intervals: list[tuple[float, float] | None] | None = None  # 95%, over prompts


def curve(seeds: Sequence[Series], *, band_of_steps: bool = False, every_point: bool = False) -> Curve | None:
    """The mean over seeds, downsampled to `MAX_POINTS` points by averaging neighbouring steps.

    The band spans the seeds. With `band_of_steps`, that of one seed spans the point's steps, so that spikes show.
    """
    seeds = [series for series in seeds if series]
    if not seeds:
        return None
    steps = sorted({step for series in seeds for step in series})
    width = 1 if every_point else math.ceil(len(steps) / MAX_POINTS)
    x, spreads = [], []
    points = {step: index // width for index, step in enumerate(steps)}
    values: list[dict[int, list[float]]] = [defaultdict(list) for _ in range(points[steps[-1]] + 1)]
    for seed, series in enumerate(seeds):
        for step, value in series.items():
            values[points[step]][seed].append(value)
    for point, by_seed in enumerate(values):
        x.append(round(fmean(steps[point * width : (point + 1) * width]), 1))
        spreads.append(by_seed[0] if len(seeds) == 1 else [fmean(each) for each in by_seed.values()])
    banded = len(seeds) > 1 or (band_of_steps and width > 1)
    band = [(rounded(min(spread)), rounded(max(spread))) for spread in spreads] if banded else None
    return Curve(x, [rounded(fmean(spread)) for spread in spreads], width, band)


def rounded(value: float) -> float:
    return float(f"{value:.5g}")


def pass_by_k(row: Row) -> dict[int, float]:
    """pass@k from a row of eval.jsonl: up to the number of samples if it has `successes`, else as logged."""
    logged = {k: row[f"pass@{k}"] for k in logged_ks(row)}
    counts = row.get("successes")  # counts[c] prompts had c successes
    if not (isinstance(counts, list) and all(as_number(n) is not None and n >= 0 for n in counts) and sum(counts)):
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


def confidence_interval(row: Row, k: int) -> tuple[float, float] | None:
    low, high = as_number(row.get(f"ci_low/pass@{k}")), as_number(row.get(f"ci_high/pass@{k}"))
    return None if low is None or high is None else (low, high)
