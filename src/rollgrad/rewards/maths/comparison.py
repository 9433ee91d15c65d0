"""Decides whether an answer says the same as the reference. In each function the reference comes first."""

import re
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise
from string import ascii_lowercase

from rollgrad.rewards.maths.notation import MAX_CHARACTERS, choice, plain_text
from rollgrad.rewards.maths.parser import JUXTAPOSED, Node, parse
from rollgrad.rewards.maths.real_sets import same_real_set
from rollgrad.rewards.maths.units import conversion
from rollgrad.rewards.maths.values import POINTS, close, inexact, value_at, variables

# A decimal stands for the value that it is a rounding of from this many places and significant digits.
PLACES, DIGITS = 6, 5

_COLLECTIONS = ("list", "set", "tuple", "matrix")
_REVERSED = {">": "<", "≥": "≤"}
# What an answer may add to the reference: "5 at x = 2", "2x for all x", "90 minutes (1.5 hours)", the P of "P(1, 2)".
_EXTRA = re.compile(
    r"(?<=\S)[, (]++(?:(?:attained |achieved )?(?:at|when|for) (?=[\w\\(])|\\forall|[a-z] ?∈ ?\\mathbb)"
    r"(?:(?!\b(?:or|and|at|when|for|otherwise)\b)[^,;])*$"
    r"|(?<=[a-z]{3}) \((?![^()]*\b(?:maybe|perhaps|possibly|not|wrong)\b)[^()]*\)$|^[A-Z] ?(?=\([^()]*,)"
)
_PHRASES = {"no solution": r"\{\}", "no solutions": r"\{\}", "all real numbers": r"\mathbb{R}"}


def same_answer(reference: str, answer: str) -> bool:
    if max(len(reference), len(answer)) > MAX_CHARACTERS:
        return reference == answer
    if _spelling(reference) == _spelling(answer):
        return True
    (letter, option), (given_letter, given_option) = choice(reference), choice(answer)
    if letter and given_letter:
        return letter == given_letter
    if letter or given_letter:
        reference, answer = option or reference, given_option or answer
    answers = [answer]
    if extra := _EXTRA.search(plain := plain_text(answer)):
        answers.append(core := _EXTRA.sub("", plain))
        if re.search(r"\d", core) and re.search(r"[a-z)] ?=", extra[0]) and not _EXTRA.search(plain_text(reference)):
            answers = [core]  # or the 2 of "5 at x = 2" would be its result
    return any(_same_text(reference, each, as_formula) for each in answers for as_formula in (False, True))


def restates(answer: str, later: str) -> bool:
    """Whether `later` is the same answer again, perhaps rounded."""
    return same_answer(answer, f"{answer} or {later}")


def _same_text(reference: str, answer: str, as_formula: bool) -> bool:
    expected, given = parse(reference, as_formula), parse(answer, as_formula)
    if as_formula and (expected, given) == (parse(reference), parse(answer)):
        return False  # it has been compared
    if given is None and expected and expected.kind != "relation" and (result := _end_of_working(answer)):
        given = parse(result, as_formula)
    if expected is None or given is None:
        return _spelling(reference) == _spelling(answer)
    if given.kind == "list" and expected.kind == "number" and re.fullmatch(r"-?\d+,\d\d?", answer.strip()):
        return same_answer(reference, answer.replace(",", "."))  # a decimal comma
    if {expected.kind, given.kind} == {"list", "number"}:  # 100,200 may be two numbers
        expected, given = (
            (re.fullmatch(r"\d+(,[1-9]\d\d)+", text) and parse(text.replace(",", ", "))) or node
            for text, node in ((reference, expected), (answer, given))
        )
    return _same(_expand(expected), _expand(given))


def _end_of_working(text: str) -> str:
    """What follows the last `=` of a line that cannot be parsed, unless the line lists several results."""
    working, _, result = plain_text(text).rpartition("=")
    return (
        result
        if working and not re.search(r"\b(?:or|and|not|if|at|when|for)\b|[,;] ", working.partition("=")[2])
        else ""
    )


