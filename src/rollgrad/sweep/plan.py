"""Expands `key=a,b,c` overrides into a grid of combinations, each with its folder's name and checked config."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollgrad.config import Config, Layer, override_layer
from rollgrad.config.saving import flatten, without_secrets
from rollgrad.config.yaml_text import parse_yaml
from rollgrad.errors import UserError, brief
from rollgrad.monitoring.trackers import check_trackers
from rollgrad.preflight.checks import check_for_training
from rollgrad.recipes import configure

_MAX_RUNS = 10_000
_MAX_VALUE, _MAX_NAME = 40, 150
# No capitals, as some file systems ignore case; no last dot, which Windows drops.
_SAFE = re.compile(r"[a-z0-9_.-]*[a-z0-9_-]|\{\}")


@dataclass(frozen=True)
class Choice:
    """One value of one key."""

    key: str
    value: Any  # as it was typed: its paths are not yet absolute
    layer: Layer

    @property
    def redacted(self) -> Any:
        """The value without its secrets, for names and tables."""
        return without_secrets(json.loads(json.dumps(self.value, default=str)), self.key.rpartition(".")[2])

    @property
    def label(self) -> str:
        return self.redacted if isinstance(self.redacted, str) else json.dumps(self.redacted, ensure_ascii=False)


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
            config = configure(source, [choice.layer for choice in choices])
            check_for_training(config)
            check_trackers(config.log)
            combinations.append(Combination(swept, folder_name(swept), config))
        except UserError as error:
            combinations.append(Combination(swept, folder_name(swept), None, str(error)))
    refuse_if_none_can_run(combinations)
    _refuse_repeats(combinations)
    return next(Path(run.config.out) for run in combinations if run.config), combinations


def refuse_if_none_can_run(combinations: Sequence[Combination]) -> None:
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
        return [Choice(key, text, override_layer(override))]
    axis: list[Choice] = []
    for item in items:
        if not item:
            raise UserError(f"{brief(override)} has an empty value. Remove its comma, or write null.")
        layer, value = override_layer(f"{key}={item}"), parse_yaml(item, f"The value of {key}")
        if any(choice.layer == layer for choice in axis):
            raise UserError(f"{key} has the value {brief(item)} twice. Remove one.")
        is_folder = isinstance(value, int | float) and all(isinstance(leaf, str) for leaf in flatten(layer).values())
        axis.append(Choice(key, item if is_folder else value, layer))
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


def named_keys(name: str) -> list[str]:
    return re.findall(r"(?:^|\+)([\w.-]+)=", name)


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
