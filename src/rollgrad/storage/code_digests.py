"""Hashes the user's functions, so that a resume can tell that one was edited.

Code in a file is judged by the statements that define it and all that it names. Values would not do: a temporary folder
or a start time differs in every process. Nor would the whole file, which is often the training script itself. Code
with no name in a file, as in a notebook or a closure, is judged by its bytecode and the constants that it holds.
"""

import ast
import dis
import hashlib
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from rollgrad.config import Config
from rollgrad.config.saving import flatten
from rollgrad.config.section import Kind, map_marked
from rollgrad.storage.changes import CODE
from rollgrad.usercode.loading import load_module

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))

Scope = dict[str, Any]  # a module's globals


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
            is_called = key.startswith("objective.") or (calls_rewards and not key.startswith("callbacks"))
            if isinstance(reference, _Reference) and is_called:
                # A built-in reward's name does not load. Nor may a proxy that resists inspection stop a run.
                with suppress(Exception):
                    root = reference.value
                    parts = _describe_named(root, key) if isinstance(root, str) else _describe_object(root)
                    digest = hashlib.sha256(ascii(list(parts)).encode()).hexdigest()[:16]
                    digests[CODE + key] = f"{sys.implementation.cache_tag} {digest}"
    return digests


def _describe_named(reference: str, key: str) -> list[str]:
    source, _, name = reference.rpartition(":")
    first, *attributes = name.split(".")
    return _describe_source(vars(load_module(source, key)), [first], attributes)


def _describe_source(scope: Scope, names: Iterable[str], attributes: Iterable[str]) -> list[str]:
    """The statements that define these globals, and whatever those name in turn. A module stands for `attributes`."""
    pending = [(scope, name, frozenset(attributes)) for name in names]
    seen, followed = set[tuple[int, str, frozenset[str]]](), set[ast.stmt]()
    for scope, name, used in pending:
        if (id(scope), name, used) in seen:
            continue
        seen.add((id(scope), name, used))
        if isinstance(value := scope.get(name), ModuleType):
            pending += [(vars(value), each, used) for each in used if _is_users(vars(value))]
        elif type(value) in (dict, list):  # a table of functions, which a decorator may have filled
            pending += [(f.__globals__, f.__name__, used) for f in _functions_in(value) if _is_users(f.__globals__)]
        definitions = _definitions(scope)
        for statement in (*definitions.get(name, ()), *definitions.get("*", ())):
            if isinstance(statement, ast.ImportFrom):
                with suppress(KeyError, ImportError):  # an import that failed, or never ran
                    path = resolve_name("." * statement.level + (statement.module or ""), scope.get("__package__"))
                    if _is_users(other := vars(sys.modules[path])):
                        originals = {alias.asname: alias.name for alias in statement.names}
                        pending.append((other, originals.get(name, name), used))
            elif statement not in followed:
                followed.add(statement)
                read, mentioned = _names_in(compile(ast.Module([statement], []), "", "exec", dont_inherit=True))
                pending += [(scope, each, mentioned) for each in read]
    return sorted(set(map(ast.dump, followed)))


def _definitions(scope: Scope) -> dict[str, list[ast.stmt]]:
    """For each global of a module, the statements in its file that set it. There are none without a file."""
    with suppress(KeyError, TypeError, OSError, SyntaxError, ValueError):  # it may be gone, or half edited
        return _parse_definitions(Path(scope["__file__"]).read_bytes())
    return {}


@lru_cache(maxsize=32)
def _parse_definitions(source: bytes) -> dict[str, list[ast.stmt]]:
    found: dict[str, list[ast.stmt]] = {}
    nodes: list[ast.AST] = [ast.parse(source)]
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names = [node.name]
        elif isinstance(node, ast.ImportFrom):
            names = [alias.asname or alias.name for alias in node.names]
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):  # also as in `TABLE["a"] = 1`
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names = [each.id for target in targets for each in ast.walk(target) if isinstance(each, ast.Name)]
        else:
            nodes += ast.iter_child_nodes(node)  # such as the body of an `if`
            continue
        for name in names:
            found.setdefault(name, []).append(node)
    return found


def _describe_object(root: Any) -> Iterator[str]:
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
            pending += _functions_in(value)
        elif not isinstance(value, ModuleType):  # an instance, or a library's function, perhaps around the user's
            attributes = getattr(value, "__dict__", {})
            pending += [type(value), *_functions_in(dict(attributes))]


def _describe_function(function: FunctionType, pending: list[Any]) -> Iterator[str]:
    codes, scope = _with_nested(function.__code__), function.__globals__
    for code in codes:
        yield repr((code.co_code, code.co_names, code.co_varnames, [_constant(each) for each in code.co_consts]))
    definitions, (read, mentioned) = _definitions(scope), _names_in(function.__code__)
    if function.__qualname__ in definitions and scope.get(function.__qualname__) is function:
        yield from _describe_source(scope, [function.__qualname__, *read], mentioned)
        return
    operations = [operation for code in codes for operation in dis.get_instructions(code)]
    assigned = {each.argval for each in operations if each.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    pending += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            pending += [] if name in assigned else [cell.cell_contents]
    yield from _describe_source(scope, read, mentioned)
    if not definitions:
        pending += [scope[name] for name in sorted(read - assigned) if name in scope]


def _describe_class(kind: type, pending: list[Any]) -> Iterator[str]:
    if not _is_users(scope := getattr(sys.modules.get(kind.__module__), "__dict__", {})):
        return
    if kind.__qualname__ in _definitions(scope):
        yield from _describe_source(scope, [kind.__qualname__], ())
        return
    pending += kind.__bases__
    for name, value in vars(kind).items():
        if _constant(value) is None:
            pending.append(value)
        elif name.isupper():  # other class attributes are often counters
            yield f"{name}={_constant(value)}"


def _functions_in(table: Any) -> list[FunctionType]:
    return [each for each in (table.values() if isinstance(table, dict) else table) if inspect.isfunction(each)]


def _with_nested(code: CodeType) -> list[CodeType]:
    return [code, *(each for inner in code.co_consts if isinstance(inner, CodeType) for each in _with_nested(inner))]


def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that it reads, and all the names that it has of globals and attributes."""
    codes = _with_nested(code)
    operations = (operation for each in codes for operation in dis.get_instructions(each))
    read = frozenset(each.argval for each in operations if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    return read, frozenset(name for each in codes for name in each.co_names)


def _constant(value: Any) -> str | None:
    """The text of an immutable value, the same in every process. None for any other value."""
    if value is None or type(value) in (bool, int, float, complex, str, bytes):
        return hex(value) if type(value) is int else repr(value)  # `repr` refuses a very long integer
    if isinstance(value, re.Pattern):
        return repr((value.pattern, value.flags))
    if type(value) in (tuple, frozenset) and None not in (parts := [_constant(item) for item in value]):
        return repr(parts if type(value) is tuple else sorted(map(str, parts)))
    return None


def _is_users(scope: Scope) -> bool:
    """Whether these are the globals of the user's own module, as opposed to an installed library's."""
    package = str(scope.get("__name__")).partition(".")[0]
    if package == "rollgrad" or package in sys.builtin_module_names:
        return False
    return not str(scope.get("__file__")).startswith(_LIBRARIES)
