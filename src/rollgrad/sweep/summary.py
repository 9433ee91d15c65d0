"""A sweep's results: means and standard deviations over seeds, as a table and as a CSV file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev

from rollgrad.comparison import Outcome, informative, read_outcome
from rollgrad.config import Config
from rollgrad.errors import printable
from rollgrad.monitoring.diagnostics import comparison_caveats, diagnose, read_changes
from rollgrad.storage.logs import EVALUATIONS, METRICS, Row, read_log, scalars
from rollgrad.sweep.plan import Choice, Combination
from rollgrad.sweep.tables import aligned, write_csv


@dataclass(frozen=True)
class Results:
    """The logs of a finished run."""

    steps: list[Row]
    evaluations: list[Row]
    changes: list[Row]
    damage: list[str]  # a sentence for each log that has lines which could not be read


@dataclass(frozen=True)
class _Run:
    name: str
    outcome: Outcome
    values: dict[str, float]  # by column
    warnings: list[str]  # the titles of those that hold at its end
    damage: list[str]


@dataclass(frozen=True)
class Experiment:
    """The runs that differ only in their seed."""

    choices: tuple[Choice, ...]
    planned: int
    finished: list[_Run]

    @property
    def outcomes(self) -> list[Outcome]:
        return [run.outcome for run in self.finished]

    def mean_and_std(self, metric: str) -> tuple[float | None, float | None]:
        """Over the finished seeds. The standard deviation is the sample's (n - 1)."""
        values = [run.values[metric] for run in self.finished if metric in run.values]
        return fmean(values) if values else None, stdev(values) if len(values) > 1 else None


def read_results(path: Path) -> Results:
    logs = {path / name: read_log(path / name) for name in (METRICS, EVALUATIONS)}
    damage = [f"{log} has {count:,} damaged line(s), which are left out." for log, (_, count) in logs.items() if count]
    return Results(logs[path / METRICS][0], logs[path / EVALUATIONS][0], read_changes(path), damage)


def find_experiments(combinations: Sequence[Combination], finished: Mapping[str, Results]) -> list[Experiment]:
    members: dict[tuple[int, ...], list[Combination]] = {}
    for run in combinations:
        members.setdefault(tuple(map(id, _without_seed(run))), []).append(run)
    return [
        Experiment(
            _without_seed(runs[0]),
            len(runs),
            [
                _summarize(run.name, run.config, finished[run.name])
                for run in runs
                if run.config and run.name in finished
            ],
        )
        for runs in members.values()
    ]


def _summarize(name: str, config: Config, logs: Results) -> _Run:
    """The same final values and warnings as in the report, and the time of all steps."""
    outcome = read_outcome(Path(config.out), config, logs.steps, logs.evaluations)
    seconds = {"seconds": sum(scalars(row).get("time/step", 0) for row in logs.steps)} if logs.steps else {}
    found = diagnose(config, logs.steps, logs.evaluations, logs.changes)
    warnings = [each.diagnostic.title for each in found if each.steps and not each.resolved]
    return _Run(name, outcome, outcome.values | seconds, warnings, logs.damage)


def format_table(experiments: Sequence[Experiment]) -> str:
    """The table for the terminal, and its notes."""
    metrics = _metric_names(experiments)
    rows = [[*(choice.key for choice in experiments[0].choices), "seeds", *metrics]]
    for experiment in experiments:
        labels = [choice.label for choice in experiment.choices]
        finished, planned = len(experiment.finished), experiment.planned
        seeds = f"{finished} of {planned}" if finished < planned else str(finished)
        rows.append([*labels, seeds, *(_cell(*experiment.mean_and_std(name), name) for name in metrics)])
    return "\n".join([*aligned(rows), *map(printable, _notes(experiments))])


def _notes(experiments: Sequence[Experiment]) -> Iterator[str]:
    """What keeps the table from being read as a ranking."""
    runs = [run for experiment in experiments for run in experiment.finished]
    yield from (f"Note: {caveat}" for caveat in comparison_caveats([run.outcome.config for run in runs]))
    yield from (f"Note: {sentence}" for run in runs for sentence in run.damage)
    for title in dict.fromkeys(title for run in runs for title in run.warnings):
        names = [run.name for run in runs if title in run.warnings]
        yield f"Warning: {title}, in {'every run' if len(names) == len(runs) > 1 else ', '.join(names)}."


def write_summary(experiments: Sequence[Experiment], path: Path) -> None:
    metrics = _metric_names(experiments)
    keys = [choice.key for choice in experiments[0].choices]
    statistics = [f"{name}/{kind}" for name in metrics for kind in ("mean", "std")]
    rows: list[list[object]] = [[*keys, "seeds", "unfinished", *statistics, "warnings"]]
    for experiment in experiments:
        counts = len(experiment.finished), experiment.planned - len(experiment.finished)
        numbers = [number for name in metrics for number in experiment.mean_and_std(name)]
        warnings = "; ".join(dict.fromkeys(title for run in experiment.finished for title in run.warnings))
        rows.append([*(choice.cell for choice in experiment.choices), *counts, *numbers, warnings])
    write_csv(rows, path)


def _without_seed(run: Combination) -> tuple[Choice, ...]:
    return tuple(choice for choice in run.choices if choice.key != "seed")


def _metric_names(experiments: Sequence[Experiment]) -> list[str]:
    outcomes = [outcome for each in experiments for outcome in each.outcomes]
    has_loss = any("loss" in outcome.values for outcome in outcomes)
    return ["reward", *["loss"] * has_loss, "entropy", *informative(outcomes), "seconds"]


def _cell(mean: float | None, deviation: float | None, metric: str) -> str:
    digits = 1 if metric == "seconds" else 3
    return " ± ".join(f"{number:.{digits}f}" for number in (mean, deviation) if number is not None) or "-"
