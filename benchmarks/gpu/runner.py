"""Runs stages one after another, each in a process with a time limit. It needs only the standard library."""

import faulthandler
import json
import logging
import os
import signal
import subprocess
import sys
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import IO, Any, Literal

RESULTS, LOG = "results.jsonl", "log.txt"
# A warning from one of these means a fallback, a retry or a skipped update, so the figures are not the fast paths'.
_WATCHED_LOGGERS = ("rollgrad.models", "rollgrad.head", "rollgrad.engines", "rollgrad.learner")

Row = dict[str, Any]


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: float  # its share of the time
    function: str  # `module:function`, which takes a `Session`
    needs: str = ""  # an optional package, without which it is skipped
    may_warn: bool = False  # otherwise, a fast path's warning is a failure


@dataclass(frozen=True)
class Session:
    """What a stage is given: where to put its rows, and a folder that all stages share."""

    stage: str
    results: Path
    scratch: Path
    tiny: bool

    def record(self, case: str, status: Literal["ok", "failed", "skipped"] = "ok", **figures: Any) -> None:
        with self.results.open("a") as file:
            file.write(json.dumps({"stage": self.stage, "case": case, "status": status, **figures}) + "\n")

    def has(self, package: str, case: str) -> bool:
        """Whether an optional package is there. If not, the case is recorded as skipped."""
        if not (found := find_spec(package) is not None):
            self.record(case, "skipped", reason=f"{package} is not installed")
        return found

    @contextmanager
    def attempt(self, case: str) -> Iterator[None]:
        """Records an exception as the case's failure, and goes on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.record(case, "failed", reason=f"{type(error).__name__}: {error}"[:400])


def run_stages(stages: Sequence[Stage], deadline: float, out: Path, scratch: Path, tiny: bool) -> list[Row]:
    """Shares the time until `deadline` among the stages. What one leaves unused goes to those after it."""
    out.mkdir(parents=True, exist_ok=True)
    sessions = [Session(stage.name, out.resolve() / RESULTS, scratch, tiny) for stage in stages]
    rows: list[Row] = []
    with (out / LOG).open("a") as log, (out / RESULTS).open("a+") as results, ExitStack() as cleanup:
        upcoming = _start(stages[0], sessions[0], log, cleanup)
        for index, (stage, session) in enumerate(zip(stages, sessions, strict=True)):
            process, start = upcoming, time.time()
            if index + 1 < len(stages):  # it imports torch and transformers meanwhile, and then waits for its turn
                upcoming = _start(stages[index + 1], sessions[index + 1], log, cleanup)
            limit = (deadline - start) * stage.seconds / sum(later.seconds for later in stages[index:])
            print(f"\n=== {stage.name}", file=log, flush=True)
            try:
                process.communicate(f"{start + limit}\n", timeout=limit)
                problem = process.returncode and f"its process ended with status {process.returncode}"
            except subprocess.TimeoutExpired:
                problem = f"stopped at its limit of {limit:.0f} s"
            _kill(process)
            if problem:
                session.record("stage", "failed", reason=problem)
            rows += (new := [json.loads(line) for line in results.readlines()])
            print(f"\n{stage.name}: {time.time() - start:.0f} of {limit:.0f} s", flush=True)
            for row in new:
                print(f"  {_describe(row)}", flush=True)
    return rows


def summarize(rows: Sequence[Row]) -> str:
    counts = ", ".join(f"{count} {status}" for status, count in Counter(row["status"] for row in rows).items())
    failures = [f"  {row['stage']}: {_describe(row)}"[:240] for row in rows if row["status"] == "failed"]
    return "\n".join([f"Rows: {counts}.", *failures])


def _describe(row: Row) -> str:
    def shown(value: Any) -> str:
        return (f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}") if isinstance(value, float) else str(value)

    figures = [f"{name} {shown(value)}" for name, value in row.items() if name not in ("stage", "case", "status")]
    return f"{row['status']:<8}{row['case']}: {', '.join(figures)}"


def _start(stage: Stage, session: Session, log: IO[str], cleanup: ExitStack) -> subprocess.Popen[str]:
    arguments = [json.dumps(asdict(stage)), session.results, session.scratch, "tiny" * session.tiny]
    command = [sys.executable, "-u", "-m", __name__, *arguments]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, text=True, process_group=0)
    cleanup.callback(lambda: process.returncode is None and _kill(process))
    return process


def _kill(process: subprocess.Popen[str]) -> None:
    """Ends its whole group: a worker that lived on would keep memory on the GPU."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class _FailOnWarning(logging.Handler):
    def __init__(self, session: Session) -> None:
        super().__init__(logging.WARNING)
        self.session = session

    def emit(self, record: logging.LogRecord) -> None:
        self.session.record("warning", "failed", reason=record.getMessage())


def _run_here(stage_json: str, results: str, scratch: str, tiny: str) -> None:
    """The stage's own process. It writes no row before its turn, which comes as a line that holds its deadline."""
    faulthandler.enable()
    stage = Stage(**json.loads(stage_json))
    function = resolve_name(stage.function)
    if not (deadline := sys.stdin.readline()):  # the runner is gone
        return
    faulthandler.dump_traceback_later(max(float(deadline) - time.time() - 1, 0.1))  # the log then shows where it was
    session = Session(stage.name, Path(results), Path(scratch), bool(tiny))
    if stage.needs and not session.has(stage.needs, "stage"):
        return
    for name in () if stage.may_warn else _WATCHED_LOGGERS:
        logging.getLogger(name).addHandler(_FailOnWarning(session))
    with session.attempt("stage"):
        function(session)


if __name__ == "__main__":
    _run_here(*sys.argv[1:])
