"""The report's summaries of the runs: diagnostics, first and last values, and where a step's time went."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean, stdev

from rollgrad.config.objective import TEACHER
from rollgrad.errors import printable
from rollgrad.metric_names import split_source
from rollgrad.monitoring.diagnostics import Occurrence
from rollgrad.monitoring.diagnostics.held_out import logged_ks
from rollgrad.monitoring.diagnostics.kinds import TITLES
from rollgrad.monitoring.diagnostics.trend import ends, format_number
from rollgrad.report.curves import rounded
from rollgrad.report.runs import Experiment, Run

_Ends = tuple[float | None, float | None]  # a first value and a last

_TRAIN_COLUMNS = {"Reward": "reward/mean", "Entropy": "entropy", "Length": "completion/mean_length"}
_HELD_OUT_LOSSES = {"Held-out loss": "loss", "Held-out KL": f"kl/{TEACHER}"}
TIME_PARTS = {
    "time/sample": "sampling",
    "time/wait": "waiting for the environment",
    "time/reward": "rewards",
    "time/score": "anchors and old policy",
    "time/forward": "forward",
    "time/backward": "backward",
    "time/optimizer": "optimizer",
}


@dataclass(frozen=True)
class DiagnosticSummary:
    """One diagnostic, in all the runs that had it."""

    title: str
    runs: list[tuple[str, Occurrence]]  # by the run's name; those in which it still holds come first

    @property
    def level(self) -> str:
        first = self.runs[0][1]
        return "note" if not first.steps else "resolved" if first.resolved else "warning"


def summarize_diagnostics(runs: Sequence[Run]) -> list[DiagnosticSummary]:
    """The diagnostics of all runs. What still holds comes first."""
    found = [(run.name, each) for run in runs for each in run.diagnostics]
    by_title: dict[str, list[tuple[str, Occurrence]]] = {}
    for name, each in sorted(found, key=lambda pair: (pair[1].resolved, [*TITLES].index(pair[1].diagnostic.kind))):
        by_title.setdefault(each.diagnostic.title, []).append((name, each))
    summaries = [DiagnosticSummary(title, each) for title, each in by_title.items()]
    return sorted(summaries, key=lambda summary: ("warning", "resolved", "note").index(summary.level))


@dataclass(frozen=True)
class Change:
    first: str  # empty where the only evaluation is from after training began
    last: str  # empty where there is only one value so far
    deviation: str  # of the last over the seeds; empty for one seed


def changes(experiments: Sequence[Experiment]) -> dict[str, list[Change | None]]:
    """The table of first and last values: by column, a cell for each experiment."""
    ks = sorted({k for each in experiments for run in each.runs for row in run.evaluations for k in logged_ks(row)})
    columns: dict[str, list[Change | None]] = {}
    for key in dict.fromkeys(f"pass@{k}" for k in ks[:1] + ks[-1:]):
        columns[key] = [_change(each, partial(_eval_ends, key), "{:.1%}".format) for each in experiments]
    runs = [run for each in experiments for run in each.runs]
    held_out = dict.fromkeys(key for run in runs for row in run.evaluations for key in row)
    for key in (key for key in held_out if split_source(key)[0] and ks and split_source(key)[1] == f"pass@{ks[0]}"):
        title = printable(f"pass@{ks[0]} on {split_source(key)[0]}")
        columns[title] = [_change(each, partial(_eval_ends, key), "{:.1%}".format) for each in experiments]
    for title, key in _HELD_OUT_LOSSES.items():
        columns[title] = [_change(each, partial(_eval_ends, key), format_number) for each in experiments]
    if not all(run.config.learns_from_rewards for run in runs):
        columns["Loss"] = [_change(each, partial(_train_ends, "loss"), format_number) for each in experiments]
    for title, key in _TRAIN_COLUMNS.items():
        columns[title] = [_change(each, partial(_train_ends, key), format_number) for each in experiments]
    return {title: column for title, column in columns.items() if any(column)}


def progress(experiment: Experiment) -> str:
    """The steps reached, such as "40", or "12 to 40 of 100" for seeds that have not finished."""
    steps = sorted({run.last_step for run in experiment.runs})
    reached = " to ".join(f"{step:,}" for step in dict.fromkeys([steps[0], steps[-1]]))
    planned = experiment.runs[0].config.steps
    return (
        f"{reached} of {planned:,}"
        if experiment.settings.get("steps") == str(planned) and steps[0] < planned
        else reached
    )


def _eval_ends(key: str, run: Run) -> _Ends:
    series = run.eval_series(key)
    values = [*series.values()]
    if len(values) > 1:
        return values[0], values[-1]
    return (series[0], None) if 0 in series else (None, next(iter(values), None))


def _train_ends(key: str, run: Run) -> _Ends:
    values = [*run.train_series(key).values()]
    return ends(values) if len(values) > 1 else (next(iter(values), None), None)


def _change(experiment: Experiment, pair: Callable[[Run], _Ends], text: Callable[[float], str]) -> Change | None:
    firsts, lasts = ([x for x in side if x is not None] for side in zip(*map(pair, experiment.runs), strict=True))
    if not (firsts or lasts):
        return None
    return Change(
        text(fmean(firsts)) if firsts else "",
        text(fmean(lasts)) if lasts else "",
        text(stdev(lasts)) if len(lasts) > 1 else "",
    )


def seconds_by_part(experiments: Sequence[Experiment]) -> dict[str, list[float]]:
    """Each part's mean seconds a step, for each experiment. They add up to time/step."""
    steps = [
        [_parts(row) for run in experiment.runs for row in run.metrics if "time/step" in row]
        for experiment in experiments
    ]
    means = {
        part: [rounded(fmean(step[part] for step in each)) if each else 0.0 for each in steps]
        for part in (*TIME_PARTS.values(), "other")
    }
    return {part: seconds for part, seconds in means.items() if any(seconds)}


def _parts(row: Mapping[str, float]) -> dict[str, float]:
    parts = {part: row.get(key, 0.0) for key, part in TIME_PARTS.items()}
    return parts | {"other": max(row["time/step"] - sum(parts.values()), 0.0)}
