"""Reads text and JSON Lines files line by line, compressed or not, with errors that name the line."""

import bz2
import gzip
import io
import json
import lzma
import math
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rollgrad.errors import UserError, brief, first_line

MAX_LINE = 512 * 2**20  # characters; a rollouts line with supports can take tens of millions
_UNDECODED = re.compile("[\udc80-\udcff]")


def _open_zstd(file: Any) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


COMPRESSIONS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


@contextmanager
def open_bytes(path: Path, key: str) -> Iterator[io.BufferedReader]:
    """Opens a file, and decompresses it if its suffix says so. `key` is the configuration key that errors point at."""
    suffix = path.suffix.strip().lower()
    try:
        with path.open("rb") as file:
            if suffix not in COMPRESSIONS:
                yield file
                return
            with io.BufferedReader(COMPRESSIONS[suffix](file)) as decompressed:
                yield decompressed
    except FileNotFoundError:
        raise UserError(f"{key}: there is no file {path}.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if reason := getattr(error, "strerror", None):
            reason = "it is a folder. Name a file" if path.is_dir() else reason
            raise UserError(f"{key}: cannot read {path}: {reason}.") from None
        raise UserError(
            f"{key}: {path} is cut short, damaged or not compressed ({first_line(error)}). Copy it again, or if it is "
            f"not compressed, remove {suffix} from its name."
        ) from None


def read_lines(
    path: Path, key: str, *, encoding: str | None = None, limit: int = MAX_LINE, total: float = math.inf
) -> Iterator[tuple[int, str]]:
    r"""Yields each line with its number, from 1. A line keeps its ending, which is always "\n".

    `key` is the configuration key that errors point at. `encoding` replaces UTF-8, or a guessed byte order.
    `limit` is the most characters in a line, and `total` in the whole text.
    """
    size = 0
    try:
        with open_bytes(path, key) as raw:
            detected = json.detect_encoding(raw.peek(4)[:4])
            named_order = encoding and encoding.lower().endswith(("le", "be")) and detected.endswith(("le", "be"))
            encoding = encoding if encoding and (named_order or detected == "utf-8") else detected.removesuffix("-sig")
            # Undecodable bytes are let through and looked for, because a decoding error does not know its line.
            with io.TextIOWrapper(raw, encoding, errors="surrogateescape") as text:
                for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
                    if len(line) > limit:
                        raise UserError(f"{key}: {path} line {number} is over the limit of {limit:,} characters.")
                    if (size := size + len(line)) > total:
                        raise UserError(f"{key}: {path} is over the limit of {total:,} characters.")
                    if "\0" in line:
                        raise UserError(f"{key}: {path} line {number} holds binary data. Save it as UTF-8 text.")
                    if not line.isascii() and _UNDECODED.search(line):
                        option = ", or set data.encoding (cp1252 is usual on Windows)" * key.startswith("data.")
                        raise UserError(f"{key}: {path} line {number} is not {encoding}. Save it as UTF-8{option}.")
                    yield number, line.removeprefix("\ufeff")  # a BOM, on any line: files get joined with `cat`
    except UnicodeError:
        raise UserError(f"{key}: {path} is not valid {encoding}. Save it as UTF-8.") from None


def json_lines(
    path: Path, key: str, *, encoding: str | None = None, limit: int = MAX_LINE, total: float = math.inf
) -> Iterator[tuple[int, dict[str, Any]]]:
    """The object on each line that is not blank, with the line's number."""
    for number, line in read_lines(path, key, encoding=encoding, limit=limit, total=total):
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
    """Describes an error of the `JSON` decoder, worded to follow "line 3"."""
    if isinstance(error, json.JSONDecodeError):
        return f"is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return "is nested too deeply" if isinstance(error, RecursionError) else f"cannot be read ({error})"


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        repeated = next(name for (name, _), first in zip(pairs, [*found, None], strict=False) if name != first)
        raise ValueError(f"the key {brief(repeated)} comes twice")
    return found


JSON = json.JSONDecoder(object_pairs_hook=_reject_duplicate_keys)
