"""A sweep's results: means and standard deviations over seeds, as a table and as a CSV file."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from rich.cells import cell_len

from rollgrad.errors import printable
from rollgrad.storage.atomic import replacing
from rollgrad.storage.logs import EVALUATIONS, METRICS, read_log
from rollgrad.sweep.plan import Choice, Combination

Results = dict[str, float]


@dataclass(frozen=True)
class Experiment:
    """The runs that differ only in their seed."""

    choices: tuple[Choice, ...]
    planned: int
    finished: list[Results]

    def mean_and_std(self, metric: str) -> tuple[float | None, float | None]:
        """Over the finished seeds. The standard deviation is the sample's (n - 1)."""
        values = [run[metric] for run in self.finished if metric in run]
        return fmean(values) if values else None, stdev(values) if len(values) > 1 else None


def read_results(path: Path) -> Results:
    """A finished run's last metrics and last evaluation, and the time of all its steps."""
    steps, evaluations = (read_log(path / log, strict=True)[0] for log in (METRICS, EVALUATIONS))
    last, evaluation = (rows[-1] if rows else {} for rows in (steps, evaluations))
    found = {
        "reward": last.get("reward/mean"),
        "entropy": last.get("entropy"),
        **{key: value for key, value in evaluation.items() if key.startswith("pass@")},
        "seconds": sum(row["time/step"] for row in steps) if steps else None,
    }
    return {key: value for key, value in found.items() if value is not None}


def find_experiments(combinations: Sequence[Combination], finished: Mapping[str, Results]) -> list[Experiment]:
    members: dict[tuple[int, ...], list[Combination]] = {}
    for run in combinations:
        members.setdefault(tuple(map(id, _without_seed(run))), []).append(run)
    return [
        Experiment(_without_seed(runs[0]), len(runs), [finished[run.name] for run in runs if run.name in finished])
        for runs in members.values()
    ]


def format_table(experiments: Sequence[Experiment]) -> str:
    """The table for the terminal. It is padded by hand, since Rich would fit it to 80 columns in a pipe."""
    metrics = _metric_names(experiments)
    rows = [[*(choice.key for choice in experiments[0].choices), "seeds", *metrics]]
    for experiment in experiments:
        labels = [printable(choice.label).replace("\n", "\\n").replace("\t", "\\t") for choice in experiment.choices]
        finished, planned = len(experiment.finished), experiment.planned
        seeds = f"{finished} of {planned}" if finished < planned else str(finished)
        rows.append([*labels, seeds, *(_cell(*experiment.mean_and_std(name), name) for name in metrics)])
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    padded = ([cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)] for row in rows)
    return "\n".join("  ".join(row).rstrip() for row in padded)


def write_csv(experiments: Sequence[Experiment], path: Path) -> None:
    metrics = _metric_names(experiments)
    keys = [_escape_formula(choice.key) for choice in experiments[0].choices]
    statistics = [f"{name}/{kind}" for name in metrics for kind in ("mean", "std")]
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow([*keys, "seeds", "unfinished", *statistics])
        for experiment in experiments:
            counts = len(experiment.finished), experiment.planned - len(experiment.finished)
            numbers = [number for name in metrics for number in experiment.mean_and_std(name)]
            writer.writerow([*map(_csv_value, experiment.choices), *counts, *numbers])


def _without_seed(run: Combination) -> tuple[Choice, ...]:
    return tuple(choice for choice in run.choices if choice.key != "seed")


def _metric_names(experiments: Sequence[Experiment]) -> list[str]:
    passes = {key for each in experiments for run in each.finished for key in run if key.startswith("pass@")}
    return ["reward", "entropy", *sorted(passes, key=lambda key: (len(key), key)), "seconds"]


def _cell(mean: float | None, deviation: float | None, metric: str) -> str:
    digits = 1 if metric == "seconds" else 3
    return " ± ".join(f"{number:.{digits}f}" for number in (mean, deviation) if number is not None) or "-"


def _csv_value(choice: Choice) -> Any:
    return choice.value if type(choice.value) in (int, float) else _escape_formula(choice.label)


def _escape_formula(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return "'" * (text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\n"))) + printable(text)
