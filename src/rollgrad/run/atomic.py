"""Writes that a crash or a full disk cannot leave half done: write aside, sync, rename."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a place to write a file or folder, which takes the place of `path` once it is whole and on disk."""
    aside, old = path.with_name(f".{path.name}.partial"), path.with_name(f".{path.name}.old")
    remove(aside)
    try:
        yield aside
        for written in (*aside.rglob("*"), aside):
            _sync(written)
    except BaseException:
        remove(aside)
        raise
    if path.is_dir():  # a folder cannot be renamed over another
        remove(old)
        path.rename(old)
    aside.replace(path)
    _sync(path.parent)
    remove(old)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
