"""A configuration as plain data, in which live objects are named by where they came from."""

import json
import sys
from pathlib import Path
from typing import Any

from rollgrad.config.schema import Config
from rollgrad.config.secrets import NOT_STORED, without_secrets
from rollgrad.config.section import Kind
from rollgrad.config.structure import map_marked
from rollgrad.usercode.loading import function_name


def plain_data(config: Config) -> dict[str, Any]:
    text = json.dumps(map_marked(Config, config, _named), default=_placeholder, skipkeys=True)
    return without_secrets(json.loads(text))


def flatten(data: Any, prefix: str = "") -> dict[str, Any]:
    """By dotted key."""
    if isinstance(data, dict) and data:
        parts = [flatten(value, f"{prefix}.{key}".lstrip(".")) for key, value in data.items()]
    elif isinstance(data, list) and data and isinstance(data[0], dict) and not prefix.startswith("data."):
        parts = [flatten(value, f"{prefix}[{place}]") for place, value in enumerate(data)]
    else:
        return {prefix: data}
    return {key: value for part in parts for key, value in part.items()}


def _named(kind: Kind, value: Any) -> Any:
    if isinstance(value, str):
        return value
    if kind is Kind.FUNCTION:
        module, name = sys.modules.get(getattr(value, "__module__", "")), getattr(value, "__qualname__", "")
        if module is None or getattr(module, name, None) is not value:
            return f"<{function_name(value)}{NOT_STORED}"
        if module.__spec__ is not None and module.__name__ != "__main__" and "." in module.__name__:
            return f"{module.__name__}:{name}"
        file = getattr(module, "__file__", None)
        return f"{Path(file).resolve()}:{name}" if file else f"<{name}{NOT_STORED}"
    if kind is Kind.MODEL and (name := getattr(value, "name_or_path", "")):
        return str(Path(name).resolve()) if Path(name).exists() else name
    return _placeholder(value)


def _placeholder(value: Any) -> str:
    size = f" of {len(value):,}" if hasattr(value, "__len__") else ""
    return f"<{type(value).__name__}{size}{NOT_STORED}"
