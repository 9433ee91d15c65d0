"""Means and spreads over seeds, as a table and as a CSV file."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from rich.cells import cell_len

from rollgrad.errors import printable
from rollgrad.storage.atomic import replacing
from rollgrad.storage.run_folder import EVALUATIONS, METRICS, RunFolder
from rollgrad.sweep.axes import Choice
from rollgrad.sweep.plan import Combination

Measures = dict[str, float]


@dataclass(frozen=True)
class Group:
    """The runs that differ only in their seed."""

    choices: tuple[Choice, ...]
    planned: int
    finished: list[Measures]

    def spread(self, measure: str) -> tuple[float | None, float | None]:
        """The mean and the standard deviation (n - 1)."""
        values = [run[measure] for run in self.finished if measure in run]
        return fmean(values) if values else None, stdev(values) if len(values) > 1 else None


def measure(path: Path) -> Measures:
    """Of a finished run: its last step, its last evaluation, and the time of all its steps."""
    folder = RunFolder(path)
    steps, evaluations = folder.rows(METRICS), folder.rows(EVALUATIONS)
    last, evaluation = (rows[-1] if rows else {} for rows in (steps, evaluations))
    found = {
        "reward": last.get("reward/mean"),
        "entropy": last.get("entropy"),
        **{key: value for key, value in evaluation.items() if key.startswith("pass@")},
        "seconds": sum(row["time/step"] for row in steps) if steps else None,
    }
    return {key: value for key, value in found.items() if value is not None}


def group_by_seed(combinations: Sequence[Combination], finished: Mapping[str, Measures]) -> list[Group]:
    members: dict[tuple[int, ...], list[Combination]] = {}
    for one in combinations:
        members.setdefault(tuple(map(id, _but_seed(one))), []).append(one)
    return [
        Group(_but_seed(some[0]), len(some), [finished[one.name] for one in some if one.name in finished])
        for some in members.values()
    ]


def format_table(groups: Sequence[Group]) -> str:
    """Padded by hand, since Rich would fit it to 80 columns in a pipe."""
    measures = _measures(groups)
    rows = [[*(choice.key for choice in groups[0].choices), "seeds", *measures]]
    for group in groups:
        labels = [printable(choice.label).replace("\n", "\\n").replace("\t", "\\t") for choice in group.choices]
        seeds = str(len(group.finished)) + f" of {group.planned}" * (len(group.finished) < group.planned)
        rows.append([*labels, seeds, *(_cell(*group.spread(name), name) for name in measures)])
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    padded = ([cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)] for row in rows)
    return "\n".join("  ".join(row).rstrip() for row in padded)


def write_csv(groups: Sequence[Group], path: Path) -> None:
    measures = _measures(groups)
    statistics = [f"{name}/{kind}" for name in measures for kind in ("mean", "std")]
    with replacing(path) as aside, aside.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow([*(_inert(choice.key) for choice in groups[0].choices), "seeds", "unfinished", *statistics])
        for group in groups:
            counts = len(group.finished), group.planned - len(group.finished)
            numbers = [number for name in measures for number in group.spread(name)]
            writer.writerow([*map(_csv_value, group.choices), *counts, *numbers])


def _but_seed(one: Combination) -> tuple[Choice, ...]:
    return tuple(choice for choice in one.choices if choice.key != "seed")


def _measures(groups: Sequence[Group]) -> list[str]:
    passes = {key for group in groups for run in group.finished for key in run if key.startswith("pass@")}
    return ["reward", "entropy", *sorted(passes, key=lambda key: (len(key), key)), "seconds"]


def _cell(mean: float | None, deviation: float | None, measure: str) -> str:
    digits = 1 if measure == "seconds" else 3
    return " ± ".join(f"{number:.{digits}f}" for number in (mean, deviation) if number is not None) or "-"


def _csv_value(choice: Choice) -> Any:
    return choice.value if type(choice.value) in (int, float) else _inert(choice.label)


def _inert(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return "'" * (text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\n"))) + printable(text)
