"""Writes that a crash or a full disk cannot leave half done: write aside, sync, rename."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollgrad.parallel import Mesh


@contextmanager
def replacing(path: Path, mesh: Mesh | None = None) -> Iterator[Path]:
    """Yields a place to write a file or folder, which takes the place of `path` once it is whole and on disk.

    With a mesh, all its ranks enter and may write.
    """
    mesh, aside = mesh or Mesh(), path.with_name(f".{path.name}.partial")
    mesh.on_rank_zero(lambda: remove(aside))
    try:
        yield aside
        mesh.barrier()
        for written in (*aside.rglob("*"), aside):
            _sync(written)
    except BaseException:
        if mesh.world.size == 1:  # otherwise others may still be writing, and the next save removes it
            remove(aside)
        raise
    mesh.barrier()
    mesh.on_rank_zero(lambda: _swap(aside, path))


def _swap(aside: Path, path: Path) -> None:
    old = path.with_name(f".{path.name}.old")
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
