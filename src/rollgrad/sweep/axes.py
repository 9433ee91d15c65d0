"""From `key=a,b,c` to the values that each key takes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rollgrad.config import Layer, override_layer
from rollgrad.config.saving import flatten
from rollgrad.config.secrets import without_secrets
from rollgrad.config.yaml_text import parse_yaml
from rollgrad.errors import UserError, brief


@dataclass(frozen=True)
class Choice:
    """One value of one key."""

    key: str
    value: Any  # as it was typed: its paths are not yet absolute
    layer: Layer

    @property
    def shown(self) -> Any:
        """The value without its secrets, for names and tables."""
        return without_secrets(json.loads(json.dumps(self.value, default=str)), self.key.rpartition(".")[2])

    @property
    def label(self) -> str:
        return self.shown if isinstance(self.shown, str) else json.dumps(self.shown, ensure_ascii=False)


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
    key, pieces = key.strip(), split_values(text)
    if len(pieces) == 1 or not key:
        return [Choice(key, text, override_layer(override))]
    axis: list[Choice] = []
    for piece in pieces:
        if not piece:
            raise UserError(f"{brief(override)} has an empty value. Remove its comma, or write null.")
        layer, value = override_layer(f"{key}={piece}"), parse_yaml(piece, f"The value of {key}")
        if any(choice.layer == layer for choice in axis):
            raise UserError(f"{key} has the value {brief(piece)} twice. Remove one.")
        is_folder = isinstance(value, int | float) and all(isinstance(leaf, str) for leaf in flatten(layer).values())
        axis.append(Choice(key, piece if is_folder else value, layer))
    return axis


def split_values(text: str) -> list[str]:
    """Splits at the commas that are outside YAML's brackets, braces and quotes."""
    pieces, start, depth, quote, before, escaped = [], 0, 0, "", ",", False
    for place, char in enumerate(text):
        if escaped:
            escaped = False
        elif quote:
            escaped = (quote, char) == ('"', "\\") or (quote == "'" and text.startswith("''", place))
            quote = "" if char == quote and not escaped else quote
        elif char in "'\"" and before in ",[{:":  # elsewhere it is part of a word, as in don't
            quote = char
        elif char in "[{":
            depth += 1
        elif char in "]}":
            depth = max(depth - 1, 0)
        elif char == "," and not depth:
            pieces.append(text[start:place].strip())
            start = place + 1
        before = before if char.isspace() else char
    return [*pieces, text[start:].strip()]
