"""A run's config.yaml: as keys to compare, and as much of it as this version understands."""

import copy
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollgrad.config import Config
from rollgrad.config.saving import flatten
from rollgrad.config.yaml_text import parse_yaml
from rollgrad.errors import UserError, printable
from rollgrad.storage.logs import opened

_LEAST = {"model": {"name": "unknown"}}


def read_settings(path: Path) -> dict[str, Any]:
    """Empty where the file is missing or damaged."""
    with opened(path) as file:
        text = file.read().decode("utf-8-sig", errors="replace")
    try:
        stored = json.loads(json.dumps(parse_yaml(text, str(path)), default=str, skipkeys=True))
    except UserError:
        return {}
    return stored if isinstance(stored, dict) else {}


def understood(stored: Mapping[str, Any]) -> Config:
    """Keys that are unknown or not valid give way to their defaults. Nothing that a key names is loaded."""
    data = copy.deepcopy(dict(stored))
    if isinstance(data.get("model"), dict):
        data["model"] |= _LEAST["model"]
    while True:
        try:
            return Config.model_validate(_LEAST | data)
        except ValidationError as error:
            if not _drop(data, error.errors()[0]["loc"]):
                return Config.model_validate(_LEAST)


def _drop(data: Any, place: Sequence[str | int]) -> bool:
    """Removes the deepest key on the way to `place`, if there is one."""
    if not (place and isinstance(data, dict) and place[0] in data):
        return False
    if not _drop(data[place[0]], place[1:]):
        del data[place[0]]
    return True


def by_key(stored: Mapping[str, Any]) -> dict[str, str]:
    """Each dotted key's value as text, without `out`, which only says where the run is."""
    flat = flatten(dict(stored)) if stored else {}
    return {printable(key): _text(value) for key, value in flat.items() if key != "out"}


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)  # 1.0 and 1 are the same setting
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def differing_keys(settings: Sequence[Mapping[str, str]]) -> list[str]:
    """A section that is off in some runs and on in others is shown by the keys under it."""
    known = [each for each in settings if each]
    keys = list(dict.fromkeys(key for each in known for key in each))
    differing = [key for key in keys if len({each.get(key) for each in known}) > 1]
    sections = {key.rsplit(".", depth)[0] for key in differing for depth in range(1, key.count(".") + 1)}
    return [
        key
        for key in differing
        if key not in sections or any(each.get(key) not in (None, "null", "{}") for each in known)
    ]
