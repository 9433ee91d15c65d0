"""Hashes the user's functions, so that a resume can tell that one was edited.

A digest covers a function's bytecode and all of the user's own code that it names. It leaves out what changes while
the code runs, such as counters and caches, and the rest of its file: that is often the training script itself.
"""

import ast
import dis
import hashlib
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from rollgrad.config import Config
from rollgrad.config.saving import flatten
from rollgrad.config.section import Kind, map_marked
from rollgrad.storage.changes import CODE
from rollgrad.usercode.loading import load_function

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_parse = lru_cache(maxsize=8)(ast.parse)


class _Reference:
    def __init__(self, value: Any) -> None:
        self.value = value


def code_digests(config: Config) -> dict[str, str]:
    """A digest for each of the user's functions in a config. Bytecode differs by Python version, so each names its."""
    marked = flatten(map_marked(Config, config, lambda kind, x: _Reference(x) if kind is Kind.FUNCTION else None))
    calls_rewards, digests = config.rollout.engine != "replay" or config.evaluates, {}
    for name, value in marked.items():
        by_key = {f"{name}[{n}]": x for n, x in enumerate(value)} if isinstance(value, list) else {name: value}
        for key, reference in by_key.items():
            if isinstance(reference, _Reference) and (calls_rewards or key.startswith("objective.")):
                # A built-in reward's name does not load. Nor may a proxy that resists inspection stop a run.
                with suppress(Exception):
                    root = reference.value
                    parts = _describe(load_function(root, key) if isinstance(root, str) else root)
                    digest = hashlib.sha256(ascii(list(parts)).encode()).hexdigest()[:16]
                    digests[CODE + key] = f"{sys.implementation.cache_tag} {digest}"
    return digests


def _describe(root: Any) -> Iterator[str]:
    """Text that changes when `root` is edited, or any of the user's code that it reaches."""
    pending, seen = [root], dict[int, Any]()
    while pending:
        value = pending.pop()
        if (text := _constant(value)) is not None:
            yield text
            continue
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, FunctionType) and (value is root or _is_users(value.__globals__)):
            yield from _describe_function(value, pending)
        elif isinstance(value, partial):
            pending += [value.func, *value.args, *(x for pair in value.keywords.items() for x in pair)]
        elif isinstance(value, MethodType):
            pending += [value.__func__, value.__self__]
        elif isinstance(value, property):
            pending.append(value.fget)
        elif isinstance(value, staticmethod | classmethod):
            pending.append(value.__func__)
        elif isinstance(value, type):
            yield from _describe_class(value, pending)
        elif type(value) in (dict, list, tuple):  # data may be the code's own state, but a table of functions is code
            pending += filter(inspect.isfunction, value.values() if isinstance(value, dict) else value)
        elif not isinstance(value, ModuleType):  # an instance, or a library's function, perhaps around the user's
            attributes = getattr(value, "__dict__", {})
            pending += [type(value), *filter(inspect.isfunction, attributes.values())]


def _describe_function(function: FunctionType, pending: list[Any]) -> Iterator[str]:
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        constants = [_constant(constant) for constant in code.co_consts]
        yield repr((code.co_code, code.co_names, code.co_varnames, constants))
    names = list(dict.fromkeys(name for code in codes for name in code.co_names))
    operations = [operation for code in codes for operation in dis.get_instructions(code)]
    assigned = {each.argval for each in operations if each.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    pending += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            pending += [] if name in assigned else [cell.cell_contents]

    read = {each.argval for each in operations if each.opname == "LOAD_GLOBAL"}
    scopes = [(function.__globals__, [name for name in names if name in read])]
    for scope, wanted in scopes:
        found = {name: scope[name] for name in wanted if name in scope}
        statements = _assignments(scope, set(found))
        yield from (text for texts in statements.values() for text in texts)
        for name, value in found.items():
            if isinstance(value, ModuleType):  # as in `helpers.score`
                if _is_users(vars(value)) and not any(vars(value) is other for other, _ in scopes):
                    scopes.append((vars(value), names))
            elif _constant(value) is None or not (name in assigned or name in statements):
                pending.append(value)


def _describe_class(kind: type, pending: list[Any]) -> Iterator[str]:
    if _is_users(getattr(sys.modules.get(kind.__module__), "__dict__", {})):
        pending += kind.__bases__
        for name, value in vars(kind).items():
            if _constant(value) is None:
                pending.append(value)
            elif name.isupper():  # other class attributes are often counters
                yield f"{name}={_constant(value)}"


def _assignments(scope: dict[str, Any], names: set[str]) -> dict[str, list[str]]:
    """The statements of a module that assign to each of these names. Unlike its value, they stay as it runs."""
    found: dict[str, list[str]] = {}
    if names and (file := scope.get("__file__")):
        with suppress(OSError, SyntaxError, ValueError):  # it is gone, or is being edited
            for statement in _parse(Path(file).read_bytes()).body:
                for node in ast.walk(statement) if isinstance(statement, ast.Assign | ast.AnnAssign) else ():
                    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id in names:
                        found.setdefault(node.id, []).append(ast.dump(statement))
    return found


def _constant(value: Any) -> str | None:
    """The text of an immutable value, the same in every process. None for any other value."""
    if value is None or type(value) in (bool, int, float, complex, str, bytes):
        return hex(value) if type(value) is int else repr(value)  # `repr` refuses a very long integer
    if isinstance(value, re.Pattern):
        return repr((value.pattern, value.flags))
    if type(value) in (tuple, frozenset) and None not in (parts := [_constant(item) for item in value]):
        return repr(parts if type(value) is tuple else sorted(map(str, parts)))
    return None


def _is_users(scope: dict[str, Any]) -> bool:
    """Whether these are the globals of the user's own module, as opposed to an installed library's."""
    package = str(scope.get("__name__")).partition(".")[0]
    if package == "rollgrad" or package in sys.builtin_module_names:
        return False
    return not str(scope.get("__file__")).startswith(_LIBRARIES)
