"""Reads text files as people save them, a line at a time."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollgrad.errors import UserError, brief

MAX_LINE = 512 * 2**20  # characters; a rollouts line with supports can take tens of millions
# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_UNDECODED = re.compile("[\udc80-\udcff]")


def read_lines(
    path: Path, key: str, *, encoding: str | None = None, limit: int = MAX_LINE
) -> Iterator[tuple[int, str]]:
    r"""Each line with its number, from 1. A line keeps its ending, which is always "\n".

    `key` is the configuration key that errors point at. `encoding` is for a file that does not show its own.
    """
    try:
        with path.open("rb") as raw:
            encoding = _encoding_shown(raw.peek(4)[:4]) or encoding or "utf-8"
            # Undecodable bytes are let through and looked for, because a decoding error does not know its line.
            with io.TextIOWrapper(raw, encoding, errors="surrogateescape") as text:
                for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
                    if len(line) > limit:
                        raise UserError(f"{key}: {path} line {number} is over the limit of {limit:,} characters.")
                    if "\0" in line:
                        raise UserError(f"{key}: {path} line {number} holds binary data. Save it as UTF-8 text.")
                    if not line.isascii() and _UNDECODED.search(line):
                        option = ", or set data.encoding (cp1252 is usual on Windows)" * key.startswith("data.")
                        raise UserError(f"{key}: {path} line {number} is not {encoding}. Save it as UTF-8{option}.")
                    yield number, line.removeprefix("\ufeff")  # on any line: files get joined with `cat`
    except FileNotFoundError:
        raise UserError(f"{key}: there is no file {path}.") from None
    except OSError as error:
        reason = "it is a folder. Name a file" if path.is_dir() else error.strerror
        raise UserError(f"{key}: cannot read {path}: {reason}.") from None
    except UnicodeError:
        raise UserError(f"{key}: {path} is not valid {encoding}. Save it as UTF-8.") from None


def json_lines(
    path: Path, key: str, *, encoding: str | None = None, limit: int = MAX_LINE
) -> Iterator[tuple[int, dict[str, Any]]]:
    """The object on each line that is not blank, with the line's number."""
    for number, line in read_lines(path, key, encoding=encoding, limit=limit):
        if not (line := line.strip()):
            continue
        try:
            value = JSON.decode(line)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{key}: {path} line {number} {json_problem(error)}. Write one object a line.") from None
        if not isinstance(value, dict):
            raise UserError(f"{key}: {path} line {number} holds {brief(value)}. Write one {{...}} object a line.")
        yield number, value


def json_problem(error: Exception) -> str:
    """What a failure of `JSON` means, worded to follow "line 3"."""
    if isinstance(error, json.JSONDecodeError):
        return f"is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return "is nested too deeply" if isinstance(error, RecursionError) else f"cannot be read ({error})"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        repeated = next(name for (name, _), first in zip(pairs, [*found, None], strict=False) if name != first)
        raise ValueError(f"the key {brief(repeated)} comes twice")
    return found


JSON = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _encoding_shown(start: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    # UTF-16 with no mark shows in the zero half of each ASCII character.
    zeros = tuple(byte == 0 for byte in start)
    return "utf-16-le" if zeros == (False, True) * 2 else "utf-16-be" if zeros == (True, False) * 2 else None
