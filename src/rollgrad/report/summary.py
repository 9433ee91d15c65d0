"""The report's summaries of the runs: diagnostics, first and last values, and where a step's time went."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean, stdev

from rollgrad.monitoring.diagnostics import FIRST_STEPS, TITLES, WINDOW, Diagnostic, Diagnostics
from rollgrad.report.curves import logged_ks, rounded
from rollgrad.report.runs import Experiment, Run

_TRAIN_COLUMNS = {"Reward": "reward/mean", "Entropy": "entropy", "Length": "completion/mean_length"}
TIME_PARTS = {
    "time/sample": "sampling",
    "time/reward": "rewards",
    "time/score": "anchors and old policy",
    "time/forward": "forward",
    "time/backward": "backward",
    "time/optimizer": "optimizer",
}


@dataclass(frozen=True)
class RunDiagnostic:
    run: str
    diagnostic: Diagnostic  # as it was worded at its first step
    steps: list[int]  # at which it held; none for a note
    resolved: bool  # the run has gone on for some time without it


@dataclass(frozen=True)
class DiagnosticSummary:
    """One kind of diagnostic, in all the runs that had it."""

    title: str
    runs: list[RunDiagnostic]

    @property
    def level(self) -> str:
        return "note" if not self.runs[0].steps else "resolved" if all(x.resolved for x in self.runs) else "warning"


def summarize_diagnostics(runs: Sequence[Run]) -> list[DiagnosticSummary]:
    """Applies training's diagnostics to each run's log. What still holds comes first."""
    found = sorted((each for run in runs for each in _diagnose(run)), key=lambda each: each.resolved)
    by_title = {title: [each for each in found if each.diagnostic.kind == kind] for kind, title in TITLES.items()}
    summaries = [DiagnosticSummary(title, each) for title, each in by_title.items() if each]
    return sorted(summaries, key=lambda summary: ("warning", "resolved", "note").index(summary.level))


def _diagnose(run: Run) -> Iterator[RunDiagnostic]:
    rules = Diagnostics(run.config, run.config.model.dtype)
    found: dict[str, tuple[Diagnostic, list[int]]] = {}
    for row in run.metrics:
        for diagnostic in rules.check(row):
            found.setdefault(diagnostic.kind, (diagnostic, []))[1].append(int(row["step"]))
    for kind, (diagnostic, steps) in found.items():
        # "flat" cannot return once the reward has varied. The others may come back at the next step.
        resolved = run.last_step - steps[-1] >= (1 if kind == "flat" else WINDOW)
        yield RunDiagnostic(run.name, diagnostic, steps, resolved)
    if note := rules.note():
        yield RunDiagnostic(run.name, note, [], resolved=False)


@dataclass(frozen=True)
class Change:
    first: str
    last: str  # empty where there is only one value so far
    deviation: str  # of the last over the seeds; empty for one seed


def changes(experiments: Sequence[Experiment]) -> dict[str, list[Change | None]]:
    """The table of first and last values: by column, a cell for each experiment."""
    ks = sorted({k for each in experiments for run in each.runs for row in run.evaluations for k in logged_ks(row)})
    columns: dict[str, list[Change | None]] = {}
    for key in dict.fromkeys(f"pass@{k}" for k in ks[:1] + ks[-1:]):
        columns[key] = [_change(each, partial(_eval_ends, key), "{:.1%}".format) for each in experiments]
    for title, key in _TRAIN_COLUMNS.items():
        columns[title] = [_change(each, partial(_train_ends, key), _short) for each in experiments]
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


def _eval_ends(key: str, run: Run) -> list[float]:
    values = [*run.eval_series(key).values()]
    return values[:1] + values[1:][-1:]


def _train_ends(key: str, run: Run) -> list[float]:
    values = [*run.train_series(key).values()]
    most = max(len(values) // 4, 1)
    ends = values[: min(FIRST_STEPS, most)], values[-min(WINDOW, most) :]
    return [fmean(end) for end in ends] if len(values) > 1 else values


def _change(experiment: Experiment, ends: Callable[[Run], list[float]], text: Callable[[float], str]) -> Change | None:
    seeds = [each for run in experiment.runs if (each := ends(run))]
    if not seeds:
        return None
    lasts = [each[1] for each in seeds if len(each) > 1]
    return Change(
        text(fmean(each[0] for each in seeds)),
        text(fmean(lasts)) if lasts else "",
        text(stdev(lasts)) if len(lasts) > 1 else "",
    )


def _short(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.2g}" if abs(value) < 0.1 else f"{value:.3g}"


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
