"""Reads tool calls in the syntax that a chat template writes, which is worked out from a call that it has written.

Templates write a call as one JSON object, or as a name followed by its arguments. Those are a literal (JSON, or a
dialect with bare keys), or a pair of tags around each value.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from rollgrad.data.chat_template import KEYS, NAMES, NUMBER, VALUE
from rollgrad.environments.tools import ToolCall

UNREADABLE = ToolCall("", None)
_NAME = r"(?P<name>[\w.-]++)"
_LAST_TAG = re.compile(r"(?:<[^<]*|\[[A-Z_]+\][^<\]]*)$")
_LITERAL_PIECE = (
    r"""(?P<quoted>"(?>(?:[^"\\]|\\.)*)"|'(?>(?:[^'\\]|\\.)*)')|(?P<sign>[][(){},:=])"""
    r"""|(?P<key>[^][(){},:="']{1,200}+)(?=[:=])|(?P<word>[\w.+-]+)"""
)
_TO_JSON = {"(": "[", ")": "]", "=": ":", "True": "true", "False": "false", "None": "null"}

# From a text and the place where a call's arguments begin, to their values and their end. Raises ValueError.
ArgumentReader = Callable[[str, int], tuple[Any, int]]


class Untyped(str):
    """A value between tags, where 7 and "7" look the same. The tool's schema decides."""


class Found(NamedTuple):
    start: int
    end: int
    calls: list[ToolCall]


class CallSyntax(Protocol):
    def find(self, text: str, position: int) -> Found | None:
        """The next call from `position` on, or the next list of calls."""


@dataclass(frozen=True)
class JsonCalls:
    """Objects with a name and arguments, whatever tags are around them."""

    name: str = "name"
    arguments: str = "arguments"
    first: str = "name"  # the key that the template writes first

    def find(self, text: str, position: int) -> Found | None:
        holders = (self.arguments, "arguments", "parameters")
        opening = re.compile(rf'\{{\s*"(?:{"|".join((self.name, self.first, "type", "id", *holders))})"\s*:')
        both_keys = re.compile(rf'\{{\s*"{self.name}"\s*:\s*"[^"]*"\s*,\s*"(?:{"|".join(holders)})"')
        for found in opening.finditer(text, position):
            try:
                value, end = json.JSONDecoder().raw_decode(text, found.start())
            except (ValueError, RecursionError):
                if both_keys.match(text, found.start()):
                    return Found(found.start(), found.end(), [UNREADABLE])
                continue
            if isinstance(value.get(self.name), str) and (held := [value[key] for key in holders if key in value]):
                return Found(found.start(), end, [ToolCall(value[self.name], held[0])])
        return None


@dataclass(frozen=True)
class NamedCalls:
    """An opening, a name, and then the arguments."""

    opening: re.Pattern[str]
    head: re.Pattern[str]  # from the name up to the arguments
    arguments: ArgumentReader
    separator: re.Pattern[str] | None  # between calls that share one opening

    def find(self, text: str, position: int) -> Found | None:
        if not (opened := self.opening.search(text, position)):
            return None
        calls, end = [], opened.end()
        with suppress(ValueError, RecursionError):
            while head := self.head.match(text, end):
                arguments, end = self.arguments(text, head.end())
                calls.append(ToolCall(head["name"], arguments))
                if not (more := self.separator and self.separator.match(text, end)):
                    return Found(opened.start(), end, calls)
                end = more.end()
        return Found(opened.start(), end, [*calls, UNREADABLE])


def derive_syntax(written: str, escapes: bool) -> CallSyntax | None:
    """The syntax of `written`, a reply with the trial calls. `escapes`: whether its strings escape a backslash."""
    name = re.search(rf'"(\w+)":\s*"{NAMES[0]}"', written)
    arguments = re.search(rf'"(\w+)":\s*\{{\s*"{KEYS[0]}"', written)
    if name and arguments and (first := re.search(r'\{\s*"(\w+)"', written)):
        return JsonCalls(name[1], arguments[1], first[1])
    pattern = f"(.*){NAMES[0]}(.*?){KEYS[0]}(.*?){VALUE}(.*?){KEYS[1]}(.*?){NUMBER}(.*)"
    if not (parts := re.match(pattern, written, re.DOTALL)):
        return None
    before, after_name, before_text, between, before_number, after = parts.groups()
    opening = found[0] if (found := _LAST_TAG.search(before)) else before
    if not opening.strip():
        return None
    separator = None
    if bracket := re.search(r"""[{(]\s*["']?$""", after_name):
        head = _loosely(after_name[: bracket.start()])
        if tag := _LAST_TAG.search(after_name[: bracket.start()]):  # models vary what comes before the last tag
            head = r"[^{]{0,100}?" + _loosely(tag[0])
        quote = before_text.lstrip("\"'").lstrip(":= ")
        is_json = bracket[0].endswith('"')
        reader: ArgumentReader = json.JSONDecoder().raw_decode if is_json else _literal_reader(quote, escapes)
        to_next, second, _ = after[1:].partition(NAMES[1])
        if second and opening.strip() not in to_next:
            separator = re.compile(r"[\s,;]*" + _loosely(to_next.lstrip(",")) + r"(?=\w)")
    elif key_tag := _LAST_TAG.search(between):
        head, value_end = _loosely(after_name.removesuffix(key_tag[0])), between[: key_tag.start()]
        call_end = after.lstrip().removeprefix(value_end.strip()).partition(">")[0] + ">"
        reader = _tag_reader(key_tag[0], before_text, before_number, value_end, call_end)
    else:
        return None
    return NamedCalls(re.compile(_loosely(opening).removeprefix(r"\s*")), re.compile(_NAME + head), reader, separator)


