"""`rollgrad sweep`, from its arguments to its exit status."""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from rollgrad.errors import UserError, printable
from rollgrad.sweep.plan import plan
from rollgrad.sweep.processes import noted_signals, start_method, train_apart


def run_sweep(source: str, overrides: Sequence[str]) -> int:
    """Returns 0 when every run has finished, 1 when some have failed, and 128 plus its number after a signal."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError(
            "A sweep cannot run under torchrun, which ends all ranks when one run fails. Start it without, or call "
            "`torchrun ... -m rollgrad train` once for each run."
        )
    method = start_method()
    out, combinations = plan(source, overrides)
    # These import torch, which a mistake in the arguments should not wait for.
    from rollgrad.sweep.folders import is_finished, place
    from rollgrad.sweep.summary import Measures, format_table, group_by_seed, measure, write_csv

    combinations = place(combinations, out)
    failed = {one.name: one.problem for one in combinations if not one.config}
    finished: dict[str, Measures] = {}
    for name, problem in failed.items():
        _say(f"{name} cannot run: {problem}")
    with noted_signals() as signals:
        for number, one in enumerate(combinations, 1):
            if not one.config:
                continue
            heading = f"Run {number} of {len(combinations)}: {one.name}"
            if is_finished(one.config):
                _say(f"{heading} has finished before.")
            elif not signals:
                _say(f"\n{heading}")
                reason = train_apart(one.config, method, signals)
                if not signals and not is_finished(one.config):
                    failed[one.name] = reason
                    _say(f"{heading} failed: {reason}")
            if is_finished(one.config):
                try:
                    finished[one.name] = measure(out / one.name)
                except UserError as error:
                    failed[one.name] = str(error)

    groups = group_by_seed(combinations, finished)
    write_csv(groups, out / "summary.csv")
    _say(f"\n{format_table(groups)}\n")
    for name, reason in failed.items():
        _say(f"Failed: {name}: {' '.join(reason.split())}")
    _say(f"{len(finished)} of {len(combinations)} runs have finished. The table is in {_near(out / 'summary.csv')}")
    if finished:
        _say(f"To compare the runs: rollgrad report {shlex.quote(_near(out))}")
    if signals:
        _say("The sweep was stopped. The same command resumes it.")
        return 128 + signals[0]
    return int(bool(failed))


def _near(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _say(text: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # which may lack the table's ±
    print(printable(text).encode(encoding, "replace").decode(encoding), flush=True)
