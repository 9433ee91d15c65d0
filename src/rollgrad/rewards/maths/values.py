"""Evaluates a formula: exactly while it is a fraction of bounded size, and otherwise to 100 digits."""

import math
import random
import re
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache, reduce
from typing import Any

import mpmath

from rollgrad.rewards.maths.notation import TRIGONOMETRIC
from rollgrad.rewards.maths.parser import Node

Value = Any  # a Fraction, or a real or complex number of mpmath's

EXACT_BITS, MAX_BITS, POINTS = 2**15, 2**20, 16

# Its own context, of which only functions that never change its precision are used, so that threads can share it.
_mp = mpmath.MPContext()
_mp.dps = 100
_NOISE, _EQUAL, _LOST = _mp.mpf("1e-85"), _mp.mpf("1e-70"), _mp.mpf("1e-60")  # each relative to the larger number
_CONSTANTS = {r"\pi": +_mp.pi, "e": +_mp.e, "i": _mp.mpc(0, 1), r"\infty": _mp.inf}
_ANALYTIC: dict[str, Callable[[Value], Value]] = {
    **{name: getattr(_mp, name) for name in ("sin", "cos", "sinh", "cosh", "tanh", "exp", "ln")},
    **{f"arc{name}": getattr(_mp, f"a{name}") for name in ("sin", "cos", "tan")},
}
_QUOTIENTS = {"tan": ("sin", "cos"), "cot": ("cos", "sin"), "sec": ("", "cos"), "csc": ("", "sin")}


class NoValue(Exception):
    """It is not a number, is undefined here, or cannot be computed within the bounds."""


def variables(node: Node) -> set[str]:
    return {part.text for part in node.walk() if part.kind == "symbol"} - _CONSTANTS.keys()


@lru_cache(maxsize=4096)
def value_at(node: Node, point: int = 0, *, real: bool = False, whole: bool = False) -> Value | None:
    """The value, if any, at one of `POINTS` fixed assignments of the variables.

    With `real`, a root or logarithm of a negative number has none. With `whole`, the variables k, m and n are integers.
    """
    try:
        return _Evaluation(point, real, whole).of(node)
    except (NoValue, ArithmeticError, ValueError, TypeError):
        return None


def close(a: Value, b: Value) -> bool:
    if isinstance(a, Fraction) and isinstance(b, Fraction):
        return a == b
    a, b = inexact(a), inexact(b)
    return a == b if _mp.isinf(a) or _mp.isinf(b) else abs(a - b) <= _EQUAL * max(abs(a), abs(b))


def inexact(value: Value) -> Value:
    return _mp.mpf(value.numerator) / value.denominator if isinstance(value, Fraction) else value


class _Evaluation:
    def __init__(self, point: int, real: bool, whole: bool) -> None:
        self._point, self._real, self._whole = point, real, whole

    def of(self, node: Node, in_angle: bool = False) -> Value:
        if node.kind == "number":
            return _literal(node.text)
        if node.kind == "symbol":
            return _CONSTANTS[node.text] if node.text in _CONSTANTS else self._variable(node.text)
        args = [self.of(arg, in_angle or node.kind in TRIGONOMETRIC) for arg in node.args]
        if node.kind == "-":
            return -args[0]
        if node.kind == "°":
            return _multiply(args[0], _mp.pi / 180) if in_angle else args[0]
        if node.kind == "quantity" and node.text in ("%", "°"):
            return _multiply(args[0], Fraction(1, 100) if node.text == "%" else _mp.pi / 180 if in_angle else 1)
        if any(_mp.isinf(arg) for arg in args if not isinstance(arg, Fraction)):
            raise NoValue
        result = _tidy(_apply(node.kind, args))
        if self._real and result.imag and not any(arg.imag for arg in args):
            raise NoValue
        return result

    def _variable(self, name: str) -> Fraction:
        # Below 1, to 4 and to 40 in turn, so that most domains hold some points. The second half may be negative.
        draw = random.Random(f"{name} {self._point}")
        sign = draw.choice((-1, -1, 1)) if self._point >= POINTS // 2 else 1
        if self._whole and name in ("k", "m", "n"):
            return Fraction(sign * draw.randint(1, 40))
        return Fraction(sign * draw.randint(10, 250) * (1, 4, 40)[self._point % 3], 251)


def _literal(text: str) -> Fraction:
    if repeating := re.fullmatch(r"(\d*)\.(\d*)\\[a-z]+\{?(\d+)\}?", text):
        whole, fixed, period = repeating.groups()
        return (int(f"0{whole}{fixed}") + Fraction(int(period), 10 ** len(period) - 1)) / 10 ** len(fixed)
    return Fraction(text)


