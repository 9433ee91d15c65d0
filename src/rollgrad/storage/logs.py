"""Reads a run's JSON Lines files, which may be growing, cut short, damaged or from another version."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

from rollgrad.errors import UserError

Row = dict[str, Any]

_LARGEST = 1e100  # so that sums and squares stay finite


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """A file that is not there reads as empty."""
    try:
        with path.open("rb") if path.is_file() else BytesIO() as file:
            yield file
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None


def parse_row(line: bytes) -> Row | None:
    """None unless it is an object with a whole `step`."""
    try:
        row = json.loads(line.decode("utf-8-sig", errors="replace"))
    except (ValueError, RecursionError):
        return None
    step = number(row.get("step")) if isinstance(row, dict) else None
    return None if step is None or step < 0 or step != int(step) else row | {"step": int(step)}


def read_rows(path: Path) -> tuple[list[Row], int]:
    """The rows by step, the later of any two for a step, and the number of lines that are damaged."""
    rows, damaged = {}, 0
    with opened(path) as file:
        for line in file:
            if row := parse_row(line):
                rows[row["step"]] = row
            elif line.strip() and line.endswith(b"\n"):  # half a last line is a run that is still writing
                damaged += 1
    return [rows[step] for step in sorted(rows)], damaged


def number(value: Any) -> float | None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return value if is_number and abs(value) < _LARGEST else None


def numbers(row: Row) -> dict[str, float]:
    return {key: value for key, value in row.items() if number(value) is not None}
