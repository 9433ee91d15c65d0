"""The report's charts, and the lines in each. assets/charts.js draws them."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from rollgrad.errors import printable
from rollgrad.report.curves import Curve, confidence_interval, curve, logged_ks, pass_by_k
from rollgrad.report.runs import Experiment, Run, Series
from rollgrad.report.summary import TIME_PARTS
from rollgrad.storage.logs import EVALUATIONS

Scale = Literal["linear", "from_zero", "share", "log"]

_MAX_TOP_K, _MAX_KS, _MAX_OTHERS = 6, 5, 90


@dataclass(frozen=True)
class Line:
    name: str
    experiment: int
    curve: Curve
    colour: int
    dotted: bool = False


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    lines: list[Line]
    scale: Scale = "linear"
    against: Literal["step", "k"] = "step"
    legend: bool = False  # its lines are metrics of one experiment, which the page's own legend does not name


@dataclass(frozen=True)
class Section:
    title: str
    caption: str
    charts: list[Chart] = field(default_factory=list)
    folded: bool = False


def sections(experiments: Sequence[Experiment]) -> list[Section]:
    """The page's sections of charts, without those for which no run has metrics."""
    build = _ChartBuilder(experiments)
    planned = [
        Section("Learning", "", [*build.learning()]),
        Section(
            "Evaluation", "On held-out prompts. Whiskers are 95% intervals over the prompts.", [*build.evaluation()]
        ),
        Section(
            "Rank-k probabilities",
            "When the first nears 1 and the others fall, the policy is concentrating, which tends to cost pass@k.",
            [*build.top_k()],
        ),
        Section(
            "Distance from the anchors",
            "KL is cross-entropy minus entropy. If it grows through falling entropy, the policy is sharpening; if "
            "through cross-entropy, it is moving to what the anchor finds unlikely.",
            [*build.anchors()],
        ),
        Section("Mismatch, clipping and gradients", "", [*build.updates()]),
        Section("Other metrics", "", [*build.others()], folded=True),
    ]
    return [section for section in planned if section.charts]


