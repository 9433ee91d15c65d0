"""Compares sets of real numbers, written as intervals, as inequalities or with set operations."""

import operator
from collections.abc import Callable
from itertools import pairwise

from rollgrad.rewards.maths.parser import Node
from rollgrad.rewards.maths.values import NoValue, Value, close, inexact, value_at, variables

_SIGNS = {"<": operator.lt, "≤": operator.le, ">": operator.gt, "≥": operator.ge, "≠": operator.ne, "=": operator.eq}
_REALS = Node("symbol", text=r"\mathbb{R}")

Contains = Callable[[Value], bool]


def same_real_set(a: Node, b: Node) -> bool:
    """Two such sets are equal if they agree at every endpoint of either, and at a point in each gap between those."""
    parts = [*a.walk(), *b.walk()]
    has_notation = any(
        part == _REALS
        or part.kind in (r"\cup", r"\cap", r"\setminus")
        or (part.kind == "relation" and part.text.strip("=≈∈"))
        for part in parts
    )
    if not has_notation or len((variables(a) | variables(b)) - {_REALS.text}) > 1:
        return False
    endpoints: list[Value] = []
    try:
        in_a, in_b = _membership(a, endpoints), _membership(b, endpoints)
    except NoValue:
        return False
    finite = sorted(end for end in endpoints if abs(end) != float("inf")) or [0]
    reach = 1 + 2 * max(map(abs, finite))
    points = [*finite, *((low + high) / 2 for low, high in pairwise(finite)), -reach, reach]
    return all(in_a(point) == in_b(point) for point in points)


def _membership(node: Node, endpoints: list[Value]) -> Contains:
    """The set's indicator function. Its endpoints are added to `endpoints`."""

    def endpoint(part: Node) -> Value:
        if variables(part) or (value := value_at(part)) is None or value.imag:
            raise NoValue
        value = inexact(value)
        endpoints.append(next((known for known in endpoints if close(known, value)), value))
        return endpoints[-1]

    if node == _REALS:
        return lambda x: True
    if node.kind == "set":
        members = [endpoint(arg) for arg in node.args]
        return lambda x: x in members
    if node.kind == "tuple" and len(node.args) == 2:
        low, high = map(endpoint, node.args)
        if low > high:
            raise NoValue
        return lambda x: low < x < high or (x == low and node.text[0] == "[") or (x == high and node.text[1] == "]")
    if node.kind == "relation" and (node.text == "∈" or (node.text == "=" and value_at(node.args[1]) is None)):
        return _membership(node.args[1], endpoints)
    if node.kind == "relation" and variables(node) and set(node.text) <= _SIGNS.keys():
        sides = [None if arg.kind == "symbol" and variables(arg) else endpoint(arg) for arg in node.args]
        return lambda x: all(
            _SIGNS[sign](left, right)
            for sign, (left, right) in zip(node.text, pairwise(x if s is None else s for s in sides), strict=True)
        )
    if node.kind not in ("list", "set_builder", r"\cup", r"\cap", r"\setminus", "+"):
        raise NoValue
    if node.kind == "+":  # R - {0}
        if len(node.args) != 2 or node.args[1].kind != "-":
            raise NoValue
        node = Node(r"\setminus", (node.args[0], node.args[1].args[0]))
    sets = [_membership(arg, endpoints) for arg in node.args]
    if node.kind == r"\setminus":
        return lambda x: sets[0](x) and not sets[1](x)
    excludes = node.text != "or" and any(arg.text == "≠" for arg in node.args)  # x > 0, x ≠ 1
    every = node.kind == r"\cap" or node.text == "and" or excludes
    return lambda x: (all if every else any)(contains(x) for contains in sets)
