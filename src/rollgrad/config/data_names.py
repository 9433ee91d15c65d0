"""What a name under `data.train` or `data.eval` refers to on disk: a file, a glob, or a slice of one."""

# ruff: noqa: PTH110, PTH111, PTH112, PTH207 (pathlib raises on a name that is too long, and on ~unknown)

import glob
import os
import re
from pathlib import Path
from typing import Any

from rollgrad.text_files import COMPRESSIONS

_SLICE = re.compile(r"\[[^\[\]:]*:[^\[\]]*\]\Z")
# With formats that cannot be read, whose files are then refused and not taken for something else.
_SUFFIX = re.compile(
    rf"\.(jsonl?|ndjson|[ct]sv|parquet|txt|xlsx?|zip|arrow|ya?ml|pkl|{'|'.join(x[1:] for x in COMPRESSIONS)})\s*\Z",
    re.IGNORECASE,
)
_MAX_PATH = 4096


class FileList(list[str]):
    """A list that is known to hold names of files, and not prompts."""


def split_slice(name: str) -> tuple[str, str]:
    """Splits `rows.jsonl[:100]` into `rows.jsonl` and `[:100]`, unless a file has that very name."""
    found = _SLICE.search(name)
    return (name[: found.start()], found[0]) if found and not os.path.exists(name) else (name, "")


def file_pattern(name: str) -> str:
    """The name without its slice. As in `datasets`, a file's rows are also its split `train`."""
    pattern = os.path.expanduser(split_slice(name)[0])
    return pattern.removesuffix(":train") if pattern.endswith(":train") and not os.path.exists(pattern) else pattern


def has_file_suffix(name: str) -> bool:
    return _SUFFIX.search(file_pattern(name)) is not None


def has_wildcard(name: str) -> bool:
    return any(mark in name for mark in "*?[")


def is_file_name(text: str) -> bool:
    """Whether a string can only be a data file's name, whether or not the file exists."""
    return len(text) < _MAX_PATH and "." in text and _is_bare_path(text) and has_file_suffix(text)


def matching_files(pattern: str) -> list[Path] | None:
    """The files that a glob matches, sorted by path. None if it is no glob.

    What exists is taken literally, so a file or a parent folder may have brackets in its name.
    """
    if not has_wildcard(pattern) or os.path.exists(pattern):
        return None
    path = Path(pattern)
    root = next((parent for parent in path.parents if os.path.isdir(parent)), Path())
    if not has_wildcard(rest := str(path.relative_to(root))):
        return None
    found = (root / name for name in sorted(glob.glob(rest, root_dir=root, recursive=True)))
    # A folder such as part.parquet is kept, to be refused: its rows were meant.
    return [file for file in found if not file.is_dir() or _SUFFIX.search(file.name)]


def names_files(value: Any, folder: Path) -> bool:
    """Whether a value is a list of files. One name that is clearly a file's decides it, as others may be misspelt."""
    if not isinstance(value, list | tuple) or not all(isinstance(item, str | os.PathLike) for item in value):
        return False
    if isinstance(value, FileList) or any(isinstance(item, os.PathLike) for item in value):
        return True
    if not all(len(name) < _MAX_PATH and (_is_bare_path(name) or has_file_suffix(name)) for name in value):
        return False
    paths = [name for name in value if "." in name or "/" in name]
    if len(paths) == len(value) and any(map(is_file_name, paths)):
        return True
    patterns = (file_pattern(str(folder / os.path.expanduser(name))) for name in paths if re.search(r"[^\W\d]", name))
    return any(os.path.exists(pattern) or matching_files(pattern) for pattern in patterns)


def _is_bare_path(text: str) -> bool:
    """Tells `my.csv` and `./my rows.csv` from the prompt `Summarise my.csv`."""
    return len(text.split(maxsplit=1)) == 1 or (text.startswith(("/", "./", "../", "~/")) and "\n" not in text)
