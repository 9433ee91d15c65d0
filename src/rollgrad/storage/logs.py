"""The names of a run's files, and the reader of its JSON Lines logs, which may be growing or damaged."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

from rollgrad.errors import UserError

METRICS, EVALUATIONS, ROLLOUTS, SAMPLES = LOGS = ("metrics.jsonl", "eval.jsonl", "rollouts.jsonl", "samples.jsonl")
CONFIG_FILE, RUN_FILE, SWEEP_SUMMARY = "config.yaml", "run.json", "summary.csv"

Row = dict[str, Any]

_MAX_MAGNITUDE = 1e100  # so that sums and squares stay finite


@contextmanager
def open_or_empty(path: Path) -> Iterator[BinaryIO]:
    """Opens a file for binary reading. A missing file reads as empty."""
    try:
        with path.open("rb") if path.is_file() else BytesIO() as file:
            yield file
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None


def read_log(path: Path, *, strict: bool = False) -> tuple[list[Row], int]:
    """The rows in file order, and the number of damaged lines. A half-written last line is neither.

    `strict`, for resuming, takes each complete line as it is and raises at a damaged one. Otherwise see `parse_row`.
    """
    rows, damaged = [], 0
    with open_or_empty(path) as file:
        for line in filter(bytes.strip, file):
            if strict and line.endswith(b"\n"):
                try:
                    rows.append(json.loads(line.decode()))
                except ValueError:
                    raise UserError(f"{path} is damaged. Mend or remove its bad line.") from None
            elif not strict and (row := parse_row(line)):
                rows.append(row)
            else:
                damaged += line.endswith(b"\n")
    return rows, damaged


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
