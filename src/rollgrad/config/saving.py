"""Turns a config into JSON data for storing: secrets are redacted, and live objects are replaced by their names."""

import json
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollgrad.config.data_names import FileList
from rollgrad.config.schema import Config
from rollgrad.config.section import Kind, map_marked
from rollgrad.usercode.loading import function_name

NOT_STORED = ", not stored>"  # ends the placeholder for a secret, or for an object that no file holds
SECRET = f"<secret{NOT_STORED}"
ABSENT: Any = object()

_IN_DATA = re.compile(r"data\.(?!(train|eval)\.[^.]+\.rewards)")  # where a list may be of any number of rows
_NAMES = r"token|secret|passw(?:or)?d|pwd|credentials?|auth|authorization|cookie|api[_-]?key|key"
_SECRET_NAME = re.compile(rf"(^|[_-])({_NAMES})$", re.IGNORECASE)
# Names such as `answer_key` and `eos_token` are not secrets. Any other key or token is taken for one.
_PLAIN_NAME = re.compile(
    r"(^|[_-])((answer|solution|question|prompt|input|output|label|target|reward|score|text|column|field|sort)[_-]key"
    r"|(stop|start|end|eos|bos|pad|sep|unk|mask|special|think|answer|open|close)[_-]token)$",
    re.IGNORECASE,
)
_SECRET_FORM = re.compile(
    r"://[^/\s:@]*:[^/\s@]+@"  # a password in a URL
    rf"|[?&](\w+[_-])?(?i:{_NAMES}|sig|signature)=[^&\s]"
    r"|\b(sk-|hf_|gh[pous]_|github_pat_|xox[bp]-|AIza|AKIA)[\w-]{16,}|\bBearer [\w.~+/-]{8,}"
)


def config_to_dict(config: Config) -> dict[str, Any]:
    text = json.dumps(map_marked(Config, config, _reference), default=_placeholder, skipkeys=True)
    return without_secrets(json.loads(text))


def flatten(data: Any, prefix: str = "") -> dict[str, Any]:
    """Nested data as one dict by dotted key, such as `rewards[0].weight`."""
    if isinstance(data, dict) and data:
        parts = [flatten(value, f"{prefix}.{key}".lstrip(".")) for key, value in data.items()]
    elif isinstance(data, list) and any(isinstance(x, dict) for x in data) and not _IN_DATA.match(prefix):
        parts = [flatten(value, f"{prefix}[{index}]") for index, value in enumerate(data)]
    else:
        return {prefix: data}
    return {key: value for part in parts for key, value in part.items()}


def lookup(data: Any, key: str) -> Any:
    """The value of a dotted key in nested data, or `ABSENT`."""
    for part in key.split("."):
        data = data.get(part, ABSENT) if isinstance(data, Mapping) else ABSENT
    return data


def _reference(kind: Kind, value: Any) -> Any:
    if isinstance(value, str | FileList):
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


def without_secrets(value: Any, key: str = "") -> Any:
    """JSON data with `SECRET` for each string that is a secret, judged by its key's name or by its own form."""
    if isinstance(value, dict):
        return {name: without_secrets(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(item, key) for item in value]
    is_named = _SECRET_NAME.search(key) and not _PLAIN_NAME.search(key)
    return SECRET if isinstance(value, str) and (is_named or _SECRET_FORM.search(value)) else value
