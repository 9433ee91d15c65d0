"""Each arm's difference from the sweep's baseline, which is its first: as a table, and as a CSV file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rollgrad.comparison import Comparison, chance_note, compare
from rollgrad.sweep.summary import Experiment
from rollgrad.sweep.tables import aligned, one_line, write_csv


@dataclass(frozen=True)
class Differences:
    baseline: Experiment
    arms: list[tuple[Experiment, Comparison]]

    @classmethod
    def among(cls, experiments: Sequence[Experiment]) -> Self:
        baseline, *others = experiments
        return cls(baseline, [(arm, compare(arm.outcomes, baseline.outcomes)) for arm in others])

    def lines(self) -> Iterator[str]:
        yield f"Differences from the baseline, {_label(self.baseline)}:"
        for arm, comparison in self.arms:
            yield f"\n{_label(arm)}: {' '.join([comparison.summary, *comparison.notes])}"
            rows = [["", name, *each.as_text(), each.verdict] for name, each in comparison.differences.items()]
            yield from aligned([["", "", "difference", "95% interval", ""], *rows]) if rows else ()
        if note := chance_note([comparison for _, comparison in self.arms]):
            yield f"\nNote: {note}"

    def write(self, path: Path) -> None:
        keys = [choice.key for choice in self.baseline.choices]
        header = [*keys, "baseline", "measure", "difference", "low", "high", "verdict", "seeds", "prompts"]
        rows = (
            [
                *(choice.cell for choice in arm.choices),
                *(_label(self.baseline), name, each.mean, *(each.interval or (None, None))),
                *(each.verdict, each.seeds, each.prompts),
            ]
            for arm, comparison in self.arms
            for name, each in comparison.differences.items()
        )
        write_csv([header, *rows], path)


def _label(experiment: Experiment) -> str:
    return one_line(" ".join(f"{choice.key}={choice.label}" for choice in experiment.choices))
