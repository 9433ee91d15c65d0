"""Reads and writes YAML with the scalars of YAML 1.2 (`1e-6` is a number, `no` is text), and no duplicate keys."""

import re
from typing import Any

import yaml

from rollgrad.errors import UserError, first_line

_MAX_NODES = 100_000  # with aliases expanded
_TAG = "tag:yaml.org,2002:"
_FLOAT = r"[-+]?(?:(?:\d[\d_]*\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.(?:inf|Inf|INF))$|\.(?:nan|NaN|NAN)$"
# The scalars of YAML 1.2. PyYAML's own are 1.1's, in which 1e-6 is text, 010 is 8, 1:30 is 90 and `off` is false.
_SCALARS = {"bool": r"(?:true|True|TRUE|false|False|FALSE)$", "int": r"[-+]?\d[\d_]*$", "float": _FLOAT}


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"the key {key.value} comes twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag in (f"{_TAG}null", f"{_TAG}merge")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _name, _pattern in _SCALARS.items():
    # The dumper knows both versions, so it quotes any text that either would misread.
    for _kind in (_Loader, _Dumper):
        _kind.add_implicit_resolver(_TAG + _name, re.compile(_pattern, re.ASCII), None)
_Loader.add_constructor(f"{_TAG}int", lambda _, node: int(node.value.replace("_", "")))


def parse_yaml(text: str, where: str) -> Any:
    try:
        loader = _Loader(text)
        if (node := loader.get_single_node()) is None:
            return None
        _check_size(node, [_MAX_NODES])  # before it is built: merge keys (<<) copy what they refer to
        value = loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text.strip() else ""
        raise UserError(f"{where}{line} is not valid YAML: {error.problem}.{_hint(text, str(error.problem))}") from None
    except RecursionError:
        raise UserError(f"{where} is nested too deeply, or refers to itself. Flatten it.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{where} is not valid YAML: {first_line(error)}.") from None
    return value


def format_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _hint(text: str, problem: str) -> str:
    """A hint for globs, and for the invisible characters and code fences that come with pasting from a page."""
    if "\\t" in problem:
        return " Indent with spaces, not tabs."
    if re.search(r"[\s\[,]\*[*./_-]|\[[^\[\]]*\w\[", text) and ("expected" in problem or "alias" in problem):
        return " Put quotes around a glob that starts with *, and around a name with brackets inside a list."
    if text.lstrip().startswith("```"):
        return " Remove the ``` lines around it."
    if found := re.search(r"^[ -]*(?:[\w.]+:)?\xa0", text, re.MULTILINE):
        line = text.count("\n", 0, found.end()) + 1
        return f" Line {line} has a no-break space: type an ordinary one in its place."
    return ""


def _check_size(node: yaml.Node, left: list[int]) -> None:
    left[0] -= 1
    if left[0] < 0:
        raise ValueError(f"it has over {_MAX_NODES:,} values; put data in a file of its own")
    for child in node.value if isinstance(node, yaml.CollectionNode) else ():
        if isinstance(child, tuple):
            key, child = child
            if not isinstance(key, yaml.ScalarNode):
                _check_size(key, left)
        _check_size(child, left)
