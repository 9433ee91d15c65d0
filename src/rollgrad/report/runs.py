"""Finds and reads the runs to report on, however damaged their files, and gathers their seeds into experiments."""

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
from rollgrad.monitoring.diagnostics import Occurrence, diagnose, read_changes
from rollgrad.monitoring.diagnostics.reward_terms import RewardTerm, reward_terms
from rollgrad.monitoring.diagnostics.trend import measured
from rollgrad.storage.logs import CONFIG_FILE, EVALUATIONS, METRICS, RUN_FILE, Row, open_or_empty, read_log, scalars

Series = dict[int, float]  # by step, in order

_MINIMAL_CONFIG = {"model": {"name": "unknown"}}
_SEED = re.compile(r"(^|[+,_\-/ .]+)(seed[=_\- ]?|s)[0-9]+(?![^+,_\-/ .])", re.IGNORECASE)
_MAX_LABEL = 60  # characters, for a label that is made of settings


@dataclass(frozen=True)
class Run:
    """What the report has read from one run's folder."""

    name: str
    folder: Path
    settings: dict[str, str]  # as text, by dotted key, without `out`; empty where there is no config.yaml
    config: Config
    metrics: list[dict[str, float]]
    evaluations: list[Row]
    rewards: list[RewardTerm]
    diagnostics: list[Occurrence]
    changes: list[str]  # a sentence for each setting that changed when it resumed
    caveats: list[str]  # what could not be read

    @property
    def last_step(self) -> int:
        return int(self.metrics[-1]["step"]) if self.metrics else 0

    def train_series(self, key: str) -> Series:
        return {int(row["step"]): row[key] for row in self.metrics if key in row}

    def eval_series(self, key: str) -> Series:
        return {row["step"]: row[key] for row in self.evaluations if key in scalars(row)}


@dataclass(frozen=True)
class Experiment:
    """The runs that differ only in their seed. It is one line in the charts."""

    label: str
    settings: dict[str, str]  # `seed` lists those of all its runs
    runs: list[Run]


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
    config, metrics, evaluations = _lenient_config(stored), logs[METRICS], logs[EVALUATIONS]
    rewards = reward_terms(config, dict.fromkeys(key for row in metrics for key in row))
    changes = read_changes(folder)
    found, described = diagnose(config, metrics, evaluations, changes), [*map(_describe_change, changes)]
    return Run(
        name, folder, settings, config, [*map(measured, metrics)], evaluations, rewards, found, described, caveats
    )


def _describe_change(change: Row) -> str:
    before, after = (_text(change.get(side))[:_MAX_LABEL] for side in ("before", "after"))
    values = "" if change["key"].startswith("the code of ") else f" from {before} to {after}"  # those are digests
    return f"After step {change['step']}, {printable(change['key'])} changed{values}."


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


def find_experiments(runs: Sequence[Run]) -> list[Experiment]:
    members: list[list[Run]] = []
    for run in runs:
        if others := next((others for others in members if _is_another_seed(run, others)), None):
            others.append(run)
        else:
            members.append([run])
    keys = differing_keys([_without_seed(each[0]) for each in members])
    labels = [_label(each, keys) for each in members]
    counts = Counter(labels)
    return [
        Experiment(label if counts[label] == 1 else _first_and_rest(each), _settings(each), each)
        for label, each in zip(labels, members, strict=True)
    ]


def _is_another_seed(run: Run, runs: Sequence[Run]) -> bool:
    """The same seed twice is a comparison of something that the configuration does not hold, such as code."""
    seeds = [each.settings.get("seed") for each in (run, *runs)]
    return None not in seeds and seeds[0] not in seeds[1:] and _without_seed(run) == _without_seed(runs[0])


def _settings(runs: Sequence[Run]) -> dict[str, str]:
    seeds = [run.settings["seed"] for run in runs if "seed" in run.settings]
    return runs[0].settings | ({"seed": ", ".join(seeds)} if seeds else {})


def _without_seed(run: Run) -> dict[str, str]:
    return {key: value for key, value in run.settings.items() if key != "seed"}


def _label(runs: Sequence[Run], differing: Sequence[str]) -> str:
    if len(runs) == 1:
        return runs[0].name
    stems = {_SEED.sub("", run.name).strip("+,_-/ .") for run in runs}
    if len(stems) == 1 and (stem := stems.pop()):
        return stem
    settings = ", ".join(f"{key}={runs[0].settings[key]}" for key in differing if key in runs[0].settings)
    return settings if 0 < len(settings) <= _MAX_LABEL else _first_and_rest(runs)


def _first_and_rest(runs: Sequence[Run]) -> str:
    return runs[0].name + f" and {len(runs) - 1} more" * (len(runs) > 1)


def differing_keys(settings: Sequence[Mapping[str, str]]) -> list[str]:
    """The keys whose values differ. A section that is off in some runs is shown by the keys under it."""
    known = [each for each in settings if each]
    keys = list(dict.fromkeys(key for each in known for key in each))
    differing = [key for key in keys if len({each.get(key) for each in known}) > 1]
    return [key for key in differing if any(each.get(key) not in (None, "null", "{}") for each in known)]
