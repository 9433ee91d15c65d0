"""Expands `key=a,b,c` overrides into a grid of runs, each with its checked config and its folder."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rollgrad.config import Config, RawConfig, parse_override
from rollgrad.config.saving import SECRET, config_to_dict, flatten, without_secrets
from rollgrad.config.yaml_text import parse_yaml
from rollgrad.errors import UserError, brief
from rollgrad.monitoring.trackers import check_trackers
from rollgrad.preflight.checks import check_for_training
from rollgrad.recipes import configure
from rollgrad.storage.logs import CONFIG_FILE, RUN_FILE

_MAX_RUNS = 10_000
_MAX_VALUE, _MAX_NAME = 40, 150
# No capitals, as some file systems ignore case; no last dot, which Windows drops.
_SAFE = re.compile(r"[a-z0-9_.-]*[a-z0-9_-]|\{\}")


@dataclass(frozen=True)
class Choice:
    """One value of one key."""

    key: str
    value: Any  # as it was typed: its paths are not yet absolute
    raw: RawConfig

    @property
    def label(self) -> str:
        """The value as text without its secrets, for names and tables."""
        value = without_secrets(json.loads(json.dumps(self.value, default=str)), self.key.rpartition(".")[2])
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Combination:
    """One run of the sweep."""

    choices: tuple[Choice, ...]  # of the keys that have several values
    name: str  # of its folder
    config: Config | None  # None if it cannot run, and `problem` says why
    problem: str = ""


def plan(source: str, overrides: Sequence[str]) -> tuple[Path, list[Combination]]:
    """Returns the sweep's folder and its combinations, whose `out` is that folder until `assign_folders`."""
    axes = parse_axes(overrides)
    if (count := math.prod(map(len, axes))) > _MAX_RUNS:
        raise UserError(f"That is {count:,} runs, and a sweep takes {_MAX_RUNS:,}. Give fewer values.")
    combinations = []
    for choices in itertools.product(*axes):
        swept = tuple(choice for choice, axis in zip(choices, axes, strict=True) if len(axis) > 1)
        try:
            config = configure(source, [choice.raw for choice in choices])
            check_for_training(config)
            check_trackers(config.log)
            combinations.append(Combination(swept, folder_name(swept), config))
        except UserError as error:
            combinations.append(Combination(swept, folder_name(swept), None, str(error)))
    _refuse_if_none_can_run(combinations)
    _refuse_repeats(combinations)
    return next(Path(run.config.out) for run in combinations if run.config), combinations


def _refuse_if_none_can_run(combinations: Sequence[Combination]) -> None:
    if not any(run.config for run in combinations):
        first, alike = combinations[0], len({run.problem for run in combinations}) == 1
        raise UserError(first.problem if alike else f"No combination can run. For {first.name}:\n{first.problem}")


def _refuse_repeats(combinations: Sequence[Combination]) -> None:
    seen: dict[str, Combination] = {}
    for run in combinations:
        if run.config and (earlier := seen.setdefault(repr(run.config), run)) is not run:
            key = next(ours.key for ours, theirs in zip(run.choices, earlier.choices, strict=True) if ours != theirs)
            raise UserError(
                f"{earlier.name} and {run.name} are the same run: two values of {key} mean the same, or a later key "
                "overrides them. Remove one."
            )


def parse_axes(overrides: Sequence[str]) -> list[list[Choice]]:
    """One list for each override, in their order. A fixed key has one choice."""
    axes: list[list[Choice]] = []
    for override in overrides:
        axis = _axis(override)
        key = axis[0].key
        if any(len(earlier) > 1 and earlier[0].key == key for earlier in axes):
            raise UserError(f"{key} comes twice. Give all its values at once, as in {key}=a,b,c.")
        if key == "out" and len(axis) > 1:
            raise UserError("out is the one folder that holds the sweep's runs. If its name has a comma, quote it.")
        axes.append(axis)
    return axes


def _axis(override: str) -> list[Choice]:
    key, _, text = override.partition("=")
    key, items = key.strip(), split_values(text)
    if len(items) == 1 or not key:
        return [Choice(key, text, parse_override(override))]
    axis: list[Choice] = []
    for item in items:
        if not item:
            raise UserError(f"{brief(override)} has an empty value. Remove its comma, or write null.")
        raw, value = parse_override(f"{key}={item}"), parse_yaml(item, f"The value of {key}")
        if any(choice.raw == raw for choice in axis):
            raise UserError(f"{key} has the value {brief(item)} twice. Remove one.")
        is_folder = isinstance(value, int | float) and all(isinstance(leaf, str) for leaf in flatten(raw).values())
        axis.append(Choice(key, item if is_folder else value, raw))
    return axis


