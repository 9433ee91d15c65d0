"""The report's table of each experiment's difference from the baseline."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rollgrad.comparison import Comparison, Outcome, chance_note, compare, read_outcome
from rollgrad.errors import UserError, brief
from rollgrad.report.runs import Experiment, Run
from rollgrad.storage.logs import read_run_file
from rollgrad.storage.sweep_baseline import read_baseline

_MAX_LISTED = 12


@dataclass(frozen=True)
class Differences:
    baseline: int  # its place among the experiments, which are also the keys of `arms`
    arms: dict[int, Comparison]
    notes: list[str]


def find_differences(experiments: Sequence[Experiment], given: Sequence[Path], named: str | Path | None) -> Differences:
    """`named` is the baseline's label, or the name or folder of one of its runs. By default it is the sweep's own."""
    baseline = _default_baseline(experiments, given) if named is None else _named_baseline(experiments, str(named))
    outcomes = [[_outcome(run) for run in each.runs if _has_finished(run)] for each in experiments]
    arms = {place: compare(arm, outcomes[baseline]) for place, arm in enumerate(outcomes) if place != baseline}
    notes = [chance_note([*arms.values()])]
    if unfinished := sum(len(each.runs) for each in experiments) - sum(map(len, outcomes)):
        notes.append(f"{unfinished:,} run(s) have not finished, and are left out.")
    return Differences(baseline, arms, [*filter(None, notes)])


def _default_baseline(experiments: Sequence[Experiment], given: Sequence[Path]) -> int:
    places = (_place_of(experiments, folder) for folder in read_baseline(given[0]))
    return next((place for place in places if place is not None), 0)


def _named_baseline(experiments: Sequence[Experiment], named: str) -> int:
    for place, experiment in enumerate(experiments):
        if named in (experiment.label, *(run.name for run in experiment.runs)):
            return place
    if (found := _place_of(experiments, Path(named))) is None:
        labels = ", ".join(each.label for each in experiments[:_MAX_LISTED]) + ", ..." * (
            len(experiments) > _MAX_LISTED
        )
        raise UserError(f"--baseline: {brief(named)} is none of the runs. Give a run's folder, or one of: {labels}.")
    return found


def _place_of(experiments: Sequence[Experiment], folder: Path) -> int | None:
    real = None if "\0" in str(folder) else Path(os.path.realpath(folder))
    return next((place for place, each in enumerate(experiments) if real in [run.folder for run in each.runs]), None)


def _outcome(run: Run) -> Outcome:
    return read_outcome(run.folder, run.config, run.metrics, run.evaluations)


def _has_finished(run: Run) -> bool:
    """run.json knows of a run that a callback ended. Another program's run has none, and its logs must do."""
    if "finished" in (marks := read_run_file(run.folder)):
        return bool(run.metrics) and marks["finished"] == run.last_step
    return run.last_step >= (run.config.steps if "steps" in run.settings else 1)
