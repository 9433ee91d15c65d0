"""The names of a run's files, and the reading and rewinding of its JSON Lines logs, which may be damaged."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

from rollgrad.errors import UserError

METRICS, EVALUATIONS, ROLLOUTS, SAMPLES = LOGS = ("metrics.jsonl", "eval.jsonl", "rollouts.jsonl", "samples.jsonl")
CONFIG_FILE, RUN_FILE, EVALUATION_SAMPLES = "config.yaml", "run.json", "eval_samples"
SWEEP_SUMMARY, SWEEP_DIFFERENCES = "summary.csv", "differences.csv"

Row = dict[str, Any]

_MAX_MAGNITUDE = 1e100  # so that sums and squares stay finite
_WHOLE_LINE = re.compile(rb'\{"step": (\d{1,18}),[^\0]*\}\n')


def evaluation_samples(run: Path, step: int) -> Path:
    return run / EVALUATION_SAMPLES / f"step-{step:06}.jsonl"


def names_checkpoint(name: Any) -> bool:
    """Whether it is a path such as RUN/checkpoints/step-000050. `best` and `last` may stand for the last part."""
    path = Path(name) if isinstance(name, str) else Path()
    return path.parent.name == "checkpoints" and os.path.isfile(path.parent.parent / RUN_FILE)  # noqa: PTH113, never raises


@contextmanager
def open_or_empty(path: Path) -> Iterator[BinaryIO]:
    """Opens a file for binary reading. A missing file reads as empty."""
    try:
        with path.open("rb") if path.is_file() else BytesIO() as file:
            yield file
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None


def read_run_file(folder: Path) -> Row:
    """run.json, for a reader that can do without it: empty if it is missing or damaged."""
    with open_or_empty(folder / RUN_FILE) as file:
        try:
            return dict(json.load(file))
        except (ValueError, RecursionError, TypeError):
            return {}


def read_log(path: Path, *, strict: bool = False) -> tuple[list[Row], int]:
    """The rows in file order, and the number of damaged lines. A half-written last line is neither.

    `strict`, for resuming, raises at a damaged line.
    """
    rows, damaged = [], 0
    with open_or_empty(path) as file:
        for number, line in enumerate(file, 1):
            if row := parse_row(line):
                rows.append(row)
            elif line.strip() and line.endswith(b"\n"):
                if strict:
                    raise UserError(f"{path} is damaged at line {number}. Mend or remove that line.")
                damaged += 1
    return rows, damaged


def rewind_log(path: Path, step: int) -> list[int]:
    """Cuts a log off after the lines of `step`. Returns the numbers of the damaged lines among those that stay.

    It goes by the lines' steps, not by a size noted earlier, as the user may have mended or removed a line since.
    """
    end, damaged, is_ended = 0, [], True
    with path.open("r+b") as file:
        for number, line in enumerate(file, 1):
            # A rollouts file takes gigabytes, so a line that looks whole is not parsed.
            row = {"step": int(whole[1])} if (whole := _WHOLE_LINE.fullmatch(line)) else parse_row(line)
            if row["step"] > step if row else not line.endswith(b"\n"):
                break
            damaged += [number] if not row and line.strip() else []
            end, is_ended = end + len(line), line.endswith(b"\n")
        file.seek(end)
        file.truncate()
        file.write(b"" if is_ended else b"\n")
    return damaged


def parse_row(line: bytes) -> Row | None:
    """Parses a line that any program may have written. None unless it is an object with an integer `step`."""
    try:
        row = json.loads(line.decode("utf-8-sig", errors="replace"))
    except (ValueError, RecursionError):
        return None
    step = as_number(row.get("step")) if isinstance(row, dict) else None
    return None if step is None or step < 0 or step != int(step) else row | {"step": int(step)}


def as_number(value: Any) -> float | None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return value if is_number and abs(value) < _MAX_MAGNITUDE else None


def scalars(row: Row) -> dict[str, float]:
    return {key: value for key, value in row.items() if as_number(value) is not None}