class _ChartBuilder:
    """Makes each section's charts, and notes which metrics are drawn, so that `others` can show the rest."""

    def __init__(self, experiments: Sequence[Experiment]) -> None:
        self.experiments = experiments
        self.runs = [run for experiment in experiments for run in experiment.runs]
        self.keys = list(dict.fromkeys(key for run in self.runs for row in run.metrics for key in row))
        self.drawn = {"step", "time/collect", *TIME_PARTS}

    def learning(self) -> Iterator[Chart]:
        yield from self._metric("Reward", "reward/mean")
        if len(names := self._matching(r"reward/(.+)/mean")) > 1:
            yield from self._metrics("Each reward", {name: f"reward/{name}/mean" for name in names})
        yield from self._metric("Entropy, in nats a token", "entropy", "from_zero")
        yield from self._metric("Length, in tokens", "completion/mean_length", "from_zero")
        yield from self._metric("Groups with no signal", "reward/flat_groups", "share")
        yield from self._metric("Completions cut off", "completion/truncated", "share")
        yield from self._metric("Turns", "completion/mean_turns", "from_zero")
        yield from self._metric("Variance that the values explain", "value/explained_variance")

    def evaluation(self) -> Iterator[Chart]:
        ks = sorted({k for run in self.runs for row in run.evaluations for k in logged_ks(row)})
        ks = ks if len(ks) <= _MAX_KS else [*ks[: _MAX_KS - 1], ks[-1]]
        by_step = {f"pass@{k}": self._pass_by_step(k) for k in ks}
        yield from self._together("pass@k against step", EVALUATIONS, by_step, "share", lambda name: name)
        if lines := [*self._pass_by_k()]:
            alone = len(self.experiments) == 1
            caption = EVALUATIONS if alone else "the last evaluation; dotted, the first"
            yield Chart("pass@k against k", caption, lines, "share", against="k", legend=alone)
        if lines := self._lines(lambda run: run.eval_series("reward/mean")):
            yield Chart("Held-out reward", "reward/mean", lines)

    def top_k(self) -> Iterator[Chart]:
        keys = {f"rank {k}": key for k in range(1, _MAX_TOP_K + 1) if (key := f"top_logprob/{k}") in self.keys}
        self.drawn |= {*keys.values()}
        lines = {name: self._probabilities(key) for name, key in keys.items()}
        caption = "exp of top_logprob/k: a geometric mean"
        yield from self._together("Probability of the rank-k token", caption, lines, "log", "Probability of {}".format)

    def anchors(self) -> Iterator[Chart]:
        for name in self._matching(r"kl/([^/]+)"):
            key = f"kl/{name}"
            yield from self._metric(f"KL to {name}", key)
            parts = {"cross-entropy": f"{key}/cross_entropy", "entropy": f"{key}/entropy"}
            yield from self._metrics(f"KL to {name}", parts, joint=", split")
            if any(len({*run.train_series(f"{key}/coef").values()}) > 1 for run in self.runs):
                yield from self._metric(f"KL to {name}: coefficient", f"{key}/coef", "from_zero")

    def updates(self) -> Iterator[Chart]:
        gaps = {"mean": "mismatch/mean_abs", "largest": "mismatch/max_abs"}
        yield from self._metrics("Sampler's log-prob gap", gaps, "from_zero")
        if any(run.config.objective.correction for run in self.runs):
            yield from self._metric("Effective sample size", "mismatch/ess", "share")
        corrected = {name: f"mismatch/{name}" for name in ("truncated", "masked", "vetoed")}
        yield from self._metrics("Tokens corrected", self._not_all_zero(corrected), "share")
        clipped = {name: f"clip/{name}" for name in self._matching(r"clip/(.+)")}
        yield from self._metrics("Tokens clipped", clipped, "share")
        yield from self._metric("Gradient norm, before clipping", "grad_norm", "from_zero")

    def others(self) -> Iterator[Chart]:
        for key in sorted({*self.keys} - self.drawn)[:_MAX_OTHERS]:
            yield from (replace(chart, caption="") for chart in self._metric(key, key))

    def _matching(self, pattern: str) -> list[str]:
        return [match[1] for key in self.keys if (match := re.fullmatch(pattern, key))]

    def _not_all_zero(self, keys: Mapping[str, str]) -> dict[str, str]:
        return {
            name: key for name, key in keys.items() if any(any(run.train_series(key).values()) for run in self.runs)
        }

    def _metric(self, title: str, key: str, scale: Scale = "linear") -> Iterator[Chart]:
        self.drawn.add(key)
        if lines := self._lines(lambda run: run.train_series(key)):
            yield Chart(printable(title), printable(key), lines, scale)

    def _metrics(
        self, title: str, keys: Mapping[str, str], scale: Scale = "linear", joint: str = ""
    ) -> Iterator[Chart]:
        """Related metrics, in one chart. With several experiments, which colour tells apart, each gets its own."""
        keys = {name: key for name, key in keys.items() if key in self.keys}
        charts = {name: chart for name, key in keys.items() for chart in self._metric(f"{title}: {name}", key, scale)}
        if len(self.experiments) > 1 or len(charts) < 2:
            yield from charts.values()
        else:
            lines = _by_metric({name: chart.lines for name, chart in charts.items()})
            yield Chart(printable(title + joint), printable(", ".join(keys.values())), lines, scale, legend=True)

    def _together(
        self, title: str, caption: str, lines: Mapping[str, list[Line]], scale: Scale, apart: Callable[[str], str]
    ) -> Iterator[Chart]:
        if len(self.experiments) > 1:
            yield from (Chart(apart(name), caption, each, scale) for name, each in lines.items())
        elif lines:
            yield Chart(title, caption, _by_metric(lines), scale, legend=True)

    def _lines(self, series: Callable[[Run], Series]) -> list[Line]:
        curves = [
            curve([series(run) for run in experiment.runs], band_of_steps=len(self.runs) == 1)
            for experiment in self.experiments
        ]
        return [Line(self.experiments[n].label, n, each, colour=n) for n, each in enumerate(curves) if each]

    def _probabilities(self, key: str) -> list[Line]:
        return self._lines(lambda run: {step: math.exp(min(x, 0)) for step, x in run.train_series(key).items()})

    def _pass_by_step(self, k: int) -> list[Line]:
        lines = self._lines(lambda run: run.eval_series(f"pass@{k}"))
        for index, line in enumerate(lines):
            runs = self.experiments[line.experiment].runs
            if len(runs) == 1 and len(line.curve.x) == len(runs[0].eval_series(f"pass@{k}")):
                rows = {row["step"]: row for row in runs[0].evaluations}
                intervals = [confidence_interval(rows.get(int(step), {}), k) for step in line.curve.x]
                lines[index] = replace(line, curve=replace(line.curve, intervals=intervals))
        return lines

    def _pass_by_k(self) -> Iterator[Line]:
        for n, experiment in enumerate(self.experiments):
            logs = [run.evaluations for run in experiment.runs if run.evaluations]
            # A seed that is still at its first evaluation would drag the others' last one down.
            firsts, lasts = [log[0] for log in logs], [log[-1] for log in logs if len(log) > 1]
            for rows in (firsts, lasts):
                if not (drawn := curve([pass_by_k(row) for row in rows], every_point=True)):
                    continue
                if len(rows) == 1:
                    drawn = replace(drawn, intervals=[confidence_interval(rows[0], int(k)) for k in drawn.x])
                steps = sorted({row["step"] for row in rows})
                when = f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
                name = when if len(self.experiments) == 1 else f"{experiment.label}, {when}"
                yield Line(name, n, drawn, colour=n, dotted=rows is firsts)


def _by_metric(lines: Mapping[str, list[Line]]) -> list[Line]:
    return [
        replace(line, name=printable(name), colour=colour)
        for colour, (name, each) in enumerate(lines.items())
        for line in each
    ]
