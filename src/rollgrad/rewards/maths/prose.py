"""Finds the values in running text: numbers, formulas and the letters of choices, and those linked to them."""

import re
from typing import Literal, NamedTuple

from rollgrad.rewards.maths.notation import choice, plain_text
from rollgrad.rewards.maths.parser import parse
from rollgrad.rewards.maths.units import SCALES, is_unit

Kind = Literal["number", "letter", "text"]  # what is looked for. A formula counts as a number

DELIMITED = (
    r"\$\$(?s:.){1,500}?\$\$|\\\[(?s:.){1,500}?\\\]|\\\(.{1,500}?\\\)"
    # Two prices in a line are no pair of delimiters.
    r"|(?<![\\\d])\$(?:(?=\S)(?:\\.|[^$\n\\]){1,500}?(?<=\S)| [^$\n]{1,500}? )\$(?!\d)"
)
CORRECTION = re.compile(
    r"(?i)\b(?:wait|actually|oops|sorry|mistake|mis(?:count|calculat|read)|wrong|incorrect|correction|second thought"
    r"|rather(?! than)|instead(?! of)|no[,.])"
)

_BRACES = r"\{(?:[^{}\n]|\{(?:[^{}\n]|\{[^{}\n]*\})*\})*\}"
_DIGITS = r"(?:\d{1,3}(?:(?:,|\{,\}|\\,| )\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:[eE][-+]?\d+)?|(?<![\w.])\.\d+"
_VARIABLE = r"[a-z](?![A-Za-z])"
# Atomic groups, as Python before 3.11.5 can end a possessive repeat of a group in the wrong place.
_OPERAND = (
    rf"(?>(?:(?:\\?\$|[€£¥₹])?(?:{_DIGITS})(?: \d+/\d+|{_VARIABLE}|!(?= ?[-+*/=]))?|[π√¼-¾⅐-⅞⁰¹²³⁴-⁹⁻]|pi\b"
    rf"|sqrt\([^()\n]*\)|\\(?:[dt]?frac|sqrt|pi|infty|binom)(?:{_BRACES})*|\^{_BRACES}"
    r"|[(\[]-?[\d∞][-+*/^\d∞., ]*[)\]]|\([a-z] ?[-+] ?\d+\))+)"
)
_OPERATOR = r"(?: ?(?:[-+*/^<>≤≥±\u00d7\u00f7\u2212]|\\times|\\cdot) ?|:| x )"
_SIGN = r"(?<![\w)])(?:\\?\$)?[-\u2212\u2013±]"
_NUMBER = (
    rf"(?<![A-Za-z_\d])(?:{_VARIABLE}(?:\^| [-+] | ?[<>≤≥]=? ?))?(?:{_SIGN})?{_OPERAND}"
    rf"(?>(?:{_OPERATOR}=? ?-?(?:{_OPERAND}|{_VARIABLE}))*)"
)
# "A" and "I" are also words.
_LETTER = r"\([A-J]\)|(?<![\w'\\])(?:[B-HJ]|[AI](?! (?!or\b|and\b|is\b|because\b)[a-z]))(?![\w'])"
_VALUES = {
    kind: re.compile(rf"(?<![\w)])\*\*(?P<bold>[^*\n]{{1,200}})\*\*|(?P<maths>{DELIMITED})|{plain}")
    for kind, plain in {"number": _NUMBER, "letter": _LETTER, "text": "(?!)"}.items()
}
_SUFFIX = re.compile(rf" ?(?:\\?%|percent\b|(?:{'|'.join(SCALES)})\b)")
_UNIT = re.compile(r" ?(?:(?:square|cubic|sq) )?(°|(?!in\b)[A-Za-z]+\b)(?:\^\d|[²³]|(?:/| per | an? )[a-z]+)?")
_DENIED_BEFORE = re.compile(
    r"(?i)(?:\bnot|n't|\bnever|\bcannot|\bthan)(?: be| equal(?: to)?)?[ $*\\(]*\Z|(?:≠|\\neq?|!=) ?\Z"
)
_DENIED_AFTER = re.compile(r" is (?:wrong|incorrect|not (?:right|correct|the answer))")
_ASIDE = re.compile(
    r"(?i)\b(?:in|in the|after|over|all|each|every|per|when|if|step|equation|since|because|ways to \w+) \Z"
    r"| \([a-z]{2,} [^()]*\Z"
)
_ARTICLE = re.compile(r"(?:an?|as|at|by|my) (?!and|sin|cos|tan|log|mod)[a-z]{3}")  # "an integer" is no product
_LABEL = re.compile(r"(?<![\w\\+*/^-])(?<![-+*/] )[A-Za-z](?:_\{?\w\}?)? ?= ?\Z")
_HEDGE = r"(?:maybe|perhaps|possibly|alternatively|else|also|it|the|answer|is|s|could|might|may|be)"
_LINK = re.compile(
    r"(?i)[,; ]*(?:and|[,;])"
    rf"|(?P<or>[,;. ]*(?:(?:and )?or|but(?=.* also)|alternatively|maybe|perhaps|possibly)(?:[, ]+{_HEDGE})*[, ]*)"
)


