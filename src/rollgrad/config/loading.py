"""Merges a YAML file, overrides and keyword arguments into one validated `Config`."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollgrad.config.data_names import FileList, file_pattern, has_file_suffix, has_wildcard, names_files
from rollgrad.config.derived import mark_derived, without_derived
from rollgrad.config.presets import PRESETS
from rollgrad.config.saving import NOT_STORED, flatten
from rollgrad.config.schema import Config
from rollgrad.config.section import Kind, map_marked
from rollgrad.config.shorthand import MAIN_KEYS
from rollgrad.config.validation_errors import describe
from rollgrad.config.yaml_text import parse_yaml
from rollgrad.errors import UserError, brief
from rollgrad.text_files import read_lines

RawConfig = dict[str, Any]  # the unvalidated keys of one source, with their paths already absolute

_MAX_CHARACTERS = 2**20
_MAX_DOTS = 32


def read_config_file(path: Path) -> RawConfig:
    text = "".join(line for _, line in read_lines(path, "CONFIG", limit=_MAX_CHARACTERS, total=_MAX_CHARACTERS))
    raw = parse_yaml(text, str(path))
    if not isinstance(raw, dict | None):
        raise UserError(f"{path} holds {brief(raw, 40)}. A configuration is lines of `key: value`.")
    return without_derived(parse_keywords(raw or {}, path.resolve().parent), text)


def parse_override(override: str) -> RawConfig:
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise UserError(f"{brief(override)} is not an override. Write key=value, as in update.lr=1e-5.")
    return parse_keywords({key.strip(): parse_value(key.strip(), text)})


def parse_value(key: str, text: str) -> Any:
    """An override's value. It is YAML, except where YAML would misread a path."""
    if re.fullmatch(r"data(\.(train|eval)(\.[\w-]+(\.source)?)?)?", key) and text.startswith("*"):
        return text  # a glob, and no alias
    value = parse_yaml(text, f"The value of {key}")
    is_path = key in ("out", "branch_from", "rollout.path", "model.name")
    return text if is_path and isinstance(value, int | float) else value  # such as 007


def parse_keywords(keys: Mapping[str, Any], folder: Path | None = None) -> RawConfig:
    """Keys may be dotted, and some sections may hold their main value directly. Paths are relative to `folder`."""
    entries = []
    for key, value in keys.items():
        first, *rest = str(key).split(".")
        if len(rest) > _MAX_DOTS:
            raise UserError(f"Unknown key {brief(key)}. docs/configuration.md lists the keys.")
        for part in reversed(rest):
            value = {part: value}
        if (main := MAIN_KEYS.get(first)) and value is not None and type(value) is not dict:
            value = {main: value}
        entries.append({first: value})
    return map_marked(Config, _merge(entries), lambda kind, value: _absolute(kind, value, folder or Path.cwd()))


def resolve(sources: Sequence[RawConfig]) -> Config:
    """Merges and validates. Later sources win, and all of them win over the preset that `algorithm` names."""
    # A section with every line under it commented out is null.
    given = {
        key: value for key, value in _merge(sources).items() if value is not None or key not in Config.model_fields
    }
    last = next((each for each in reversed(sources) if "steps" in each or each.get("passes") is not None), {})
    if "steps" not in last:
        given.pop("steps", None)
    elif last.get("passes") is None:
        given.pop("passes", None)
    preset = PRESETS.get(str(given.get("algorithm")), {})
    try:
        config = _validate(preset, given)
    except ValidationError as error:
        raise UserError(describe(error) + _blame_preset(preset, given)) from None
    mark_derived(config, given)
    return config


def _validate(preset: RawConfig, given: RawConfig) -> Config:
    raw = _merge([{"model": {}}, preset, given])
    evaluation, sampling = raw.get("eval"), raw.get("sampling", {})
    if isinstance(evaluation, dict) and isinstance(evaluation.get("sampling"), dict) and isinstance(sampling, dict):
        raw["eval"] = evaluation | {"sampling": sampling | evaluation["sampling"]}
    for key, value in flatten(raw).items():
        if isinstance(value, str) and value.endswith(NOT_STORED):
            raise UserError(f"{key} is {value} in this file. Set it, or use the program or file that began the run.")
    return Config.model_validate(raw)


def _blame_preset(preset: RawConfig, given: RawConfig) -> str:
    """Names the preset if the keys are valid without it, as the error then speaks of a key that the user never set."""
    try:
        _validate({}, given)
    except ValidationError:
        return ""
    keys = ", ".join(f"{key}={json.dumps(value)}".replace('"', "") for key, value in flatten(preset).items())
    return f"\nalgorithm={given['algorithm']} sets {keys}. For no preset, set algorithm=null."


def _merge(sources: Iterable[RawConfig]) -> RawConfig:
    """Mappings merge, except that `anchors: {}` removes them all; anything else replaces. Later sources win."""
    stacks: dict[str, list[Any]] = {}  # each key's values since the last that replaced
    for source in sources:
        for key, value in source.items():
            stack = stacks.setdefault(key, [])
            if not (stack and type(stack[-1]) is type(value) is dict and (value or key != "anchors")):
                stack.clear()
            stack.append(value)
    return {key: stack[0] if len(stack) == 1 else _merge(stack) for key, stack in stacks.items()}


def _absolute(kind: Kind, value: Any, folder: Path) -> Any:
    def located(name: str | os.PathLike[str]) -> str:
        return os.path.normpath(folder / os.path.expanduser(name))  # noqa: PTH111 - `Path`'s raises on ~unknown

    if isinstance(value, os.PathLike):
        return located(value)
    if kind is Kind.DATA and names_files(value, folder):
        return FileList(map(located, value))
    if not isinstance(value, str) or not value or value.endswith(NOT_STORED):
        return value
    if kind is Kind.FUNCTION:
        source, _, name = value.rpartition(":")
        return f"{located(source)}:{name}" if source.endswith(".py") else value
    if kind is Kind.MODEL and value in ("initial", "base"):
        return value
    # Otherwise it may be a hub id or a built-in name.
    stem = file_pattern(value).partition(":")[0]  # without a split or a slice
    exists = os.path.exists(located(stem))  # noqa: PTH110 - this one never raises
    is_data_file = kind is Kind.DATA and (has_file_suffix(value) or has_file_suffix(stem) or has_wildcard(stem))
    return located(value) if kind is Kind.PATH or value.startswith((".", "~")) or is_data_file or exists else value
