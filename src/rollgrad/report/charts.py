"""The report's charts, and the lines in each. assets/charts.js draws them."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from rollgrad.errors import printable
from rollgrad.metric_names import DISTINCT, is_logged_by_reward, split_source
from rollgrad.monitoring.diagnostics.held_out import evaluates_on_training_data, has_own_rewards, logged_ks
from rollgrad.report.captions import held_out_reward, passing, training_reward
from rollgrad.report.curves import Curve, confidence_interval, curve, pass_by_k
from rollgrad.report.runs import Experiment, Run, Series
from rollgrad.report.summary import TIME_PARTS
from rollgrad.storage.logs import EVALUATIONS, METRICS, scalars

Scale = Literal["linear", "from_zero", "share", "log"]

_MAX_TOP_K, _MAX_KS, _MAX_OTHERS = 6, 5, 90
# The metrics that are drawn by source: a pattern, a title if not the key, and a scale.
_BY_SOURCE: list[tuple[str, str, Scale]] = [
    ("pass@[0-9]+", "", "share"),
    ("reward/mean", "reward", "linear"),
    ("loss|kl/[^/]+", "", "linear"),
    ("completion/mean_length", "length", "from_zero"),
    ("reward/flat_groups", "groups with no signal", "share"),
]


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
    caption: str  # what the lines measure
    source: str  # where the logs have it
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
        Section("Learning", "On the training prompts.", [*build.learning()]),
        Section("Evaluation", _evaluation_caption(build.runs), [*build.evaluation()]),
        _at_most(
            "Each source", "The sources of the training mixture, and the named held-out sets.", [*build.sources()]
        ),
        _at_most(
            "Logged by the rewards",
            "Numbers that a reward function passed to log_metric. They are not rewards, and are not trained on.",
            [*build.logged()],
        ),
        Section(
            "Rank-k probabilities",
            "The probability that the model gives to its most likely next token (rank 1), its second most likely, and "
            "so on. When the first nears 1 and the others fall, its completions become less varied.",
            [*build.top_k()],
        ),
        Section(
            "Distance from the anchors",
            "An anchor is a fixed reference model. The KL divergence from it, in nats a token, is cross-entropy minus "
            "entropy. If it grows through falling entropy, the model is growing more certain; if through "
            "cross-entropy, it is moving to what the anchor finds unlikely.",
            [*build.anchors()],
        ),
        Section("Updates", "", [*build.updates()]),
        replace(_at_most("Other metrics", f"The rest of {METRICS}.", [*build.others()]), folded=True),
    ]
    return [section for section in planned if section.charts]


def _evaluation_caption(runs: Sequence[Run]) -> str:
    caption = "On held-out prompts, which are not trained on."
    if any(run.evaluations and evaluates_on_training_data(run.config) for run in runs):
        caption = "On data.eval. Where that is the training data, as it is here, nothing is really held out."
    if any(logged_ks(row) for run in runs for row in run.evaluations):
        caption += f" pass@k is the chance that at least one of k completions passes, which is when {passing(runs)}."
    if any(run.evaluations and has_own_rewards(run.config) for run in runs):
        caption += " These are scored with eval.rewards, so a gap from the training reward is no sign of overfitting."
    if any(run.evaluations and run.config.eval_sampling != run.config.sampling for run in runs):
        caption += " They are sampled with other settings than in training (eval.sampling)."
    return caption


def _at_most(title: str, caption: str, charts: list[Chart]) -> Section:
    if len(charts) > _MAX_OTHERS:
        caption += f" Only the first {_MAX_OTHERS} of {len(charts):,} are drawn."
    return Section(title, caption, charts[:_MAX_OTHERS])


class _ChartBuilder:
    """Makes each section's charts, and notes which metrics are drawn, so that `others` can show the rest."""

    def __init__(self, experiments: Sequence[Experiment]) -> None:
        self.experiments = experiments
        self.runs = [run for experiment in experiments for run in experiment.runs]
        self.keys = list(dict.fromkeys(key for run in self.runs for row in run.metrics for key in row))
        rows = (row for run in self.runs for row in run.evaluations)
        self.held_out_keys = list(dict.fromkeys(key for row in rows for key in scalars(row)))
        self.drawn = {"step", "time/collect", *TIME_PARTS}

    def learning(self) -> Iterator[Chart]:
        if not all(run.config.learns_from_rewards for run in self.runs):
            caption = "In SFT, the cross-entropy of the demonstrations. In distillation, the KL to the teacher."
            yield from self._metric("Loss, in nats a token", caption, "loss", "from_zero")
        yield from self._metric("Reward", f"The mean of {training_reward(self.runs)}.", "reward/mean")
        terms = {term.key: term.name for run in self.runs for term in run.rewards if term.key in self.keys}
        if len(terms) > 1:
            keys = {key if [*terms.values()].count(name) > 1 else name: key for key, name in terms.items()}
            yield from self._metrics("Each reward", "The mean before weighting.", keys)
        yield from self._metric(
            "Entropy, in nats a token",
            "How unsure the model is of its next token. 0 is certain.",
            "entropy",
            "from_zero",
        )
        yield from self._metric(
            "Length, in tokens", "The mean length of a completion.", "completion/mean_length", "from_zero"
        )
        yield from self._metric(
            "Groups with no signal",
            "A group is one prompt's completions. These all got the same reward.",
            "reward/flat_groups",
            "share",
        )
        yield from self._metric("Completions cut off", "They reached a length limit.", "completion/truncated", "share")
        unscored = {"all": "reward/unscored", "reward timed out": "reward/timeouts", "reward crashed": "reward/crashes"}
        unscored |= {"the judge failed": "reward/judge_failures"}
        unscored |= {"environment timed out": "environment/timeouts", "environment failed": "environment/failures"}
        yield from self._metrics(
            "Completions with no reward",
            "How many in a step. The mean reward leaves them out.",
            self._not_all_zero(unscored),
            "from_zero",
        )
        yield from self._metric("Turns", "The model's replies in an episode.", "completion/mean_turns", "from_zero")
        yield from self._metric(
            "Variance that the values explain",
            "How well PPO's critic predicts the return. 1 is perfect.",
            "value/explained_variance",
        )

    def evaluation(self) -> Iterator[Chart]:
        ks = sorted({k for run in self.runs for row in run.evaluations for k in logged_ks(row)})
        ks = ks if len(ks) <= _MAX_KS else [*ks[: _MAX_KS - 1], ks[-1]]
        by_step = {f"pass@{k}": self._pass_by_step(k) for k in ks}
        chart = Chart("pass@k against step", "At each evaluation.", EVALUATIONS, [], "share")
        yield from self._together(chart, by_step, lambda name: name)
        if lines := [*self._pass_by_k()]:
            caption, alone = "What more tries at a prompt would gain.", len(self.experiments) == 1
            yield Chart("pass@k against k", caption, EVALUATIONS, lines, "share", against="k", legend=alone)
        yield from self._held_out("Held-out reward", f"The mean of {held_out_reward(self.runs)}.", "reward/mean")
        if any(count > 1 for run in self.runs for count in run.eval_series(DISTINCT).values()):
            caption = "How many different replies pass, among a prompt's eval.samples completions."
            yield from self._held_out("Distinct right answers", caption, DISTINCT)
        if len(rewards := _reward_keys(self.held_out_keys)) > 1:
            yield from self._several("Each held-out reward", "The mean before weighting.", rewards, held_out=True)
        yield from self._held_out("Held-out loss", "The cross-entropy of the demonstrations, in nats a token.", "loss")
        for name in (match[1] for key in self.held_out_keys if (match := re.fullmatch("kl/([^/]+)", key))):
            yield from self._held_out(f"Held-out KL to {name}", "In nats a token.", f"kl/{name}")

    def sources(self) -> Iterator[Chart]:
        """For each metric a chart with a line for each source, and then for each source one of its rewards."""
        for keys, held_out in ((self.keys, False), (self.held_out_keys, True)):
            by_name: dict[str, dict[str, str]] = {}
            by_source: dict[str, list[str]] = {}
            for key in keys:
                source, name = split_source(key)
                if source is not None:
                    by_name.setdefault(name, {})[source] = key
                    by_source.setdefault(source, []).append(name)
            where = "Held-out" if held_out else "Training"
            for pattern, title, scale in _BY_SOURCE:
                for name in filter(re.compile(pattern).fullmatch, by_name):
                    heading = f"{where} {title or name} by source"
                    yield from self._several(heading, "", by_name[name], scale, held_out=held_out)
            for source, names in by_source.items():
                rewards = {name: f"source/{source}/{key}" for name, key in _reward_keys(names).items()}
                if len(rewards) > 1:
                    heading = f"{where} rewards of {source}"
                    yield from self._several(heading, "The mean before weighting.", rewards, held_out=held_out)

    def logged(self) -> Iterator[Chart]:
        for key in sorted(filter(is_logged_by_reward, {*self.keys, *self.held_out_keys})):
            name = key.removeprefix("logged/")
            yield from self._metric(f"Logged: {name}", "In training.", key)
            yield from self._held_out(f"Logged, held-out: {name}", "At each evaluation.", key)

    def top_k(self) -> Iterator[Chart]:
        keys = {f"rank {k}": key for k in range(1, _MAX_TOP_K + 1) if (key := f"top_logprob/{k}") in self.keys}
        self.drawn |= {*keys.values()}
        lines = {name: self._probabilities(key) for name, key in keys.items()}
        chart = Chart("Probability of the rank-k token", "The geometric mean.", "exp of top_logprob/k", [], "log")
        yield from self._together(chart, lines, "Probability of {}".format)

    def anchors(self) -> Iterator[Chart]:
        for name in self._matching(r"kl/([^/]+)"):
            key = f"kl/{name}"
            yield from self._metric(f"KL to {name}", "", key)
            parts = {"cross-entropy": f"{key}/cross_entropy", "entropy": f"{key}/entropy"}
            yield from self._metrics(f"KL to {name}", "", parts, joint=", split")
            if any(len({*run.train_series(f"{key}/coef").values()}) > 1 for run in self.runs):
                yield from self._metric(
                    f"KL to {name}: coefficient", "The penalty's weight.", f"{key}/coef", "from_zero"
                )

    def updates(self) -> Iterator[Chart]:
        gaps = {"mean": "mismatch/mean_abs", "largest": "mismatch/max_abs"}
        caption = "Between the sampler and the trainer, for the same token. It should be near 0."
        yield from self._metrics("Sampler's log-prob gap", caption, gaps, "from_zero")
        if any(run.config.objective.correction for run in self.runs):
            caption = "The share of the data that still counts after weighting for that gap."
            yield from self._metric("Effective sample size", caption, "mismatch/ess", "share")
        corrected = {name: f"mismatch/{name}" for name in ("truncated", "masked", "vetoed")}
        caption = "Their weight was capped or set to 0, as that gap was too large."
        yield from self._metrics("Tokens corrected", caption, self._not_all_zero(corrected), "share")
        clipped = {name: f"clip/{name}" for name in self._matching(r"clip/(.+)")}
        caption = "Their probability moved past a clip bound within one step."
        yield from self._metrics("Tokens clipped", caption, clipped, "share")
        yield from self._metric("Gradient norm, before clipping", "", "grad_norm", "from_zero")

    def others(self) -> Iterator[Chart]:
        for key in sorted({*self.keys} - self.drawn, key=lambda key: (key.startswith("source/"), key)):
            yield from (replace(chart, source="") for chart in self._metric(key, "", key))

    def _matching(self, pattern: str) -> list[str]:
        return [match[1] for key in self.keys if (match := re.fullmatch(pattern, key))]

    def _not_all_zero(self, keys: Mapping[str, str]) -> dict[str, str]:
        return {
            name: key for name, key in keys.items() if any(any(run.train_series(key).values()) for run in self.runs)
        }

    def _metric(self, title: str, caption: str, key: str, scale: Scale = "linear") -> Iterator[Chart]:
        self.drawn.add(key)
        if lines := self._lines(lambda run: run.train_series(key)):
            yield Chart(printable(title), caption, printable(key), lines, scale)

    def _held_out(self, title: str, caption: str, key: str) -> Iterator[Chart]:
        if lines := self._lines(lambda run: run.eval_series(key)):
            yield Chart(printable(title), caption, printable(f"{key} in {EVALUATIONS}"), lines)

    def _metrics(
        self, title: str, caption: str, keys: Mapping[str, str], scale: Scale = "linear", joint: str = ""
    ) -> Iterator[Chart]:
        """Related metrics, in one chart. With several experiments, which colour tells apart, each gets its own."""
        keys = {name: key for name, key in keys.items() if key in self.keys}
        charts = {
            name: chart for name, key in keys.items() for chart in self._metric(f"{title}: {name}", caption, key, scale)
        }
        if len(self.experiments) > 1 or len(charts) < 2:
            yield from charts.values()
        else:
            lines = _by_metric({name: chart.lines for name, chart in charts.items()})
            yield Chart(
                printable(title + joint), caption, printable(", ".join(keys.values())), lines, scale, legend=True
            )

    def _several(
        self, title: str, caption: str, keys: Mapping[str, str], scale: Scale = "linear", *, held_out: bool
    ) -> Iterator[Chart]:
        """A named line for each of these keys, even if there is only one."""
        self.drawn.update(() if held_out else keys.values())
        series = Run.eval_series if held_out else Run.train_series
        lines = {name: each for name, key in keys.items() if (each := self._lines(partial(series, key=key)))}
        source = printable(", ".join(keys.values())) + f" in {EVALUATIONS}" * held_out
        chart = Chart(printable(title), caption, source, [], scale)
        yield from self._together(chart, lines, lambda name: printable(f"{title}: {name}"))

    def _together(self, chart: Chart, lines: Mapping[str, list[Line]], apart: Callable[[str], str]) -> Iterator[Chart]:
        if len(self.experiments) > 1:
            yield from (replace(chart, title=apart(name), lines=each) for name, each in lines.items())
        elif lines:
            yield replace(chart, lines=_by_metric(lines), legend=True)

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
            firsts = [log[0] for log in logs if len(log) > 1 or not log[0]["step"]]
            lasts = [log[-1] for log in logs if log[-1]["step"]]
            for rows in (firsts, lasts):
                if not (drawn := curve([pass_by_k(row) for row in rows], every_point=True)):
                    continue
                if len(rows) == 1:
                    drawn = replace(drawn, intervals=[confidence_interval(rows[0], int(k)) for k in drawn.x])
                steps = sorted({row["step"] for row in rows})
                when = f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
                name = when if len(self.experiments) == 1 else f"{experiment.label}, {when}"
                yield Line(name, n, drawn, colour=n, dotted=rows is firsts)


def _reward_keys(keys: Sequence[str]) -> dict[str, str]:
    """By each reward's name, the key of its mean."""
    matches = (re.fullmatch("reward/([^/]+)/mean|(environment)/reward/mean", key) for key in keys)
    return {match[1] or match[2]: match[0] for match in matches if match}


def _by_metric(lines: Mapping[str, list[Line]]) -> list[Line]:
    return [
        replace(line, name=printable(name), colour=colour)
        for colour, (name, each) in enumerate(lines.items())
        for line in each
    ]
