"""Expands `key=a,b,c` overrides into a grid of runs, each with its checked config and its folder."""

import hashlib
import itertools
import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rollgrad.config import Config, RawConfig, parse_override
from rollgrad.config.loading import parse_value
from rollgrad.config.saving import ABSENT, SECRET, config_to_dict, lookup, without_secrets
from rollgrad.config.yaml_text import parse_yaml
from rollgrad.errors import UserError, brief
from rollgrad.monitoring.trackers import check_trackers
from rollgrad.preflight.checks import check_for_training
from rollgrad.recipes import read_source, with_overrides
from rollgrad.storage.logs import CONFIG_FILE, RUN_FILE

log = logging.getLogger(__name__)

_MAX_RUNS = 10_000
_MAX_VALUE, _MAX_NAME = 40, 150
# No capitals, as some file systems ignore case; no last dot, which Windows drops.
_SAFE = re.compile(r"[a-z0-9_.-]*[a-z0-9_-]|\{\}")

# The folders that no combination is named after, by the keys that tell them apart, and then by those keys' values.
_Unclaimed = dict[tuple[str, ...], dict[str, list[str]]]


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

    @property
    def cell(self) -> object:
        """For a spreadsheet, in which a number should stay one."""
        return self.value if type(self.value) in (int, float) else self.label


@dataclass(frozen=True)
class Combination:
    """One run of the sweep."""

    choices: tuple[Choice, ...]  # of the keys that have several values
    name: str  # of its folder
    config: Config | None  # None if it cannot run, and `problem` says why
    problem: str = ""


def plan(source: str, overrides: Sequence[str]) -> tuple[Path, list[Combination]]:
    """Returns the sweep's folder and its combinations, whose `out` is that folder until `assign_folders`."""
    if (count := math.prod(len(split_values(override.partition("=")[2])) for override in overrides)) > _MAX_RUNS:
        raise UserError(f"That is {count:,} runs, and a sweep's limit is {_MAX_RUNS:,}. Give fewer values.")
    axes, raw = parse_axes(overrides), read_source(source)
    combinations, warnings = [], list[str]()
    for choices in itertools.product(*axes):
        swept = tuple(choice for choice, axis in zip(choices, axes, strict=True) if len(axis) > 1)
        try:
            config = with_overrides(raw, [choice.raw for choice in choices], warnings.append)
            check_for_training(config)
            check_trackers(config.log)
            combinations.append(Combination(swept, folder_name(swept), config))
        except UserError as error:
            combinations.append(Combination(swept, folder_name(swept), None, str(error)))
    _refuse_if_none_can_run(combinations)
    _check_repeats(combinations)
    for warning in dict.fromkeys(warnings):
        log.warning(warning)
    return next(Path(run.config.out) for run in combinations if run.config), combinations


def _refuse_if_none_can_run(combinations: Sequence[Combination]) -> None:
    if not any(run.config for run in combinations):
        first, alike = combinations[0], len({run.problem for run in combinations}) == 1
        raise UserError(first.problem if alike else f"No combination can run. For {first.name}:\n{first.problem}")


def _check_repeats(combinations: Sequence[Combination]) -> None:
    """Refuses two equal runs. Two that differ only in the preset's name get a warning, as a grid may have to."""
    seen: defaultdict[str, dict[str | None, Combination]] = defaultdict(dict)
    for run in combinations:
        if not run.config:
            continue
        by_algorithm = seen[repr(run.config.model_copy(update={"algorithm": None}))]
        if (earlier := by_algorithm.setdefault(run.config.algorithm, run)) is not run:
            key = next(ours.key for ours, its in zip(run.choices, earlier.choices, strict=True) if ours is not its)
            raise UserError(
                f"{earlier.name} and {run.name} are the same run: two values of {key} mean the same, or a later key "
                "overrides them. Remove one."
            )
    for first, *others in (list(by_algorithm.values()) for by_algorithm in seen.values()):
        if others:
            log.warning(
                f"{first.name} and {others[0].name} are the same run: the keys in which their presets differ are set "
                "in the configuration. Remove those keys."
            )


