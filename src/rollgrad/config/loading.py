"""Merges a YAML file, overrides and keyword arguments into one validated `Config`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollgrad.config.presets import PRESETS
from rollgrad.config.saving import NOT_STORED, flatten
from rollgrad.config.schema import Config
from rollgrad.config.section import Kind, map_marked
from rollgrad.config.validation_errors import describe
from rollgrad.config.yaml_text import parse_yaml
from rollgrad.errors import UserError, brief
from rollgrad.text_files import read_lines

RawConfig = dict[str, Any]  # the unvalidated keys of one source, with their paths already absolute

_MAX_CHARACTERS = 2**20
_MAIN_KEYS = {"model": "name", "data": "train", "environment": "function"}
_DATA_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")


def read_config_file(path: Path) -> RawConfig:
    text = ""
    for _, line in read_lines(path, "CONFIG", limit=_MAX_CHARACTERS):
        if len(text := text + line) > _MAX_CHARACTERS:
            raise UserError(f"{path} is over {_MAX_CHARACTERS:,} characters long. Is it a configuration file?")
    raw = parse_yaml(text, str(path))
    if not isinstance(raw, dict | None):
        raise UserError(f"{path} holds {brief(raw, 40)}. A configuration is lines of `key: value`.")
    return parse_keywords(raw or {}, path.resolve().parent)


def parse_override(override: str) -> RawConfig:
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise UserError(f"{brief(override)} is not an override. Write key=value, as in update.lr=1e-5.")
    value = parse_yaml(text, f"The value of {key}")
    if key.strip() in ("out", "rollout.path", "model.name") and isinstance(value, int | float):
        value = text  # a folder may be called 007
    return parse_keywords({key.strip(): value})


def parse_keywords(keys: Mapping[str, Any], folder: Path | None = None) -> RawConfig:
    """Keys may be dotted, and some sections may hold their main value directly. Paths are relative to `folder`."""
    raw: RawConfig = {}
    for key, value in keys.items():
        first, *rest = str(key).split(".")
        for part in reversed(rest):
            value = {part: value}
        if (main := _MAIN_KEYS.get(first)) and value is not None and type(value) is not dict:
            value = {main: value}
        raw = _merge(raw, {first: value})
    return map_marked(Config, raw, lambda kind, value: _absolute(kind, value, folder or Path.cwd()))


def resolve(sources: Sequence[RawConfig]) -> Config:
    """Merges and validates. Later sources win, and all of them win over the preset that `algorithm` names."""
    raw: RawConfig = {}
    for source in sources:
        raw = _merge(raw, source)
    # A section with every line under it commented out is null.
    raw = {key: value for key, value in raw.items() if value is not None or key not in Config.model_fields}
    raw = _merge(PRESETS.get(str(raw.get("algorithm")), {}), raw)
    evaluation, sampling = raw.get("eval"), raw.get("sampling", {})
    if isinstance(evaluation, dict) and isinstance(evaluation.get("sampling"), dict) and isinstance(sampling, dict):
        raw["eval"] = evaluation | {"sampling": sampling | evaluation["sampling"]}
    for key, value in flatten(raw).items():
        if isinstance(value, str) and value.endswith(NOT_STORED):
            raise UserError(f"{key} is {value} in this file. Set it, or use the program or file that began the run.")
    try:
        return Config.model_validate({"model": {}} | raw)
    except ValidationError as error:
        raise UserError(describe(error)) from None


def _merge(base: RawConfig, over: RawConfig) -> RawConfig:
    """Mappings merge, except that `anchors: {}` removes them all; anything else replaces."""
    merged = dict(base)
    for key, value in over.items():
        below = base.get(key)
        if type(value) is dict and type(below) is dict and (value or key != "anchors"):
            value = _merge(below, value)
        merged[key] = value
    return merged


def _absolute(kind: Kind, value: Any, folder: Path) -> Any:
    def located(name: str | os.PathLike[str]) -> str:
        return os.path.normpath(folder / os.path.expanduser(name))  # noqa: PTH111 - `Path`'s raises on ~unknown

    if isinstance(value, os.PathLike):
        return located(value)
    if not isinstance(value, str) or not value or value.endswith(NOT_STORED):
        return value
    if kind is Kind.FUNCTION:
        source, _, name = value.rpartition(":")
        return f"{located(source)}:{name}" if source.endswith(".py") else value
    if kind is Kind.MODEL and value in ("initial", "base"):
        return value
    # Otherwise it may be a hub id or a built-in name.
    is_path = kind is Kind.PATH or value.startswith((".", "~")) or value.lower().rstrip().endswith(_DATA_SUFFIXES)
    exists = os.path.exists(located(value.partition(":")[0]))  # noqa: PTH110 - this one never raises
    return located(value) if is_path or exists else value
