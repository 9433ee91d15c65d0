"""Reads each run's log with the rules that warn in training, and gathers what they find by kind."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rollgrad.monitoring.diagnostics import TITLES, WINDOW, Diagnostic, Diagnostics
from rollgrad.report.runs import Run


@dataclass(frozen=True)
class Case:
    run: str
    finding: Diagnostic  # as it was worded at its first step
    steps: list[int]  # at which it held; none for a note
    over: bool  # the run has gone on for some time without it


@dataclass(frozen=True)
class DiagnosticGroup:
    title: str
    cases: list[Case]

    @property
    def level(self) -> str:
        return "note" if not self.cases[0].steps else "over" if all(case.over for case in self.cases) else "warning"


def verdicts(runs: Sequence[Run]) -> list[DiagnosticGroup]:
    """What still holds comes first."""
    cases = sorted((case for run in runs for case in _cases(run)), key=lambda case: case.over)
    found = [
        DiagnosticGroup(title, [case for case in cases if case.finding.kind == kind]) for kind, title in TITLES.items()
    ]
    return sorted(
        (each for each in found if each.cases), key=lambda each: ("warning", "over", "note").index(each.level)
    )


def _cases(run: Run) -> Iterator[Case]:
    rules = Diagnostics(run.config, run.config.model.dtype)
    found: dict[str, tuple[Diagnostic, list[int]]] = {}
    for row in run.metrics:
        for finding in rules.at(row):
            found.setdefault(finding.kind, (finding, []))[1].append(int(row["step"]))
    for kind, (finding, steps) in found.items():
        # A reward that has varied once has varied. The others may come back at the next step.
        yield Case(run.name, finding, steps, over=run.last_step - steps[-1] >= (1 if kind == "flat" else WINDOW))
    if note := rules.note():
        yield Case(run.name, note, [], over=False)
