"""Reads rows from JSON and JSON Lines, whichever of the two a file turns out to hold."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rollgrad.data.columns import find_column
from rollgrad.data.limits import MAX_JSON_FILE, MAX_ROW
from rollgrad.errors import UserError
from rollgrad.text_files import JSON, json_lines, json_problem, read_lines

_NEXT = re.compile(r"\S|\Z")


def json_rows(path: Path, key: str, needed: Sequence[str], encoding: str | None) -> Iterator[tuple[int | None, Any]]:
    """Each row, with its line where it has one to itself."""
    if path.suffix.strip().lower() != ".json":
        lines = (line.strip() for _, line in read_lines(path, key, encoding=encoding, limit=MAX_ROW))
        first = next(filter(None, lines), "")
        if first != "{" and not re.match(r"\[\s*(\{|$)", first):
            yield from json_lines(path, key, encoding=encoding, limit=MAX_ROW)
            return
    if path.stat().st_size > MAX_JSON_FILE:
        raise UserError(f"{key}: {path} is over the limit of {MAX_JSON_FILE:,} bytes for JSON. Use JSON Lines.")
    text = io.StringIO()
    text.writelines(line for _, line in read_lines(path, key, encoding=encoding, limit=MAX_JSON_FILE))
    try:
        for value in _values(text.getvalue()):
            yield from ((None, row) for row in _unwrapped(value, needed))
    except (ValueError, RecursionError) as error:
        line = f" line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise UserError(f"{key}: {path}{line} {json_problem(error)}.") from None


def _values(text: str) -> Iterator[Any]:
    """The text's values, with a list's items parsed one by one so that they are never all in memory."""

    def skip_space(at: int) -> int:
        return next(_NEXT.finditer(text, at)).start()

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