class Span(NamedTuple):
    start: int
    end: int
    value: str
    bold: bool = False


def is_value(text: str, kind: Kind) -> bool:
    """Whether all of it is a choice, or a formula with no words but a name on the left and a unit on the right."""
    if kind != "number":
        return kind == "letter" and bool(choice(text)[0]) and "\n" not in text
    if _ARTICLE.match(text):
        return False
    if (tree := parse(text)) is None or (re.search(r"\w\s*\n\W*\w", text) and r"\begin" not in text):
        return False
    names = {part.args[0] for part in tree.walk() if part.kind == "relation"}
    return not any(part.kind == "word" and part not in names for part in tree.walk())


def values_in(text: str, kind: Kind, start: int = 0, end: int | None = None) -> list[Span]:
    """The values in a stretch of text, but for those that it denies."""
    spans: list[Span] = []
    for found in _VALUES[kind].finditer(text, start, len(text) if end is None else end):
        value, stop = found["bold"] or found[0], found.end()
        if _DENIED_BEFORE.search(before(text, found.start())) or _DENIED_AFTER.match(text, stop):
            continue
        if kind != "text" and found["bold"] and not is_value(value, kind):
            if not re.match(r"(?i)(?:step|part|case) \w+|\d+\. ", value):
                spans += [span._replace(bold=True) for span in values_in(text, kind, *found.span("bold"))]
            continue
        if kind == "letter" and not is_value(value, kind):
            continue
        if kind == "number":
            if spans and re.fullmatch(r"\W*[A-Za-z]\W*", value):  # "58 is the value of $x$"
                continue
            if suffix := _SUFFIX.match(text, stop):
                value, stop = value + suffix[0], suffix.end()
            elif (unit := _UNIT.match(text, stop)) and is_unit(unit[1]):
                value, stop = rf"{value} \text{{{unit[0]}}}", unit.end()
            value = re.sub(r"^([\d.]+)([mgsh])$", r"\1 \2", value)  # outside a formula, 5m is five metres
        spans.append(Span(found.start(), stop, value, bool(found["bold"])))
    return spans


def conclusion(text: str, spans: list[Span]) -> int:
    """The index of the value that a text ends on: in bold in its last paragraph, or else in its last sentence."""
    paragraph = text.rfind("\n\n", 0, spans[-1].start)
    sentence = max((found.end() for found in re.finditer(r"[.!?]\** |\n", text[: spans[-1].start])), default=0)
    correction = max((found.start() for found in CORRECTION.finditer(text)), default=-1)

    def rank(n: int) -> tuple[bool, bool, int]:
        start = spans[n].start
        is_aside = start < sentence or _ASIDE.search(before(text, start))
        return spans[n].bold and start > max(paragraph, correction), not is_aside, n

    return max(range(len(spans)), key=rank)


def link(text: str, left: Span, right: Span) -> str:
    """Gives `or` or `and` if nothing else stands between two values, and otherwise an empty string."""
    gap = text[left.end : right.start]
    if len(gap) > 80:
        return ""
    if (noun := re.match(r" [a-z]{3,}(?=,? or )", gap)) and text.startswith(noun[0], right.end):
        gap = gap[noun.end() :]  # "12 apples or 13 apples"
    gap = plain_text(_LABEL.sub("", gap.rstrip("$ ")) + " #")
    found = _LINK.fullmatch(re.sub(r"[*()#']", " ", gap).strip())
    return "" if not found else "or" if found["or"] else "and"


def linked(text: str, spans: list[Span], index: int) -> list[Span]:
    """The value at `index` with those that are listed beside it: the parts of an answer, or a hedge."""
    first = last = index
    while first and link(text, spans[first - 1], spans[first]):
        first -= 1
    while last + 1 < len(spans) and link(text, spans[last], spans[last + 1]):
        last += 1
    return spans[first : last + 1]


def as_list(text: str, spans: list[Span]) -> str:
    """Several values as one answer, each with the `x =` in front of it."""
    if len(spans) == 1:
        return spans[0].value
    labels = [_LABEL.search(before(text, span.start).rstrip("$")) for span in spans]
    return ", ".join(f"{label[0] if label else ''}{span.value}" for label, span in zip(labels, spans, strict=True))


def before(text: str, position: int) -> str:
    return text[max(position - 40, 0) : position]