def _spelling(text: str) -> str:
    """Without the spaces, braces and capitals that change nothing."""
    text = plain_text(text)
    if re.fullmatch(r"[\w\s.,'!-]+", text) and re.search(r"[^\W\d]{2}", text):
        text = re.sub(r"^the |(?<=[a-z]{2})!$", "", text.casefold())
    if re.fullmatch(r"[A-J](?:, ?[A-J])+", text):  # several choices
        text = text.replace(",", "").lower()
    return re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"([_^])\{(\w)\}", r"\1\2", _PHRASES.get(text, text)))


def _expand(node: Node) -> Node:
    """Writes `1 ± 2` as the two answers that it is."""

    def signed(part: Node, minus: str) -> Node:
        args = tuple(signed(arg, minus) for arg in part.args)
        if part.kind in ("±", "∓"):
            return Node("-", args) if part.kind == minus else args[0]
        return part._replace(args=args)

    if not any(part.kind in ("±", "∓") for part in node.walk()):
        return node
    if _is_assignment(node) and node.args[-1].kind == "set":
        node = node.args[-1]
    if node.kind not in ("list", "set"):
        node = Node("list", (node,), ",")
    return node._replace(args=tuple(item for arg in node.args for item in dict.fromkeys(signed(arg, s) for s in "∓±")))


def _same(a: Node, b: Node) -> bool:
    if a == b or same_real_set(a, b):
        return True
    if a.kind in _COLLECTIONS and b.kind in _COLLECTIONS and _same_collection(a, b):
        return True
    if b.kind == "list":  # one answer in several forms, as against a hedge
        right = [item for item in b.args if _same(a, item)]
        return bool(right) and all(item in right or _is_another_form(item, right[0]) for item in b.args)
    if a.kind == b.kind == "relation":
        return _same_relation(a, b)
    if b.kind == "relation":
        return any(_same(a, side) for side in _results(b))
    if a.kind == "relation":
        # "m + n = 5" names a value, and "x + y = 5" is a line.
        names_a_value = not variables(a) & {"x", "y", "z"} and not variables(a.args[-1])
        return (_is_assignment(a) or names_a_value) and any(_same(side, b) for side in _results(a))
    if "set" in (a.kind, b.kind) and a.kind != b.kind:
        only, other = (a, b) if a.kind == "set" else (b, a)
        return len(only.args) == 1 and _same(only.args[0], other)
    if "quantity" in (a.kind, b.kind):
        return _same_quantity(a, b)
    if a.kind == b.kind == "ratio":
        return _same_ratio(a, b)
    if {a.kind, b.kind} == {"word", "symbol"}:
        return a.text.lower() == b.text.lower()
    return _same_value(a, b)


def _same_collection(a: Node, b: Node) -> bool:
    kinds = {a.kind, b.kind}
    names, given_names = _names(a), _names(b)
    if kinds <= {"list", "set"} and bool(names) == bool(given_names):
        return _in_any_order(a.args, b.args, repeats="set" in kinds)
    if "set" in kinds:
        return False
    if any(node.text in ("[]", "[)", "(]") and len(node.args) == 2 for node in (a, b)) and a.text != b.text:
        return False  # an interval
    return _in_order(_by_name(a, names, given_names), _by_name(b, given_names, names))


def _by_name(node: Node, names: list[str], others: list[str]) -> Sequence[Node]:
    """`y = 2, x = 1` in the order of the alphabet, if the other answer has names too or these are neighbours in it."""
    if names and (others or "".join(sorted(names)).lower() in ascii_lowercase):
        return [node.args[names.index(name)] for name in sorted(names)]
    return node.args


def _names(node: Node) -> list[str]:
    """The unknowns of `x = 1, y = 2`, in which the order of the values matters. `x_1 = 1, x_2 = 2` has none."""
    names = [item.args[0].text.partition("_")[0] for item in node.args if _is_assignment(item)]
    return names if len(set(names)) == len(node.args) > 1 else []


