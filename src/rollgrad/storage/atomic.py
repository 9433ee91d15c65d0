"""Atomic writes: write to a temporary path, sync, then rename. A crash or a full disk leaves the old version whole."""

import errno
import operator
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollgrad.errors import UserCodeError, UserError

if TYPE_CHECKING:  # it imports torch, which the report does without
    from rollgrad.parallel import Mesh

_DISK_ERRORS = {code for code, name in errno.errorcode.items() if name in ("ENOSPC", "EDQUOT", "EFBIG", "EROFS", "EIO")}


@contextmanager
def replacing(path: Path, mesh: "Mesh | None" = None, *, concurrent: bool = False) -> Iterator[Path]:
    """Yields a temporary path for a file or folder, which replaces `path` once it is complete and on disk.

    With a mesh, all its ranks enter and may write. `concurrent` is for a path that other programs may be replacing.
    """
    temporary = path.with_name(f".{os.getpid() if concurrent else path.name}.partial")
    on_rank_zero: Callable[..., Any] = mesh.on_rank_zero if mesh else operator.call
    barrier = mesh.barrier if mesh else lambda: None
    on_rank_zero(lambda: remove(temporary))
    try:
        with writing(path):
            yield temporary
            barrier()
            for written in (*temporary.rglob("*"), temporary):
                _sync(written)
    except BaseException:
        if not mesh or mesh.world.size == 1:  # otherwise others may still be writing, and the next save removes it
            remove(temporary)
        raise
    barrier()
    on_rank_zero(lambda: _swap(temporary, path))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a disk's failure, such as being full, into an OSError that names `path`. A failed write names no file."""
    try:
        yield
    except (UserError, UserCodeError):
        raise
    except Exception as error:
        # safetensors and tokenizers raise exceptions of their own, which end with Rust's text for the OS error.
        in_rust = re.search(r"\(os error (\d+)\)|Os \{ code: (\d+)", str(error))
        code = int(in_rust[1] or in_rust[2]) if in_rust else getattr(error, "errno", None)
        if code and (in_rust or code in _DISK_ERRORS):
            raise OSError(code, os.strerror(code), str(path)) from error
        raise


def _swap(temporary: Path, path: Path) -> None:
    old = path.with_name(f".{path.name}.old")
    if path.is_dir():  # a folder cannot be renamed over another
        remove(old)
        path.rename(old)
    temporary.replace(path)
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
