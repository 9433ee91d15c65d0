"""Switches for the fast paths. Each has a plain twin with the same result, so they belong to a machine, not a run."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Literal, get_args

from rollgrad.errors import UserError

log = logging.getLogger(__name__)

FastPath = Literal[
    "tiled_head",
    "packing",
    "fused_layers",
    "cpu_kernels",
    "triton",
    "flash_attention",
    "flash_linear_attention",
    "cuda_graphs",
]
FAST_PATHS: tuple[FastPath, ...] = get_args(FastPath)
VARIABLE = "ROLLGRAD_DISABLE"  # names the paths to turn off, with commas between them

# A kernel that is chosen call by call adds its path here when it runs, for `rollgrad check --gradient` to report.
used: set[FastPath] = set()


def check_switches() -> None:
    """Raises for an unknown name. Call it at start-up: a probe would take the error for a path that does not work."""
    _turned_off()


def log_switches() -> None:
    """A forgotten variable would slow runs down unseen."""
    if names := _turned_off():
        log.info("%s turns off: %s.", VARIABLE, ", ".join(sorted(names)))


def is_enabled(path: FastPath) -> bool:
    return path not in _turned_off()


@contextmanager
def disabled(*paths: FastPath) -> Iterator[None]:
    """Turns paths off in all threads. A model keeps the paths that its probe chose, so build it inside the block."""
    added = set(paths) - _turned_off()
    _turned_off().update(added)
    try:
        yield
    finally:
        _turned_off().difference_update(added)


@cache
def _turned_off() -> set[str]:
    names = set(os.environ.get(VARIABLE, "").replace(",", " ").split())
    if unknown := names.difference(FAST_PATHS):
        raise UserError(f"{VARIABLE}: there is no fast path {min(unknown)!r}. Choose from: {', '.join(FAST_PATHS)}.")
    return names
