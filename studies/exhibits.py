"""Each study's command, tables and figure, from the records of its runs."""

import shlex
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from rollgrad.comparison import paired_difference
from studies import figures
from studies.measures import DISTINCT, ENTROPY, Measure, last, overall, pass_at, rank
from studies.page import Exhibit
from studies.plan import OUT, STUDIES, Study
from studies.runs import Record
from studies.tables import spread, table

Arms = dict[str, list[Record]]  # by label, in seed order. The first is the baseline


@dataclass(frozen=True)
class Layout:
    compared: Sequence[Measure]
    described: Sequence[Measure] = ()  # these get no difference
    curves: Sequence[tuple[str, str]] = ()  # a panel's title and its metric. With none, there is no figure
    from_start: bool = False  # evaluated as the start was, which then has a row, and pass@k a panel


_REWARD, _ENTROPY = ("Training reward", "reward/mean"), ("Entropy, nats a token", "entropy")
_UP_TO_16 = [pass_at(1), pass_at(16), DISTINCT, ENTROPY]
LAYOUTS = {
    "simko": Layout(
        [*map(pass_at, (1, 4, 16, 64)), DISTINCT, *map(rank, (1, 2, 3))], [ENTROPY], [_REWARD, _ENTROPY], True
    ),
    "kl": Layout(
        [*map(pass_at, (1, 4, 16, 64)), DISTINCT, ENTROPY],
        [last("KL to start", "kl/start"), last("KL to base", "kl/base")],
        [("KL to the start, nats a token", "kl/start"), ("KL to the base", "kl/base")],
        True,
    ),
    "stale": Layout(
        _UP_TO_16,
        [
            overall("`mismatch/mean_abs`", "mismatch/mean_abs", decimals=2),
            overall("tokens bounded, %", "mismatch/truncated", "mismatch/masked", factor=100),
        ],
        [_REWARD, _ENTROPY, ("Mismatch, nats a token", "mismatch/mean_abs")],
    ),
    "view": Layout(_UP_TO_16),
    "reuse": Layout(_UP_TO_16, [overall("clipped, %", "clip/low", "clip/high", factor=100)], [_REWARD, _ENTROPY]),
}


def exhibit(name: str, records: Sequence[Record], start: Record) -> Exhibit:
    layout = LAYOUTS[name]
    arms = {label: [run for run in records if run["arm"] == label] for label in STUDIES[name].arms}
    parts = [command(STUDIES[name]), _means(layout, arms, start), _differences(layout, arms)]
    if layout.curves:
        parts.append(f"![The {name} study's curves](figures/study-{name}.png)")
    return Exhibit("\n\n".join(parts), _figure(layout, arms, start) if layout.curves else None)


def command(study: Study) -> str:
    swept, *others = map(shlex.quote, study.overrides(OUT))
    lines = [f"rollgrad sweep {study.source}", swept, *textwrap.wrap(" ".join(others), 108, break_on_hyphens=False)]
    return "    " + " \\\n        ".join(lines)


def _means(layout: Layout, arms: Arms, start: Record) -> str:
    def cell(runs: Sequence[Record], measure: Measure) -> str:
        try:
            return spread([float(np.mean(measure.of(run))) for run in runs], f".{measure.decimals}f")
        except KeyError:  # a metric that this arm does not log
            return ""

    measures = [*layout.compared, *layout.described]
    shown = ({start["arm"]: [start]} if layout.from_start else {}) | arms
    rows = ([label, *(cell(runs, measure) for measure in measures)] for label, runs in shown.items())
    return table(["mean ± s.d.", *(measure.name for measure in measures)], rows)


def _differences(layout: Layout, arms: Arms) -> str:
    def cell(runs: Sequence[Record], measure: Measure) -> str:
        found = paired_difference(*([*map(measure.of, each)] for each in (runs, arms[baseline])))
        mean, low, high = (f"{number:+z.{measure.decimals}f}" for number in (found.mean, *found.interval))
        return f"**{mean}** ({low}, {high})" if found.is_clear else f"{mean} ({low}, {high})"

    baseline, *others = arms
    rows = ([label, *(cell(arms[label], measure) for measure in layout.compared)] for label in others)
    return table([f"minus {baseline}", *(measure.name for measure in layout.compared)], rows)


def _figure(layout: Layout, arms: Arms, start: Record) -> Figure:
    by_k = [("Held-out pass@k, %", "k", "")] * layout.from_start
    figure, panels = figures.panels(*by_k, *((title, "step", "") for title, _ in layout.curves))
    ks = [2**power for power in range(start["samples"].bit_length())]

    def passes(runs: Sequence[Record]) -> list[list[float]]:
        return [[float(np.mean(pass_at(k).of(run))) for k in ks] for run in runs]

    if by_k:
        figures.band(panels[0], ks, passes([start]), label=start["arm"], **figures.REFERENCE)
        panels[0].set_xscale("log", base=2)
        panels[0].set_xticks(ks, map(str, ks))
    for (label, runs), colour in zip(arms.items(), figures.COLOURS, strict=False):
        if by_k:
            figures.band(panels[0], ks, passes(runs), color=colour, label=label)
        for axes, (_, key) in zip(panels[len(by_k) :], layout.curves, strict=True):
            if curves := [run["curves"][key] for run in runs if key in run["curves"]]:
                figures.band(axes, range(1, len(curves[0]) + 1), curves, color=colour, label=label)
    figures.legend(figure, 6)
    return figure
