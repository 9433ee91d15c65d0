"""Loads the functions that a configuration names as `file.py:name` or `module:name`, and copies data for them."""

import copy
import hashlib
import importlib
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from rollgrad.errors import UserCodeError, UserError, did_you_mean
from rollgrad.usercode.processes import owning_subprocesses


def load_function(reference: str | Callable[..., Any], key: str) -> Callable[..., Any]:
    """The callable that `reference` names. `key` is the configuration key that errors point at."""
    if callable(reference):
        return reference
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise UserError(f"{key}: {reference!r} does not name a function. Write file.py:function or module:function.")
    found: Any = load_module(source, key)
    for part in name.split("."):
        if not hasattr(found, part):
            public = [n for n in dir(found) if not n.startswith("_") and callable(getattr(found, n))]
            hint = did_you_mean(part, public) if public else "It defines no function."
            raise UserError(f"{key}: {source} has nothing called {name}. {hint}")
        found = getattr(found, part)
    if not callable(found):
        raise UserError(f"{key}: {reference} is of type {type(found).__name__}. Name a function.")
    return found


def load_module(source: str, key: str) -> ModuleType:
    """The module that the first part of `file.py:name` or `module:name` names."""
    with owning_subprocesses():  # such as a sandbox's server, started at import
        return _run_file(Path(source), key) if source.endswith(".py") else _import_module(source, key)


def function_name(function: Callable[..., Any]) -> str:
    """A short name for logs, also for partials and callable objects."""
    function = getattr(function, "func", function)
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def copied(value: Any) -> Any:
    """A copy that the user's code may change. A live object in it, such as a client or a model, is shared."""
    if type(value) is dict:
        return {name: copied(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    if isinstance(value, Mapping | list | set | bytearray) or hasattr(value, "__array__"):
        return copy.deepcopy(value)
    return value


def _run_file(path: Path, key: str) -> ModuleType:
    if not path.is_file():
        raise UserError(f"{key}: there is no file {path}. A path in a YAML file is relative to that file.")
    path = path.resolve()
    source = path.read_bytes()
    # One module for each version of a file: its functions share their state, and an edit in a notebook is seen.
    name = f"rollgrad_user_{path.stem}_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    module = ModuleType(name)
    module.__file__ = str(path)
    sys.modules[name] = module
    _make_importable(path.parent)
    try:
        exec(compile(source, path, "exec", dont_inherit=True), module.__dict__)
    except Exception as error:
        del sys.modules[name]
        raise UserCodeError(f"{key}: {path} raised {type(error).__name__} while it was imported.") from error
    return module


def _import_module(name: str, key: str) -> ModuleType:
    _make_importable(Path.cwd())
    try:
        return importlib.import_module(name)
    except Exception as error:
        if name.startswith(".") or (isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")):
            raise UserError(f"{key}: there is no module {name}. For a file, write {name}.py:function.") from None
        raise UserCodeError(f"{key}: {name} raised {type(error).__name__} while it was imported.") from error


def _make_importable(folder: Path) -> None:
    # Last in the path, so that a user's `math.py` cannot shadow a library.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