def _apply(kind: str, args: list[Value]) -> Value:
    match kind, args:
        case "+", _:
            return reduce(_add, args)
        case "*", _:
            return reduce(_multiply, args)
        case "/", [x]:
            return 1 / x
        case "ratio", [x, y]:
            return _multiply(x, 1 / y)
        case "^", [base, exponent]:
            return _power(base, exponent)
        case "abs", [x]:
            return abs(x)
        case "floor" | "ceil", [x]:
            return Fraction(getattr(math, kind)(x)) if isinstance(x, Fraction) else getattr(_mp, kind)(_small(x))
        case "max" | "min", _:
            return (max if kind == "max" else min)(args, key=inexact)
        case "gcd" | "lcm", _:
            return reduce(lambda x, y: _tidy(Fraction(getattr(math, kind)(_integer(x), _integer(y)))), args)
        case "mod", [Fraction() as x, Fraction() as y]:
            return x % y
        case "!", [x]:
            return _factorial(x)
        case "!!", [x] if 0 <= _integer(x) <= 3000:
            return Fraction(math.prod(range(_integer(x), 0, -2)))
        case "binom", [n, k]:
            if _is_integer(n) and _is_integer(k) and min(k, n - k) * _bits(n) <= EXACT_BITS:
                return Fraction(math.comb(int(n), int(k)))
            return _multiply(_factorial(n), 1 / _multiply(_factorial(k), _factorial(_add(n, -k))))
        case _, [x] if kind in _QUOTIENTS:
            above, below = (_apply(name, [x]) if name else Fraction(1) for name in _QUOTIENTS[kind])
            return _multiply(above, 1 / below)
        case _, [x] if kind in _ANALYTIC:
            result = _ANALYTIC[kind](inexact(x) if kind == "ln" else _small(x))
            is_zero = kind in ("sin", "cos") and abs(result) < _NOISE * abs(inexact(x))
            return Fraction(0) if is_zero else result
    raise NoValue


def _add(x: Value, y: Value) -> Value:
    if isinstance(x, Fraction) and isinstance(y, Fraction):
        return _tidy(x + y)
    x, y = inexact(x), inexact(y)
    smaller, larger = sorted((abs(x), abs(y)))
    if 0 < smaller < _LOST * larger:  # or 2^100000 + 1 would equal 2^100000
        raise NoValue
    return Fraction(0) if abs(x + y) <= _NOISE * larger else x + y


def _multiply(x: Value, y: Value) -> Value:
    return _tidy(x * y if isinstance(x, Fraction) and isinstance(y, Fraction) else inexact(x) * inexact(y))


def _power(base: Value, exponent: Value) -> Value:
    if isinstance(base, Fraction) and _is_integer(exponent):
        if base in (-1, 1):
            return base ** int(exponent % 2)
        if abs(exponent) * _bits(base) <= 2 * EXACT_BITS:
            return base**exponent
    if isinstance(exponent, Fraction) and exponent.denominator % 2 and not base.imag and base < 0:
        return (-1) ** (exponent.numerator % 2) * _power(-base, exponent)  # an odd root is real
    return inexact(base) ** _small(exponent)


def _factorial(x: Value) -> Value:
    return Fraction(math.factorial(int(x))) if _is_integer(x) and x <= 3000 else _mp.gamma(_small(x) + 1)


def _tidy(value: Value) -> Value:
    """Keeps a number within the bounds, and clears rounding noise from a real or a whole one."""
    if isinstance(value, Fraction):
        if _bits(value) <= EXACT_BITS:
            return value
        value = inexact(value)
        if abs(_mp.mag(value)) < EXACT_BITS // 2:  # the digits that would be dropped may be what tells it apart
            raise NoValue
    if not value:
        return Fraction(0)
    if not _mp.isfinite(value) or abs(_mp.mag(value)) > MAX_BITS:
        raise NoValue
    if abs(value.imag) > _NOISE * abs(value):
        return value if abs(value.real) > _NOISE * abs(value) else _mp.mpc(0, value.imag)
    value = value.real
    is_whole = _mp.mag(value) < 100 and abs(value - _mp.nint(value)) <= _NOISE * abs(value)
    return Fraction(int(_mp.nint(value))) if is_whole else value


def _small(value: Value) -> Value:
    """An argument of a function whose cost grows with it."""
    if abs(value := inexact(value)) > 2**32:
        raise NoValue
    return value


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _is_integer(value: Value) -> bool:
    return isinstance(value, Fraction) and value.denominator == 1


def _integer(value: Value) -> int:
    if not _is_integer(value):
        raise NoValue
    return int(value)
