"""Parses an answer into a tree, in one pass and without evaluating any of it."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from rollgrad.rewards.maths.notation import FUNCTIONS, MAX_CHARACTERS, WORD, normalise, tokens
from rollgrad.rewards.maths.units import SCALES

MAX_TOKENS, MAX_DEPTH = 500, 40

JUXTAPOSED = "by juxtaposition"  # the text of a product that is written with no sign

_RELATIONS = ("=", "≈", "<", "≤", ">", "≥", "≠", "∈")
_SEPARATORS = (",", ";", "and", "or")
_SET_OPERATORS = (r"\cup", r"\cap", r"\setminus")
_ROUNDING = {r"\lfloor": ("floor", r"\rfloor"), r"\lceil": ("ceil", r"\rceil")}
_CLOSING = ("", ")", "]", "}", r"\}", r"\rfloor", r"\rceil", "&", "\\\\")
_ENDS_A_QUANTITY = (*_CLOSING, *_RELATIONS, *_SEPARATORS, *_SET_OPERATORS)
_SYMBOL = re.compile(
    r"[A-Za-z]|\\\w+\{\w+\}|\\(?:var)?(?i:alpha|beta|gamma|delta|epsilon|zeta|eta|theta|iota|kappa|lamb?da|mu|nu|xi|pi"
    r"|rho|sigma|tau|phi|chi|psi|omega|infty|ell|hbar|angle|triangle)"
)
# After a number, these make it another number or a bound, and so are no unit.
_NOT_UNITS = re.compile(
    r"not|no|maybe|perhaps|possibly|plus|minus|factorial|wrong|incorrect|halves|thirds?|fourths|tenths|is|are"
)
_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_ROUND = "twenty thirty forty fifty sixty seventy eighty ninety"
_TENS = {word: 10 * n for n, word in enumerate(_ROUND.split(), 2)}
_NUMBER_WORDS = {word: n for n, word in enumerate(f"{_SMALL} seventeen eighteen nineteen".split())} | _TENS


class Node(NamedTuple):
    """`kind` is an operator or function, or one of those below. `text` is what the parentheses say.

    number (as written), symbol (its name), word, quantity (the unit), ratio, relation (the signs), matrix, set,
    set_builder, tuple (the two brackets), list (the last separator).
    """

    kind: str
    args: tuple["Node", ...] = ()
    text: str = ""

    def walk(self) -> Iterator["Node"]:
        yield self
        for arg in self.args:
            yield from arg.walk()


class _Unreadable(Exception):
    pass


@lru_cache(maxsize=1024)
def parse(text: str, as_formula: bool = False) -> Node | None:
    """None for prose, for notation that is not known, and beyond the limits of size."""
    if len(text) > MAX_CHARACTERS or len(found := list(tokens(normalise(text), as_formula))) > MAX_TOKENS:
        return None
    parser = _Parser(found)
    try:
        tree = parser.items()
        parser.expect("")
    except _Unreadable:
        return None
    return tree


def _number(value: int | str) -> Node:
    return Node("number", text=str(value))


def _power_of_ten(mantissa: Node, exponent: int | str) -> Node:
    return Node("*", (mantissa, Node("^", (_number(10), _number(exponent)))))


def _scaled(node: Node, factors: list[Node]) -> Node:
    if node.kind in ("matrix", "tuple"):
        return node._replace(args=tuple(_scaled(arg, factors) for arg in node.args))
    if any(part.kind in ("matrix", "tuple") for factor in factors for part in factor.walk()):
        raise _Unreadable
    return Node("*", (*factors, node)) if factors else node


def _is_whole(node: Node) -> bool:
    return node.kind == "number" and node.text.isdigit()


class _Parser:
    """Recursive descent. The methods go from the loosest binding to the tightest."""

    def __init__(self, found: list[str]) -> None:
        self._tokens = found[::-1]
        self._depth = self._open_bars = 0

    @property
    def next(self) -> str:
        return self._tokens[-1] if self._tokens else ""

    def take(self) -> str:
        return self._tokens.pop() if self._tokens else ""

    def accept(self, *choices: str) -> str:
        return self.take() if self.next in choices else ""

    def expect(self, *choices: str) -> str:
        if self.next not in choices:
            raise _Unreadable
        return self.take()

    def items(self) -> Node:
        found, separator = [self.relation()], ""
        while self.next in _SEPARATORS:
            while self.next in _SEPARATORS:
                separator = self.take()
            found.append(self.relation())
        return Node("list", tuple(found), separator) if separator else found[0]

    def relation(self) -> Node:
        self.accept("=", "≈")
        sides, signs = [self.sets()], ""
        while sign := self.accept(*_RELATIONS):
            signs += sign
            sides.append(self.sets())
        return Node("relation", tuple(sides), signs) if signs else sides[0]

    def sets(self) -> Node:
        node = self.quantity()
        while operator := self.accept(*_SET_OPERATORS):
            node = Node(operator, (node, self.quantity()))
            self._descend()
        return node

    def quantity(self) -> Node:
        node = self._chain("ratio", ":", self.sum)
        if _is_whole(node) and self.accept("_"):
            return Node("quantity", (node,), f"base{self.argument().text}")
        if self.accept(r"\pmod"):
            return Node("quantity", (node,), f"mod{self.argument().text}")
        unit = []
        if node.kind == "°" or (node.kind == "-" and node.args[0].kind == "°"):
            node, unit = node.args[0] if node.kind == "°" else Node("-", node.args[0].args), ["°"]
        elif self.accept("%"):
            unit = ["%"]
        while scale := SCALES.get(self.next.removeprefix(WORD).lower()):
            self.take()
            node = _power_of_ten(node, scale)
        while self.next not in _ENDS_A_QUANTITY and (unit or self.next.startswith(WORD)):
            word = self.take().removeprefix(WORD)
            if word == "^":
                power = self.exponent()
                word += "-" + power.args[0].text if power.kind == "-" else power.text
            elif not (
                word.isalpha() or word in "/*.°'" or (word == "-" and self.next.startswith(WORD))
            ) or _NOT_UNITS.fullmatch(word.lower()):
                raise _Unreadable
            unit.append(word)
        if unit in (["squared"], ["cubed"]) or (unit and any(part.kind == "word" for part in node.walk())):
            raise _Unreadable
        return Node("quantity", (node,), " ".join(unit)) if unit else node

    def sum(self) -> Node:
        terms = [self.product()]
        while self.next in ("+", "-", "±", "∓"):
            terms.append(self.product())
        return Node("+", tuple(terms)) if terms[1:] else terms[0]

    def product(self) -> Node:
        factors = [self.signed(self.juxtaposed)]
        while operator := self.accept("*", "/", r"\mod"):
            factor = self.signed(self.juxtaposed)
            if operator == r"\mod":
                self._descend()
                factors = [Node("mod", (Node("*", tuple(factors)), factor))]
            elif operator == "/" and factor.text == JUXTAPOSED and _is_whole(factors[-1]) and _is_whole(factor.args[0]):
                factors += [Node("/", factor.args[:1]), *factor.args[1:]]  # 1/2 x is half of x
            else:
                factors.append(Node("/", (factor,)) if operator == "/" else factor)
        return Node("*", tuple(factors)) if factors[1:] else factors[0]

    def signed(self, operand: Callable[[], Node]) -> Node:
        sign = self.accept("+", "-", "±", "∓")
        if sign and self.accept("-"):
            sign = {"+": "-", "-": "+"}.get(sign, sign)
        return operand() if sign in ("", "+") else Node(sign, (operand(),))

    def juxtaposed(self, *, until_function: bool = False) -> Node:
        factors = [self.power()]
        while self._starts_a_factor(factors[-1]) and not (until_function and self.next[1:] in FUNCTIONS):
            is_fraction, factor = self.next == r"\frac", self.power()
            if is_fraction and len(factors) == 1 and _is_whole(factors[0]) and self._is_proper(factor):
                factors = [Node("+", (factors[0], factor))]  # a mixed number
            else:
                factors.append(factor)
        if factors[-1].kind == "matrix":
            return _scaled(factors[-1], factors[:-1])
        return Node("*", tuple(factors), JUXTAPOSED) if factors[1:] else factors[0]

    def power(self) -> Node:
        node, depth = self.atom(), self._depth
        while operator := self.accept("^", "!", "°"):
            self._descend()
            if operator == "!" and self.accept("!"):
                operator = "!!"
            node = Node(operator, (node, self.exponent()) if operator == "^" else (node,))
        self._depth = depth
        return node

    def exponent(self) -> Node:
        node = self.signed(self.argument)
        if self.accept("^"):
            self._descend()
            return Node("^", (node, self.exponent()))
        return node

    def argument(self) -> Node:
        """Of a command or a script. A letter there takes no subscript of its own."""
        return Node("symbol", text=self.take()) if len(self.next) == 1 and self.next.isalpha() else self.atom()

    def atom(self) -> Node:
        depth = self._depth
        self._descend()
        node = self._atom(self.take())
        self._depth = depth
        return node

    def _atom(self, token: str) -> Node:
        if re.match(r"\.?[0-9]|\.\\", token):
            mantissa, *exponent = re.split(r"(?<=\d)[eE]", token)
            return _power_of_ten(_number(mantissa), exponent[0]) if exponent else _number(token)
        if token.startswith(WORD):
            word = token[1:].lower()
            if word in _TENS and (self.accept("-") or self.next[1:] in _NUMBER_WORDS):
                return Node("+", (_number(_TENS[word]), self.atom()))
            return _number(_NUMBER_WORDS[word]) if word in _NUMBER_WORDS else Node("word", text=word)
        if token in ("(", "[", "{"):
            inside = self.items()
            brackets = token + (self.expect("}") if token == "{" else self.expect(")", "]"))
            if inside.kind != "list":
                if brackets not in ("()", "[]", "{}"):
                    raise _Unreadable
                return inside._replace(text="") if inside.kind == "*" else inside
            if inside.text not in ",;":
                return inside
            return Node("set", inside.args) if token == "{" else Node("tuple", inside.args, brackets)
        if token == r"\{":
            return self._set()
        if token == "|":
            self._open_bars += 1
            inside = self.sum()
            self._open_bars -= len(self.expect("|"))
            return Node("abs", (inside,))
        if token in _ROUNDING:
            inside = self.sum()
            self.expect(_ROUNDING[token][1])
            return Node(_ROUNDING[token][0], (inside,))
        if token == r"\frac":
            return Node("*", (self.argument(), Node("/", (self.argument(),))))
        if token == r"\binom":
            return Node("binom", (self.argument(), self.argument()))
        if token == r"\sqrt":
            degree = self.atom() if self.next == "[" else _number(2)
            return Node("^", (self.argument(), Node("/", (degree,))))
        if token[1:] in FUNCTIONS:
            return self._function(token[1:])
        if re.fullmatch(r"\\begin\{(?:[pb]?matrix|array|cases)\}", token):
            return self._matrix(token)
        if not _SYMBOL.fullmatch(token) or token.startswith((r"\begin", r"\end")):
            raise _Unreadable
        while self.next in ("_", "'"):
            token += "'" if self.take() == "'" else "_" + "".join(n.text or n.kind for n in self.argument().walk())
        return Node("symbol", text=token)

    def _set(self) -> Node:
        if self.accept(r"\}"):
            return Node("set")
        if bar := next((n for n, token in enumerate(self._tokens[:-5:-1]) if n in (1, 3) and token in "|:"), 0):
            del self._tokens[-bar - 1 :]  # "x |" or "x ∈ R |"
            inside = Node("set_builder", (self.items(),))
        else:
            inside = self.items()
            inside = Node("set", inside.args if inside.kind == "list" else (inside,))
        self.expect(r"\}")
        return inside

    def _function(self, name: str) -> Node:
        base = self.argument() if self.accept("_") else None
        exponent = self.signed(self.argument) if self.accept("^") else None
        bracketed = self.next in ("(", "{", "[")
        inside = self.atom() if bracketed else self.signed(lambda: self.juxtaposed(until_function=True))
        args = inside.args if inside.kind in ("tuple", "set") else (inside,)
        if exponent == Node("-", (_number(1),)) and f"arc{name}" in FUNCTIONS:
            return Node(f"arc{name}", args)
        node = Node(name, args)
        if name in ("log", "lg"):
            node = Node("*", (Node("ln", args), Node("/", (Node("ln", (base or _number(10),)),))))
        return Node("^", (node, exponent)) if exponent else node

    def _matrix(self, begin: str) -> Node:
        if "array" in begin:
            self.atom()  # the columns' alignment
        rows, end = [], begin.replace("begin", "end")
        while not self.accept(end):
            row = self._chain("tuple", "&", self.relation)
            rows.append(Node("tuple", row.args, "()") if row.kind == "tuple" else row)
            if self.next != end:
                self.expect("\\\\")
        if "cases" in begin:
            return Node("list", tuple(rows), "and") if rows[1:] or not rows else rows[0]
        return Node("matrix", tuple(rows))

    def _chain(self, kind: str, separator: str, item: Callable[[], Node]) -> Node:
        found = [item()]
        while self.accept(separator):
            found.append(item())
        return Node(kind, tuple(found)) if found[1:] else found[0]

    def _starts_a_factor(self, previous: Node) -> bool:
        token = self.next
        if token == "|":
            return not self._open_bars
        if token in _ENDS_A_QUANTITY or token.startswith((WORD, r"\end", r"\mod", r"\pmod")) or previous.kind == "word":
            return False
        if previous.kind == "°" and token in ("C", "F"):
            return False
        if token[0].isdigit():
            return previous.kind not in ("number", "symbol")  # "12 13" is two numbers, and "x2" no product
        return token in ("(", "[", "{") or token[0] == "\\" or token.isalpha()

    @staticmethod
    def _is_proper(fraction: Node) -> bool:
        return fraction.kind == "*" and _is_whole(fraction.args[0]) and _is_whole(fraction.args[1].args[0])

    def _descend(self) -> None:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise _Unreadable
