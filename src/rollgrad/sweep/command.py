"""`rollgrad sweep`, from its arguments to its exit status."""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from rollgrad.errors import UserError, printable
from rollgrad.run.signals import on_stop_signal
from rollgrad.storage.logs import SWEEP_DIFFERENCES, SWEEP_SUMMARY
from rollgrad.storage.sweep_baseline import write_baseline
from rollgrad.sweep.differences import Differences
from rollgrad.sweep.plan import assign_folders, is_finished, plan
from rollgrad.sweep.summary import Results, find_experiments, format_table, read_results, write_summary
from rollgrad.sweep.worker import start_method, train_in_worker


def run_sweep(source: str, overrides: Sequence[str]) -> int:
    """Runs the sweep. Returns 0 if every run has finished, 1 if some failed, and 128 + its number after a signal."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError(
            "A sweep cannot run under torchrun, which ends all ranks when one run fails. Start it without, or call "
            "`torchrun ... -m rollgrad train` once for each run."
        )
    method = start_method()
    out, combinations = plan(source, overrides)
    combinations = assign_folders(combinations, out)
    failed = {run.name: run.problem for run in combinations if not run.config}
    finished: dict[str, Results] = {}
    for name, problem in failed.items():
        _print(f"{name} cannot run: {problem}")
    signals: list[int] = []
    with on_stop_signal(signals.append):
        for number, run in enumerate(combinations, 1):
            if not run.config:
                continue
            heading = f"Run {number} of {len(combinations)}: {run.name}"
            if is_finished(run.config):
                _print(f"{heading} has finished before.")
            elif not signals:
                _print(f"\n{heading}")
                reason = train_in_worker(run.config, method, signals)
                if not signals and not is_finished(run.config):
                    failed[run.name] = reason
                    _print(f"{heading} failed: {reason}")
            if is_finished(run.config):
                try:
                    finished[run.name] = read_results(out / run.name)
                except UserError as error:
                    failed[run.name] = str(error)

    experiments = find_experiments(combinations, finished)
    differences = Differences.among(experiments)
    write_summary(experiments, table := out / SWEEP_SUMMARY)
    differences.write(out / SWEEP_DIFFERENCES)
    write_baseline(out, [run.name for run in differences.baseline.finished])
    _print(f"\n{format_table(experiments)}\n")
    if differences.arms and finished:
        _print("\n".join(differences.lines()) + "\n")
    for name, reason in failed.items():
        _print(f"Failed: {name}: {' '.join(reason.split())}")
    _print(f"{len(finished)} of {len(combinations)} runs have finished. The table is in {_relative(table)}")
    if finished:
        _print(f"To compare the runs: rollgrad report {shlex.quote(_relative(out))}")
    if signals:
        _print("The sweep was stopped. The same command resumes it.")
        return 128 + signals[0]
    return int(bool(failed))


def _relative(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _print(text: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # which may lack the table's ±
    print(printable(text).encode(encoding, "replace").decode(encoding), flush=True)