def _in_order(expected: Sequence[Node], given: Sequence[Node]) -> bool:
    return len(expected) == len(given) and all(map(_same, expected, given))


def _in_any_order(expected: Sequence[Node], given: Sequence[Node], repeats: bool) -> bool:
    if not repeats and len(expected) != len(given):
        return False
    matches = [{n for n, item in enumerate(given) if _same(wanted, item)} for wanted in expected]
    if not all(matches) or len(set().union(*matches)) < len(given):
        return False
    return repeats or all(matches.count(found) <= len(found) for found in matches)


def _is_assignment(node: Node) -> bool:
    """`x = ...`, `x ∈ ...`, `(x, y) = ...`, `f(2) = ...` or `Area = ...`."""
    if node.kind != "relation" or node.text.strip("=≈∈"):
        return False
    left = node.args[0]
    if left.kind == "tuple" or left.text == JUXTAPOSED:
        return left.args[0].kind == "symbol" and all(arg.kind in ("symbol", "number", "tuple") for arg in left.args)
    return left.kind in ("symbol", "word")


def _results(relation: Node) -> list[Node]:
    """What `x = 1/3 ≈ 0.33` gives as its result: the last side, and any that the last is a rounding of."""
    *earlier, last = relation.args
    is_unsolved = value_at(last) == 0 and variables(relation) and not _is_assignment(relation)
    if relation.text.strip("=≈∈") or is_unsolved:
        return []
    return [last, *(side for side in earlier if _is_another_form(last, side))]


def _same_relation(a: Node, b: Node) -> bool:
    if _is_assignment(a) and _is_assignment(b):
        left, given_left = a.args[0], b.args[0]
        renamed = left.kind == given_left.kind == "symbol" and not _same_name(left.text, given_left.text)
        if not renamed and any(_same(side, given) for side in _results(a) for given in _results(b)):
            return True
    steps, given_steps = _steps(a), _steps(b)
    return len(steps) == len(given_steps) and all(
        sign == given_sign and _proportional(difference, given, positive=sign in "<≤")
        for (sign, difference), (given_sign, given) in zip(steps, given_steps, strict=True)
    )


def _same_name(a: str, b: str) -> bool:
    return a.partition("_")[0].lower() == b.partition("_")[0].lower() and (a == b or "_" not in a or "_" not in b)


def _steps(relation: Node) -> list[tuple[str, Node]]:
    """Each comparison of a chain as `difference sign 0`, from the smallest side up."""
    signs, sides = relation.text, relation.args
    if signs[0] in _REVERSED:
        signs, sides = "".join(_REVERSED.get(sign, "?") for sign in signs[::-1]), sides[::-1]
    return [(sign, Node("+", (x, Node("-", (y,))))) for sign, (x, y) in zip(signs, pairwise(sides), strict=True)]


def _proportional(a: Node, b: Node, positive: bool) -> bool:
    ratio = Node("*", (a, Node("/", (b,))))
    found = [value for point in range(POINTS) if (value := value_at(ratio, point)) is not None]
    if len(found) < 3 or not variables(a) or not found[0] or (positive and (found[0].imag or found[0] < 0)):
        return False
    return all(close(found[0], value) for value in found)


def _same_quantity(a: Node, b: Node) -> bool:
    (x, unit), (y, given_unit) = ((n.args[0], n.text) if n.kind == "quantity" else (n, "") for n in (a, b))
    if unit.startswith("%") != given_unit.startswith("%"):
        # 25% is 0.25, and is how one answers "what percentage?" with 25. But 0.5 may be a probability, and no 0.5%.
        percentage, plain = (x, y) if unit.startswith("%") else (y, x)
        as_fraction = _same_value(_times(percentage, Fraction(1, 100)), plain)
        return as_fraction or (_same_value(x, y) and abs(value_at(plain) or 0) >= 1)
    for degrees, its_unit, radians in ((x, unit, y), (y, given_unit, x)):
        pi = Node("symbol", text=r"\pi")
        if conversion(its_unit or "?", "°") and pi in radians.walk() and pi not in degrees.walk():
            return _same_value(Node("*", (_times(degrees, Fraction(1, 180)), pi)), radians)
    factor = Fraction(1) if unit == given_unit or unit.startswith("%") else conversion(given_unit, unit)
    return factor is not None and _same(x, y if factor == 1 else _times(y, factor))