def read_literal(text: str, position: int = 0, raw: str = "(?P<raw>(?!))") -> tuple[Any, int]:
    """A JSON or Python value, whose keys may be bare, or Python's keyword arguments. `raw` matches other strings."""
    piece, pieces, depth = re.compile(rf"\s*+(?:{raw}|{_LITERAL_PIECE})", re.DOTALL), [], 0
    while found := piece.match(text, position):
        position, own = found.end(), found[found.lastgroup or 0]
        if found.lastgroup in ("raw", "key"):
            pieces.append(json.dumps(own if found.lastgroup == "raw" else own.strip()))
        elif found.lastgroup == "quoted":
            pieces.append(
                '"' + re.sub(r'\\(x[0-9a-f]{2}|U000[0-9a-f]{5}|.)|"', _json_escape, own[1:-1], flags=re.S) + '"'
            )
        else:
            depth += (own in ("(", "[", "{")) - (own in (")", "]", "}"))
            pieces.append(_TO_JSON.get(own, own))
        if not depth:
            if pieces[0] == "[" and own == ")" and (len(pieces) == 2 or pieces[2] == ":"):
                pieces[0], pieces[-1] = "{", "}"
            return json.loads(" ".join(pieces), strict=False), position
    raise ValueError("the value does not end")


def _json_escape(found: re.Match[str]) -> str:
    escaped = found[1] or '"'
    if len(escaped) > 1:
        return json.dumps(chr(int(escaped[1:], 16)))[1:-1]
    return "'" if escaped == "'" else f"\\{escaped}" if escaped in '"\\/bfnrtu' else f"\\\\{escaped}"


def _literal_reader(quote: str, escapes: bool) -> ArgumentReader:
    mark = re.escape(quote)
    if len(quote) > 1:  # a token of its own
        return partial(read_literal, raw=f"{mark}(?P<raw>.*?){mark}")
    if escapes or not quote:
        return read_literal
    # With nothing escaped, a string ends at the quote that the next argument or the end of the call follows.
    return partial(
        read_literal, raw=rf"(?<==){mark}(?P<raw>.*?){mark}(?=\s*,\s*\w+=|\)\s*(?:,\s*[\w.-]+\(|\]?\s*(?:<|$)))"
    )


def _tag_reader(key_tag: str, before_text: str, before_number: str, value_end: str, call_end: str) -> ArgumentReader:
    # The line breaks that the template puts around a value are not part of it. Any others are.
    text_start, other_start = (_loosely(each).removesuffix(r"\s*") for each in (before_text, before_number))
    first, last = r"\n?" * before_text.endswith("\n"), r"\n?" * value_end.startswith("\n")
    argument = re.compile(
        rf"{_loosely(key_tag)}(?P<key>[^<>\"\n]+?)(?:(?P<text>{text_start})|{other_start}){first}(?P<value>.*?){last}"
        rf"{re.escape(value_end.strip())}(?={_loosely(key_tag)}|{_loosely(call_end)})",
        re.DOTALL,
    )
    closing = re.compile(_loosely(call_end))

    def read(text: str, position: int) -> tuple[Any, int]:
        arguments = {}
        while found := argument.match(text, position):
            if f"\n{key_tag.strip()}" in found["value"]:
                raise ValueError("a value is not closed, and runs on into the next")
            is_text = found["text"] is not None and before_text != before_number
            arguments[found["key"]], position = found["value"] if is_text else Untyped(found["value"]), found.end()
        if not (closed := closing.match(text, position)):
            raise ValueError("the call does not end")
        return arguments, closed.end()

    return read


def _loosely(text: str) -> str:
    """A pattern for `text` that allows any white space around it and between its words and tags."""
    return r"\s*".join(["", *map(re.escape, text.replace("><", "> <").split()), ""]).replace(r"\s*\s*", r"\s*")
