"""The name of a combination's folder. It depends on that combination alone, so more values change no name."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from rollgrad.config.yaml_text import parse_yaml
from rollgrad.errors import UserError
from rollgrad.sweep.axes import Choice

_LONGEST_VALUE, _LONGEST_NAME = 40, 150
# No capitals, as some file systems ignore case; no last dot, which Windows drops.
_SAFE = re.compile(r"[a-z0-9_.-]*[a-z0-9_-]|\{\}")


def folder_name(choices: Sequence[Choice]) -> str:
    """As in `algorithm=dapo+update.lr=1e-05+seed=0`. A comma would split the path in another sweep's values."""
    ordered = sorted(choices, key=lambda choice: (choice.key == "seed", choice.key))
    name = "+".join(f"{_slug(choice.key)}={_value(choice)}" for choice in ordered) or "run"
    if len(name) <= _LONGEST_NAME:
        return name
    half = (_LONGEST_NAME - 10) // 2
    return f"{name[:half]}~{_digest(name)}~{name[-half:]}"


def named_keys(name: str) -> list[str]:
    return re.findall(r"(?:^|\+)([\w.-]+)=", name)


def _value(choice: Choice) -> str:
    label = choice.label
    if len(label) <= _LONGEST_VALUE and _SAFE.fullmatch(label) and _reads_as(label, choice.value):
        return label
    slug = _slug(label)
    is_path = isinstance(choice.value, str) and "/" in label  # whose end says the most
    return f"{(slug[-_LONGEST_VALUE:] if is_path else slug[:_LONGEST_VALUE]).strip('-.')}~{_digest(choice.value)}"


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