def _times(node: Node, factor: Fraction) -> Node:
    return Node("*", (node, Node("number", text=str(factor))))


def _same_ratio(a: Node, b: Node) -> bool:
    are_times = all(re.fullmatch(r"\d\d?(:[0-5]\d)+", ":".join(arg.text for arg in node.args)) for node in (a, b))
    if are_times or len(a.args) != len(b.args):
        return _in_order(a.args, b.args)
    return _in_order(*([Node("*", (arg, Node("/", node.args[:1]))) for arg in node.args] for node in (a, b)))


def _same_value(a: Node, b: Node) -> bool:
    """Numbers are compared as they are, and formulas at fixed points: where both are real, if there are enough."""
    if not variables(a) and not variables(b):
        x, y = value_at(a), value_at(b)
        return x is not None and y is not None and (close(x, y) or _rounds(a, b) or _rounds(b, a) or _is_float(a, b))
    kinds = {part.kind for node in (a, b) for part in node.walk()}
    whole = bool(kinds & {"floor", "ceil", "mod"})
    for real in (True, False):
        agreed = 0
        for point in range(POINTS):
            x, y = (value_at(node, point, real=real, whole=whole) for node in (a, b))
            if x is not None and y is not None:
                if not close(x, y):
                    return False
                agreed += 1
            elif x is not None and "abs" in kinds:  # ln x is not ln |x|
                return False
        if agreed >= 3:
            return True
    return False


def _decimal(node: Node) -> tuple[int, int]:
    """The places and the significant digits of a number that is written with a point. Zeros for anything else."""
    node = node.args[0] if node.kind == "-" else node
    if node.kind != "number" or not re.fullmatch(r"\d*\.\d+", node.text):
        return 0, 0
    return len(node.text.partition(".")[2]), len(node.text.replace(".", "").strip("0"))


def _within(a: Node, b: Node, distance: Fraction) -> bool:
    x, y = value_at(a), value_at(b)
    return x is not None and y is not None and abs(inexact(x) - inexact(y)) <= inexact(distance)


def _rounds(decimal: Node, exact: Node) -> bool:
    places, digits = _decimal(decimal)
    # Two decimals are two claims, unless one has all the digits of a float.
    is_exact = not 0 < _decimal(exact)[1] < 15
    return places >= PLACES and digits >= DIGITS and is_exact and _within(decimal, exact, Fraction(1, 2 * 10**places))


def _is_float(a: Node, b: Node) -> bool:
    """Whether one is the other with a float's error in its last digits, as 0.30000000000000004 is 0.3."""
    return any(
        places >= PLACES and digits >= 16 and _within(a, b, abs(value_at(node) or Fraction(0)) / 10**15)
        for node in (a, b)
        for places, digits in [_decimal(node)]
    )


def _is_another_form(item: Node, right: Node) -> bool:
    """Whether it is `right` rounded, or in another unit."""
    return _approximates(item, right) or (right.kind == "quantity" and item.kind != "relation" and _same(right, item))


def _approximates(rough: Node, exact: Node) -> bool:
    """Whether `rough` is a decimal for `exact`, however short, given beside it."""
    rough, exact = (node.args[-1] if node.kind == "relation" else node for node in (rough, exact))
    scale = Fraction(1, 100) if rough.text == "%" != exact.text else Fraction(1)
    rough, exact = (node.args[0] if node.kind == "quantity" else node for node in (rough, exact))
    places = _decimal(rough)[0]
    is_formula = any(part.kind not in ("number", "-") for part in exact.walk()) and not variables(exact)
    return bool(places or scale != 1) and is_formula and _within(_times(rough, scale), exact, scale / 10**places)
