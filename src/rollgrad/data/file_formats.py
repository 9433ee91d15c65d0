"""Reads rows from JSON, JSON Lines, CSV, TSV and Parquet files. To add a format, add its reader to `READERS`."""

import csv
import io
import json
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from rollgrad.data.columns import find_column, missing_column, normalize_name
from rollgrad.data.image_column import COLUMNS as IMAGE_COLUMNS
from rollgrad.errors import UserError, brief, first_line
from rollgrad.text_files import COMPRESSIONS, JSON, json_lines, json_problem, open_bytes, read_lines

RawRows = Iterator[tuple[int | None, Any]]  # each row's line in its file, if it has one, and the unchecked row

# Guesses, set well above real prompt sets. docs/data.md states them.
MAX_ROW = 64 * 2**20  # characters of a line or cell, and bytes of a stored row
MAX_FILE = 32 * 2**30  # bytes, after decompression
MAX_JSON_FILE = 2**30  # bytes; unlike the other formats, its text is held in memory
_HEADER_WITHIN = 50  # lines

_NOT_SPACE = re.compile(r"\S|\Z")
ANY_COLUMN = ""  # among the `needed` columns, it says that a file may also lack them


def file_rows(path: Path, key: str, needed: Sequence[str], encoding: str | None) -> RawRows:
    """Reads a file by its suffix. `key` is the config key for errors, and `needed` the prompt's columns."""
    if not path.is_file():
        problem = f"is a folder. Name the files in it, as in {path / '*.parquet'}" if path.is_dir() else "is no file"
        raise UserError(f"{key}: {path} {problem}.")
    _check_size(path.stat().st_size, path, key)
    if reader := READERS.get(_format(path)):
        return reader(path, key, needed, encoding)
    raise UserError(f"{key}: the name of {path} shows no format that can be read. Save it as {FORMAT_NAMES}.")


def _format(path: Path) -> str:
    """The suffix before that of any compression."""
    suffix = path.suffix.strip().lower()
    return Path(path.stem).suffix.lower() if suffix in COMPRESSIONS else suffix


def _check_size(size: int, path: Path, key: str) -> None:
    if size > MAX_FILE:
        raise UserError(f"{key}: {path} is over the limit of {MAX_FILE:,} bytes. Split it into several files.")


@contextmanager
def _seekable(path: Path, key: str) -> Iterator[IO[bytes]]:
    """A Parquet file is read from its end, so a compressed one is first decompressed to a temporary file."""
    with path.open("rb") as file:
        # pandas' `rows.parquet.gzip` is plain Parquet, whose columns are compressed.
        if path.suffix.strip().lower() not in COMPRESSIONS or file.peek(4).startswith(b"PAR1"):
            yield file
            return
    with tempfile.TemporaryFile() as copy:
        with open_bytes(path, key) as decompressed:
            while copy.write(decompressed.read(2**20)):
                _check_size(copy.tell(), path, key)
        yield copy


def _parquet_rows(path: Path, key: str, needed: Sequence[str], encoding: str | None) -> RawRows:
    import pyarrow
    import pyarrow.parquet

    try:
        with _seekable(path, key) as raw, pyarrow.parquet.ParquetFile(raw, pre_buffer=False) as file:
            _refuse_repeated(file.schema_arrow.names, f"{key}: {path}")
            has_images = any(find_column(name, file.schema_arrow.names) for name in IMAGE_COLUMNS)
            for batch in file.iter_batches(batch_size=16 if has_images else 1024):
                yield from ((None, row) for row in batch.to_pylist(maps_as_pydicts="strict"))
    except UserError:
        raise
    except (pyarrow.ArrowException, OSError, KeyError, ValueError) as error:
        raise UserError(f"{key}: cannot read {path} as Parquet: {first_line(error)}") from None


