"""Turns the series of an experiment's seeds into one line with a band, of a bounded number of points."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from rollgrad.report.runs import Series

MOST_POINTS = 125  # about one for every three pixels of a chart


@dataclass(frozen=True)
class Curve:
    x: list[float]
    y: list[float]
    band: list[tuple[float, float]] | None = None  # the lowest and the highest value behind each point
    intervals: list[tuple[float, float] | None] | None = None  # 95%, over prompts


def steps_per_point(steps: int) -> int:
    return max(math.ceil(steps / MOST_POINTS), 1)


def curve(seeds: Sequence[Series], *, band_of_steps: bool = False, every_point: bool = False) -> Curve | None:
    """The mean over the seeds that have a point, each averaged over the point's steps.

    The band spans the seeds. With `band_of_steps`, that of one seed spans the point's steps, so that spikes show.
    """
    seeds = [series for series in seeds if series]
    if not seeds:
        return None
    steps = sorted({step for series in seeds for step in series})
    width = 1 if every_point else steps_per_point(len(steps))
    x, spreads = [], []
    points = {step: place // width for place, step in enumerate(steps)}
    values: list[dict[int, list[float]]] = [defaultdict(list) for _ in range(points[steps[-1]] + 1)]
    for seed, series in enumerate(seeds):
        for step, value in series.items():
            values[points[step]][seed].append(value)
    for point, by_seed in enumerate(values):
        x.append(round(fmean(steps[point * width : (point + 1) * width]), 1))
        spreads.append(by_seed[0] if len(seeds) == 1 else [fmean(each) for each in by_seed.values()])
    banded = len(seeds) > 1 or (band_of_steps and width > 1)
    band = [(rounded(min(spread)), rounded(max(spread))) for spread in spreads] if banded else None
    return Curve(x, [rounded(fmean(spread)) for spread in spreads], band)


def rounded(value: float) -> float:
    return float(f"{value:.5g}")
