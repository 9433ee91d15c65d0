"""Reads CSV and TSV files as spreadsheets save them."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from rollgrad.data.columns import plain_name
from rollgrad.data.limits import MAX_ROW
from rollgrad.data.prompt_format import missing_column
from rollgrad.errors import UserError, brief
from rollgrad.text_files import read_lines

HEADER_WITHIN = 50  # lines


@dataclass(frozen=True)
class _Header:
    line: int  # its first
    separator: str
    cells: list[str]

    @property
    def width(self) -> int:
        return sum(map(bool, _names(self.cells)))


def table_rows(
    path: Path, key: str, needed: Sequence[str], encoding: str | None
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row with the number of its first line. The header is the row that names a `needed` column."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    lines = (line for _, line in read_lines(path, key, encoding=encoding, limit=MAX_ROW))
    top = list(islice(lines, HEADER_WITHIN))
    header = _find_header(top, "\t,;|" if path.suffix.strip().lower() == ".tsv" else ",;\t|", needed, key)
    if header is None:
        return
    names = _names(header.cells)
    if repeated := [name for place, name in enumerate(names) if name and name in names[:place]]:
        raise UserError(f"{key}: {path} line {header.line} has two columns called {repeated[0]}. Rename one.")
    # A space after the separator is layout only where the header has it too; elsewhere it is part of the text.
    spaced = len(names) > 1 and not header.cells[0].startswith(" ") and all(c[:1] == " " for c in header.cells[1:])
    reader = csv.reader(
        chain(top[header.line - 1 :], lines), delimiter=header.separator, skipinitialspace=spaced, strict=True
    )
    line = header.line
    try:
        for cells in reader:
            filled = _names(cells)
            if filled and filled != names:  # neither blank nor the header, which joined files repeat
                if not len(filled) <= len(names) <= len(cells):
                    cure = (
                        "Put quotes around a cell that holds it." if len(cells) > len(names) else "Fill or remove it."
                    )
                    raise UserError(
                        f"{key}: {path} line {line} has {len(cells)} cell(s) and the header has {len(names)}, with "
                        f"{header.separator!r} as the separator: {brief(cells)}. {cure}"
                    )
                yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}
            line = header.line + reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{key}: {path} line {line} has a quote that is not closed where its cell ends ({error}). "
            'Put quotes around the whole cell, and write each quote inside it as "".'
        ) from None


def _find_header(top: list[str], separators: str, needed: Sequence[str], key: str) -> _Header | None:
    candidates = []
    for start in range(len(top)):
        for separator in separators:
            with suppress(csv.Error):
                candidates.append(_Header(start + 1, separator, next(csv.reader(top[start:], delimiter=separator))))
    candidates = [header for header in candidates if any(name.strip(separators) for name in _names(header.cells))]
    if not candidates:
        return None
    wanted = set(map(plain_name, needed))
    if named := [header for header in candidates if wanted & {plain_name(c.strip().strip('"')) for c in header.cells}]:
        first = max((header for header in named if header.line == named[0].line), key=lambda header: header.width)
        # A lone "Prompt" above a wider header is a title.
        wider = [header for header in named if header.width > 1 and header.line <= first.line + 3]
        return wider[0] if first.width == 1 and wider else first
    # The first line that is as wide as the one below it, since a title may come first.
    widths = {(header.line, header.separator): header.width for header in candidates}
    even = [h for h in candidates if 1 < h.width == widths.get((h.line + 1, h.separator))]
    likeliest = max(candidates[: len(separators)], key=lambda header: header.width)
    likeliest = even[0] if likeliest.width == 1 and even else likeliest
    raise UserError(f"{key}: {missing_column(needed[0], _names(likeliest.cells))}")


def _names(cells: list[str]) -> list[str]:
    """The cells as column names, without the empty ones at the end."""
    names = [cell.strip().lower() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names