def split_values(text: str) -> list[str]:
    """Splits at the commas that are outside YAML's brackets, braces and quotes."""
    items, start, depth, quote, before, escaped = [], 0, 0, "", ",", False
    for index, char in enumerate(text):
        if escaped:
            escaped = False
        elif quote:
            escaped = (quote, char) == ('"', "\\") or (quote == "'" and text.startswith("''", index))
            quote = "" if char == quote and not escaped else quote
        elif char in "'\"" and before in ",[{:":  # elsewhere it is part of a word, as in don't
            quote = char
        elif char in "[{":
            depth += 1
        elif char in "]}":
            depth = max(depth - 1, 0)
        elif char == "," and not depth:
            items.append(text[start:index].strip())
            start = index + 1
        before = before if char.isspace() else char
    return [*items, text[start:].strip()]


def folder_name(choices: Sequence[Choice]) -> str:
    """A name such as `algorithm=dapo+update.lr=1e-05+seed=0`, which depends on this combination alone.

    It has no comma, which would split the path when it is a value in another sweep.
    """
    ordered = sorted(choices, key=lambda choice: (choice.key == "seed", choice.key))
    name = "+".join(f"{_slug(choice.key)}={_value_name(choice)}" for choice in ordered) or "run"
    if len(name) <= _MAX_NAME:
        return name
    half = (_MAX_NAME - 10) // 2
    return f"{name[:half]}~{_digest(name)}~{name[-half:]}"


def _value_name(choice: Choice) -> str:
    label = choice.label
    if len(label) <= _MAX_VALUE and _SAFE.fullmatch(label) and _reads_as(label, choice.value):
        return label
    slug = _slug(label)
    is_path = isinstance(choice.value, str) and "/" in label  # whose end says the most
    return f"{(slug[-_MAX_VALUE:] if is_path else slug[:_MAX_VALUE]).strip('-.')}~{_digest(choice.value)}"


def _reads_as(label: str, value: Any) -> bool:
    """Tells the text `1` from the number."""
    try:
        return bool(parse_yaml(label, "") == value)
    except UserError:
        return False


def _slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.]+", "-", text).strip("-")


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:8]


def assign_folders(combinations: Sequence[Combination], out: Path) -> list[Combination]:
    """Sets each run's `out`. A run that began under another name, in a sweep over other keys, keeps its folder."""
    if (out / RUN_FILE).exists():
        raise UserError(f"out: {out} holds a single run. A sweep needs a folder of its own: set another out.")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"out: cannot make the folder {out}: {error.strerror}. Set another out.") from None
    unclaimed, assigned = _stored_configs(out, exclude={run.name for run in combinations}), []
    for run in combinations:
        if config := run.config:
            problem = _conflict(out / run.name, config)
            is_new = problem or not (out / run.name).exists()
            if is_new and (earlier := _same_run(run, config, out, unclaimed)):
                del unclaimed[earlier]
                run, problem = replace(run, name=earlier), ""
            config = config.model_copy(update={"out": str(out / run.name)})
            run = replace(run, config=None if problem else config, problem=problem)
        assigned.append(run)
    _refuse_if_none_can_run(assigned)
    return assigned


def is_finished(config: Config) -> bool:
    from rollgrad.storage.run_folder import RunFolder  # it imports torch, which a bad argument should not wait for

    with suppress(UserError):
        return RunFolder(Path(config.out)).finished_step() == config.steps
    return False


def _conflict(folder: Path, config: Config) -> str:
    from rollgrad.storage.run_folder import RunFolder

    try:
        RunFolder(folder).check(config)
    except (UserError, OSError) as error:
        return str(error)
    return ""


def _stored_configs(out: Path, exclude: set[str]) -> dict[str, Any]:
    stored = {}
    for file in sorted(out.glob(f"*/{CONFIG_FILE}")):
        if file.parent.name not in exclude:
            with suppress(ValueError, OSError):
                stored[file.parent.name] = parse_yaml(file.read_text("utf-8"), str(file))
    return stored


def _same_run(run: Combination, config: Config, out: Path, unclaimed: Mapping[str, Any]) -> str | None:
    if any(SECRET in choice.label for choice in run.choices):  # no stored configuration tells its values apart
        return None
    wanted = config_to_dict(config)
    for name, stored in unclaimed.items():
        # A resume lets some keys change, such as `steps`. In a sweep over them, they tell runs apart.
        keys = [*re.findall(r"(?:^|\+)([\w.-]+)=", name), *(choice.key for choice in run.choices)]
        if all(_lookup(stored, key) == _lookup(wanted, key) for key in keys) and not _conflict(out / name, config):
            return name
    return None


def _lookup(data: Any, key: str) -> Any:
    for part in key.split("."):
        data = data.get(part) if isinstance(data, dict) else None
    return data