def parse_axes(overrides: Sequence[str]) -> list[list[Choice]]:
    """One list for each override, in their order. A fixed key has one choice."""
    axes: list[list[Choice]] = []
    swept: set[str] = set()
    for override in overrides:
        axis = _axis(override)
        key = axis[0].key
        if key in swept:
            raise UserError(f"{key} comes twice. Give all its values at once, as in {key}=a,b,c.")
        if key == "out" and len(axis) > 1:
            raise UserError("out is the one folder that holds the sweep's runs. If its name has a comma, quote it.")
        axes.append(axis)
        swept.update([key] * (len(axis) > 1))
    return axes


def _axis(override: str) -> list[Choice]:
    key, _, text = override.partition("=")
    key, items = key.strip(), split_values(text)
    if len(items) == 1 or not key:
        return [Choice(key, text, parse_override(override))]
    axis: dict[str, Choice] = {}
    for item in items:
        if not item:
            raise UserError(f"{brief(override)} has an empty value. Remove its comma, or write null.")
        choice = Choice(key, parse_value(key, item), parse_override(f"{key}={item}"))
        if axis.setdefault(repr(choice.raw), choice) is not choice:
            raise UserError(f"{key} has the value {brief(item)} twice. Remove one.")
    return list(axis.values())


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
    unclaimed, assigned = _unclaimed_runs(out, combinations), []
    for run in combinations:
        if config := run.config:
            problem = _conflict(out / run.name, config)
            is_new = problem or not (out / run.name).exists()
            if is_new and (earlier := _claim_same_run(run, config, out, unclaimed)):
                run, problem = replace(run, name=earlier), ""
            config = config.model_copy(update={"out": str(out / run.name)})
            run = replace(run, config=None if problem else config, problem=problem)
        assigned.append(run)
    _refuse_if_none_can_run(assigned)
    return assigned


def is_finished(config: Config) -> bool:
    from rollgrad.storage.run_folder import RunFolder  # it imports torch, which a bad argument should not wait for

    with suppress(UserError):
        return RunFolder(Path(config.out)).is_finished(config)
    return False


def _conflict(folder: Path, config: Config) -> str:
    from rollgrad.storage.run_folder import RunFolder

    try:
        (run := RunFolder(folder)).check(run.with_planned_steps(config))
    except (UserError, OSError) as error:
        return str(error)
    return ""


def _unclaimed_runs(out: Path, combinations: Sequence[Combination]) -> _Unclaimed:
    unclaimed: _Unclaimed = defaultdict(lambda: defaultdict(list))
    planned, swept = {run.name for run in combinations}, [choice.key for choice in combinations[0].choices]
    for file in sorted(out.glob(f"*/{CONFIG_FILE}")):
        if (name := file.parent.name) not in planned:
            # A resume lets some keys change, such as `steps`. In a sweep over them, they tell runs apart.
            keys = (*re.findall(r"(?:^|\+)([\w.-]+)=", name), *swept)
            with suppress(ValueError, OSError, TypeError):
                unclaimed[keys][_values(parse_yaml(file.read_text("utf-8"), str(file)), keys)].append(name)
    return unclaimed


def _claim_same_run(run: Combination, config: Config, out: Path, unclaimed: _Unclaimed) -> str | None:
    if any(SECRET in choice.label for choice in run.choices):  # no stored configuration tells its values apart
        return None
    for keys, by_values in unclaimed.items():
        names = by_values[_values(config_to_dict(config), keys)]
        if name := next((name for name in names if not _conflict(out / name, config)), None):
            names.remove(name)
            return name
    return None


def _values(config: Any, keys: Sequence[str]) -> str:
    return json.dumps([None if (value := lookup(config, key)) is ABSENT else value for key in keys], sort_keys=True)
