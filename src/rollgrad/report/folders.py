"""Finds the runs that the given folders stand for, and names each by its folder."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from rollgrad.errors import UserError, printable


def is_run(folder: Path) -> bool:
    """A run that has just started has only the second of these, and another program's only the first."""
    return any(os.path.isfile(folder / name) for name in ("metrics.jsonl", "run.json"))  # noqa: PTH113, never raises


def find_runs(given: Sequence[Path]) -> dict[str, Path]:
    if not given:
        raise UserError("There is no run to report on. Name a run's folder, such as runs/quickstart.")
    found: dict[str, Path] = {}
    for path in given:
        for folder in _runs_at(path):
            # Not resolved, so that a link keeps the name that the user gave it.
            found.setdefault(os.path.realpath(folder), Path(os.path.normpath(folder.absolute())))
    return dict(zip(_names(list(found.values())), map(Path, found), strict=True))


def _runs_at(path: Path) -> list[Path]:
    try:
        if not path.exists():
            raise UserError(f"{path} does not exist. Name a run's folder: the `out` of its configuration.")
        if not path.is_dir():
            cure = f"Name its folder, {path.parent}." if is_run(path.parent) else "Name a run's folder."
            raise UserError(f"{path} is a file. {cure}")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    runs = [path] if is_run(path) else sorted(_runs_under(path), key=_in_natural_order)
    if not runs:
        raise UserError(
            f"{path} holds no run: there is no metrics.jsonl in it or under it. Name the `out` of a run or a sweep."
        )
    return runs


def _runs_under(path: Path) -> Iterator[Path]:
    for parent, children, _ in os.walk(path):
        visible = [name for name in children if not name.startswith(".")]
        runs = {name for name in visible if is_run(Path(parent, name))}
        children[:] = [name for name in visible if name not in runs]
        yield from (Path(parent, name) for name in runs)


def _in_natural_order(path: Path) -> list[str | float]:
    """seed=2 comes before seed=10, and lr=3e-06 before lr=1e-05."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?)", str(path))
    return [float(part) if place % 2 else part for place, part in enumerate(parts)]


def _names(folders: Sequence[Path]) -> list[str]:
    """With as many parents as it takes to tell them apart."""
    depths = [1] * len(folders)
    for _ in range(max(len(folder.parts) for folder in folders)):
        names = [Path(*folder.parts[-depth:]).as_posix() for folder, depth in zip(folders, depths, strict=True)]
        counts = Counter(names)
        depths = [depth + (counts[name] > 1) for depth, name in zip(depths, names, strict=True)]
    return [printable(name) + f" ({place + 1})" * (counts[name] > 1) for place, name in enumerate(names)]
