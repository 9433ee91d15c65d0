"""Writes a sweep's tables, for the terminal and as CSV files. Their text stays text in both."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rich.cells import cell_len

from rollgrad.errors import printable
from rollgrad.storage.atomic import replacing


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """The lines are padded by hand: Rich would fit them to 80 columns in a pipe."""
    cells = [[*map(one_line, row)] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)).rstrip()


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def write_csv(rows: Iterable[Sequence[object]], path: Path) -> None:
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8", errors="replace", newline="") as file:
        escaped = ([_escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(escaped)


def _escape_formula(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return "'" * (text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\n"))) + printable(text)