def _refuse_repeated(names: Sequence[str], where: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UserError(f"{where} has two columns called {repeated[0]}. Rename one.")


def _json_rows(path: Path, key: str, needed: Sequence[str], encoding: str | None) -> RawRows:
    """Reads JSON or JSON Lines, whichever the file holds."""
    if _format(path) != ".json":
        lines = (line.strip() for _, line in read_lines(path, key, encoding=encoding, limit=MAX_ROW))
        first = next(filter(None, lines), "")
        if first != "{" and not re.match(r"\[\s*(\{|$)", first):
            yield from json_lines(path, key, encoding=encoding, limit=MAX_ROW, total=MAX_FILE)
            return
    size, text = path.stat().st_size, io.StringIO()
    for _, content in read_lines(path, key, encoding=encoding, limit=MAX_JSON_FILE) if size <= MAX_JSON_FILE else ():
        text.write(content)
        if (size := text.tell()) > MAX_JSON_FILE:
            break
    if size > MAX_JSON_FILE:
        raise UserError(f"{key}: {path} is over the limit of {MAX_JSON_FILE:,} bytes for JSON. Use JSON Lines.")
    try:
        for value in _json_values(text.getvalue()):
            yield from ((None, row) for row in _unwrapped(value, needed))
    except (ValueError, RecursionError) as error:
        line = f" line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise UserError(f"{key}: {path}{line} {json_problem(error)}.") from None


def _json_values(text: str) -> Iterator[Any]:
    """The text's values, with an array's items decoded one by one. `json.loads` takes up to 4x the memory."""

    def skip_space(at: int) -> int:
        return next(_NOT_SPACE.finditer(text, at)).start()

    at = 0
    while (at := skip_space(at)) < len(text):
        if text[at] != "[":
            value, at = JSON.raw_decode(text, at)
            yield value
            continue
        at = skip_space(at + 1)
        while not text.startswith("]", at):
            value, at = JSON.raw_decode(text, at)
            yield value
            if text.startswith(",", at := skip_space(at)):
                at = skip_space(at + 1)
            elif not text.startswith("]", at):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
        at += 1


def _unwrapped(value: Any, needed: Sequence[str]) -> list[Any]:
    """The rows of a wrapper such as {"version": 1, "data": [...]}. Any other value is itself a row."""

    def is_row(item: Any) -> bool:
        return isinstance(item, dict) and find_column(needed[0], item) is not None

    if isinstance(value, dict) and not is_row(value):
        lists = [item for item in value.values() if isinstance(item, list) and item and is_row(item[0])]
        if len(lists) > 1:
            raise ValueError("it has several lists of rows: put each in a file of its own")
        if lists:
            return lists[0]
    return [value]


@dataclass(frozen=True)
class _CsvHeader:
    line: int  # where it starts
    separator: str
    cells: list[str]

    @property
    def width(self) -> int:
        return sum(map(bool, _column_names(self.cells)))


def _csv_rows(path: Path, key: str, needed: Sequence[str], encoding: str | None) -> RawRows:
    """Reads CSV or TSV as spreadsheets save it. The header is the row that names a `needed` column."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    lines = (line for _, line in read_lines(path, key, encoding=encoding, limit=MAX_ROW, total=MAX_FILE))
    top = list(islice(lines, _HEADER_WITHIN))
    header = _find_header(top, "\t,;|" if _format(path) == ".tsv" else ",;\t|", needed, f"{key}: {path}")
    if header is None:
        return
    names = _column_names(header.cells)
    _refuse_repeated(names, f"{key}: {path} line {header.line}")
    # A space after the separator is layout only where the header has it too; elsewhere it is part of the text.
    spaced = len(names) > 1 and not header.cells[0].startswith(" ") and all(c[:1] == " " for c in header.cells[1:])
    reader = csv.reader(
        chain(top[header.line - 1 :], lines), delimiter=header.separator, skipinitialspace=spaced, strict=True
    )
    line = header.line
    try:
        for cells in reader:
            filled = _column_names(cells)
            if filled and filled != names:  # neither blank nor the header, which joined files repeat
                if not len(filled) <= len(names) <= len(cells):
                    fix = "Put quotes around a cell that holds it." if len(cells) > len(names) else "Fill or remove it."
                    raise UserError(
                        f"{key}: {path} line {line} has {len(cells)} cell(s) and the header has {len(names)}, with "
                        f"{header.separator!r} as the separator: {brief(cells)}. {fix}"
                    )
                yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}
            line = header.line + reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{key}: {path} line {line} has a quote that is not closed where its cell ends ({error}). "
            'Put quotes around the whole cell, and write each quote inside it as "".'
        ) from None


def _find_header(top: list[str], separators: str, needed: Sequence[str], where: str) -> _CsvHeader | None:
    candidates = []
    for start in range(len(top)):
        for separator in separators:
            with suppress(csv.Error):
                candidates.append(_CsvHeader(start + 1, separator, next(csv.reader(top[start:], delimiter=separator))))
    candidates = [
        header for header in candidates if any(name.strip(separators) for name in _column_names(header.cells))
    ]
    if not candidates:
        return None
    wanted = {normalize_name(name) for name in needed if name != ANY_COLUMN}
    if named := [
        header for header in candidates if wanted & {normalize_name(c.strip().strip('"')) for c in header.cells}
    ]:
        first = max((header for header in named if header.line == named[0].line), key=lambda header: header.width)
        # A lone "Prompt" above a wider header is a title.
        wider = [header for header in named if header.width > 1 and header.line <= first.line + 3]
        return wider[0] if first.width == 1 and wider else first
    # The first line that is as wide as the one below it, since a title may come first.
    widths = {(header.line, header.separator): header.width for header in candidates}
    even = [h for h in candidates if 1 < h.width == widths.get((h.line + 1, h.separator))]
    likeliest = max(candidates[: len(separators)], key=lambda header: header.width)
    likeliest = even[0] if likeliest.width == 1 and even else likeliest
    if ANY_COLUMN in needed:
        return likeliest
    raise UserError(f"{where}: {missing_column(needed[0], _column_names(likeliest.cells))}")


def _column_names(cells: list[str]) -> list[str]:
    """The cells as column names, without the empty ones at the end."""
    names = [cell.strip().lower() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


# A reader takes the arguments of `file_rows`, and yields `RawRows`.
READERS: dict[str, Callable[[Path, str, Sequence[str], str | None], RawRows]] = {
    ".jsonl": _json_rows,
    ".ndjson": _json_rows,
    ".json": _json_rows,
    ".csv": _csv_rows,
    ".tsv": _csv_rows,
    ".parquet": _parquet_rows,
}
FORMAT_NAMES = ".jsonl, .json, .csv, .tsv or .parquet"  # for messages
