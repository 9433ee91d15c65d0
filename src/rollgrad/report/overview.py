"""The table of where each experiment began and ended."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean, stdev

from rollgrad.monitoring.diagnostics import FIRST_STEPS, WINDOW
from rollgrad.report.experiments import Experiment
from rollgrad.report.passes import logged_ks
from rollgrad.report.runs import Run

_TRAINED = {"Reward": "reward/mean", "Entropy": "entropy", "Length": "completion/mean_length"}


@dataclass(frozen=True)
class Change:
    first: str
    last: str  # empty where there is only one value so far
    deviation: str  # of the last over the seeds; empty for one seed


def changes(experiments: Sequence[Experiment]) -> dict[str, list[Change | None]]:
    """By column, for each experiment."""
    ks = sorted({k for each in experiments for run in each.runs for row in run.evaluations for k in logged_ks(row)})
    columns: dict[str, list[Change | None]] = {}
    for key in dict.fromkeys(f"pass@{k}" for k in ks[:1] + ks[-1:]):
        columns[key] = [_change(each, partial(_evaluated_ends, key), "{:.1%}".format) for each in experiments]
    for title, key in _TRAINED.items():
        columns[title] = [_change(each, partial(_trained_ends, key), _short) for each in experiments]
    return {title: column for title, column in columns.items() if any(column)}


def progress(experiment: Experiment) -> str:
    """Such as "40", or "12 to 40 of 100" for seeds that have not finished."""
    steps = sorted({run.last_step for run in experiment.runs})
    reached = " to ".join(f"{step:,}" for step in dict.fromkeys([steps[0], steps[-1]]))
    planned = experiment.runs[0].config.steps
    return (
        f"{reached} of {planned:,}"
        if experiment.settings.get("steps") == str(planned) and steps[0] < planned
        else reached
    )


def _evaluated_ends(key: str, run: Run) -> list[float]:
    values = [*run.evaluated(key).values()]
    return values[:1] + values[1:][-1:]


def _trained_ends(key: str, run: Run) -> list[float]:
    values = [*run.trained(key).values()]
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
