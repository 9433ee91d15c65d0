"""Finds the run folders to report on, and reads each one's config and logs, however damaged."""

import copy
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollgrad.config import Config
from rollgrad.config.saving import flatten
from rollgrad.config.yaml_text import parse_yaml
from rollgrad.errors import UserError, printable
from rollgrad.storage.logs import CONFIG_FILE, EVALUATIONS, METRICS, RUN_FILE, Row, open_or_empty, read_log, scalars

Series = dict[int, float]  # by step, in order

_MINIMAL_CONFIG = {"model": {"name": "unknown"}}


@dataclass(frozen=True)
class Run:
    """What the report has read from one run's folder."""

    name: str
    folder: Path
    settings: dict[str, str]  # as text, by dotted key, without `out`; empty where there is no config.yaml
    config: Config
    metrics: list[dict[str, float]]
    evaluations: list[Row]
    caveats: list[str]  # what could not be read

    @property
    def last_step(self) -> int:
        return int(self.metrics[-1]["step"]) if self.metrics else 0

    def train_series(self, key: str) -> Series:
        return {int(row["step"]): row[key] for row in self.metrics if key in row}

    def eval_series(self, key: str) -> Series:
        return {row["step"]: row[key] for row in self.evaluations if key in scalars(row)}


def read_run(name: str, folder: Path) -> Run:
    stored, logs, caveats = _read_config(folder / CONFIG_FILE), {}, []
    for log in (METRICS, EVALUATIONS):
        rows, damaged = read_log(folder / log)
        by_step = {row["step"]: row for row in rows}  # of two rows for a step, the later one
        logs[log] = [by_step[step] for step in sorted(by_step)]
        if damaged:
            lines = "1 line that is" if damaged == 1 else f"{damaged:,} lines that are"
            caveats.append(f"{log} has {lines} damaged or without a step, and left out.")
    if not logs[METRICS]:
        caveats.append("No step has been logged yet.")
    elif not stored:
        caveats.append(f"{CONFIG_FILE} is missing or damaged, so the diagnostics assume the default settings.")
    flat = flatten(stored) if stored else {}
    settings = {printable(key): _text(value) for key, value in flat.items() if key != "out"}
    metrics = [scalars(row) for row in logs[METRICS]]
    return Run(name, folder, settings, _lenient_config(stored), metrics, logs[EVALUATIONS], caveats)


def is_run(folder: Path) -> bool:
    """A run that has just started has only run.json, and another program's run only metrics.jsonl."""
    return any(os.path.isfile(folder / name) for name in (METRICS, RUN_FILE))  # noqa: PTH113, never raises


def find_runs(given: Sequence[Path]) -> dict[str, Path]:
    """The runs in or under these folders, by a unique name."""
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
            fix = f"Name its folder, {path.parent}." if is_run(path.parent) else "Name a run's folder."
            raise UserError(f"{path} is a file. {fix}")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    runs = [path] if is_run(path) else sorted(_runs_under(path), key=_in_natural_order)
    if not runs:
        raise UserError(
            f"{path} holds no run: there is no {METRICS} in it or under it. Name the `out` of a run or a sweep."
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
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def _names(folders: Sequence[Path]) -> list[str]:
    """The folders' names, with as many parents as it takes to tell them apart."""
    depths = [1] * len(folders)
    for _ in range(max(len(folder.parts) for folder in folders)):
        names = [Path(*folder.parts[-depth:]).as_posix() for folder, depth in zip(folders, depths, strict=True)]
        counts = Counter(names)
        depths = [depth + (counts[name] > 1) for depth, name in zip(depths, names, strict=True)]
    return [printable(name) + f" ({index + 1})" * (counts[name] > 1) for index, name in enumerate(names)]


def _read_config(path: Path) -> dict[str, Any]:
    """The file's keys: none if it is missing or damaged."""
    with open_or_empty(path) as file:
        text = file.read().decode("utf-8-sig", errors="replace")
    try:
        stored = json.loads(json.dumps(parse_yaml(text, str(path)), default=str, skipkeys=True))
    except UserError:
        return {}
    return stored if isinstance(stored, dict) else {}


def _lenient_config(stored: Mapping[str, Any]) -> Config:
    """Validates a stored config, with defaults for unknown or invalid keys. Nothing that a key names is loaded."""
    data = copy.deepcopy(dict(stored))
    if isinstance(data.get("model"), dict):
        data["model"] |= _MINIMAL_CONFIG["model"]
    while True:
        try:
            return Config.model_validate(_MINIMAL_CONFIG | data)
        except ValidationError as error:
            if not _drop(data, error.errors()[0]["loc"]):
                return Config.model_validate(_MINIMAL_CONFIG)


def _drop(data: Any, path: Sequence[str | int]) -> bool:
    """Removes the deepest key on the way to `path`, if there is one."""
    if not (path and isinstance(data, dict) and path[0] in data):
        return False
    if not _drop(data[path[0]], path[1:]):
        del data[path[0]]
    return True


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)  # 1.0 and 1 are the same setting
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
