"""The tool-call format of a model: how the prompt presents the tools, and how calls are parsed from a reply."""

import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import Any

from rollgrad.data.chat_template import (
    ANSWERED,
    ARGUMENTS,
    ASKED,
    CALLED,
    KEYS,
    NAMES,
    RESULT,
    TRIAL_TOOLS,
    ChatTemplate,
    Schema,
    calling,
)
from rollgrad.data.template_options import function_of
from rollgrad.data.turn_format import THINK, TurnFormat
from rollgrad.environments.call_syntax import UNREADABLE, CallSyntax, JsonCalls, Untyped, derive_syntax, read_literal
from rollgrad.environments.tools import ToolCall
from rollgrad.errors import UserError
from rollgrad.records import Message

log = logging.getLogger(__name__)

_PYTHON_TAG = "<|python_tag|>"  # Llama 3 opens a call with it, though its templates write none there


class ToolFormat:
    """The chat template's own format wherever it has one. What it lacks is made up for in plain messages."""

    def __init__(self, template: ChatTemplate, turns: TurnFormat, schemas: Sequence[Schema]) -> None:
        if not template.source:
            raise UserError(
                "environment.tools need a chat template, and the tokenizer has none. Use an instruct model."
            )
        self._tokenizer, self._generation_prompt = template.tokenizer, template.trial([ASKED])
        self._thoughts = dict(pair for pair in (THINK, turns.thought) if pair)
        self._thought_mark = re.compile("|".join(map(re.escape, [*self._thoughts, THINK[1]])))
        written, answered = turns.written(CALLED), turns.written(CALLED, ANSWERED)
        self._call_markers = set(turns.marker.findall(written.partition(KEYS[0])[0])) - turns.reply_markers
        self._call_markers |= {_PYTHON_TAG} & template.tokenizer.get_added_vocab().keys()
        self._repeats_name = written.count(NAMES[0]) > 1  # once before the call's first marker
        self._call_ends = tuple(turns.call_ends)
        # Some templates open a thought for the model, and yet write a call with no thought before it.
        self._may_skip_thought = THINK[1] not in (answered or written)

        escapes = "\\\\" in turns.written(calling([(NAMES[0], {KEYS[0]: "\\"})]))
        syntax, expected = derive_syntax(turns.two_calls, escapes), [ToolCall(NAMES[0], ARGUMENTS)]
        self._syntaxes: list[CallSyntax] = [syntax] if syntax else []
        if self._typed(self._scan(written, 0)[0], TRIAL_TOOLS) != expected:
            self._syntaxes = []
        self._has_response_template = self._parse_response(self._scan(written, 0)[1], TRIAL_TOOLS) == expected
        readable = bool(self._syntaxes) or self._has_response_template
        self._shows_results = readable and RESULT in answered
        # Whether the template presents the tools. Otherwise the first message does, and names a format for calls.
        self.native = self._shows_results and template.shows_tools and bool(template.trial([ASKED], tools=schemas))
        if not self.native:
            self._syntaxes.append(JsonCalls())
            self._call_markers.add("<tool_call>")
            lack = "does not show these tools" if self._shows_results else "has no tool calls that can be read"
            _tell_once(template, f"The chat template {lack}, so the first message explains a format for them.")

    def parse(self, reply: str, before: str, schemas: Sequence[Schema]) -> list[ToolCall]:
        """The calls in a reply, outside its thinking. The text `before` the reply may open a thought."""
        position = 0
        skipped = self._may_skip_thought and reply.lstrip().startswith(tuple(self._call_markers))
        for opening, closing in self._thoughts.items():
            if before.rstrip().endswith(opening) and not (skipped and closing == THINK[1]):
                position = _after(closing, reply, 0)
        calls, said = self._scan(reply, position)
        if self._has_response_template and all(call == UNREADABLE for call in calls):
            calls = self._parse_response(said, schemas) or calls
        # A reply that waits for a result is no final reply, even if no call in it can be read.
        tried = reply.endswith(self._call_ends) or any(marker in said for marker in self._call_markers)
        return self._typed(calls, schemas) or [UNREADABLE] * tried

    def observation(self, results: list[Message]) -> list[Message]:
        if self._shows_results:
            return results
        return [
            {"role": "user", "content": "\n".join(f"<tool_response>{m['content']}</tool_response>" for m in results)}
        ]

    def readable(self, messages: list[Message]) -> list[Message]:
        """A chat with calls and results, as plain messages if the template cannot write those."""
        if self._shows_results:
            return messages
        plain: list[Message] = []
        for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
            some = list(run)
            plain += self.observation(some) if are_results else map(_with_calls_as_text, some)
        return plain

    def before_calls(self, said: str, name: str) -> str:
        """The part of a reply, without its thinking, that comes before its first call, which is of `name`."""
        starts = [found.start for syntax in self._syntaxes if (found := syntax.find(said, 0))]
        starts += [said.index(marker) for marker in self._call_markers if marker in said]
        return said[: min(starts, default=0)].removesuffix(name * self._repeats_name).strip()

    def _scan(self, text: str, position: int) -> tuple[list[ToolCall], str]:
        """The calls, and the text without its thoughts. In one pass, since either may quote the other's tags."""
        calls: list[ToolCall] = []
        said = ""
        while True:
            found = min(
                filter(None, (s.find(text, position) for s in self._syntaxes)), key=lambda f: f[0], default=None
            )
            mark = self._thought_mark.search(text, position, found.start if found else len(text))
            if mark and mark[0] in self._thoughts:
                said += text[position : mark.start()]
                position = _after(self._thoughts[mark[0]], text, mark.end())
            elif mark:  # the end of a thought that had no start
                calls, said, position = [], "", mark.end()
            elif found:
                calls, said, position = calls + found.calls, said + text[position : found.end], found.end
            else:
                return calls, said + text[position:]

    def _parse_response(self, text: str, schemas: Sequence[Schema]) -> list[ToolCall]:
        """Parses with the tokenizer's `response_template`, if it has one."""
        if getattr(self._tokenizer, "response_template", None) is None:
            return []
        # The thinking is gone from the text, so it is closed if the template opens it.
        prefix = self._generation_prompt
        closed = "".join(closing for opening, closing in self._thoughts.items() if prefix.rstrip().endswith(opening))
        try:
            message = self._tokenizer.parse_response(closed + text, prefix=prefix, tools=list(schemas))
            functions = [function_of(call) for call in message.get("tool_calls") or ()]
            return [ToolCall(str(function["name"]), function.get("arguments", {})) for function in functions]
        except Exception:  # the text is the model's
            return [UNREADABLE]

    @staticmethod
    def _typed(calls: list[ToolCall], schemas: Sequence[Schema]) -> list[ToolCall]:
        parameters = {function["name"]: function.get("parameters") for function in map(function_of, schemas)}
        typed = []
        for call in calls:
            if isinstance(call.arguments, str):  # JSON text, as OpenAI's API has them
                with suppress(ValueError, RecursionError):
                    call = ToolCall(call.name, json.loads(call.arguments))
            if isinstance(call.arguments, dict):
                declared = _field(parameters.get(call.name), "properties")
                call = ToolCall(call.name, {k: _value(x, _field(declared, k)) for k, x in call.arguments.items()})
            typed.append(call)
        return typed


def call_message(calls: Sequence[ToolCall]) -> list[dict[str, Any]]:
    """The calls as the `tool_calls` of an assistant's message."""
    return [{"type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in calls]


@lru_cache(maxsize=2)
def _tell_once(template: ChatTemplate, text: str) -> None:
    """Once for each template, whatever the tools."""
    log.info(text)


def _with_calls_as_text(message: Message) -> Message:
    calls = (json.dumps(function_of(call), ensure_ascii=False) for call in message.get("tool_calls", ()))
    content = message["content"] + "".join(f"<tool_call>{call}</tool_call>" for call in calls)
    return {"role": message["role"], "content": content}


def _after(closing: str, text: str, position: int) -> int:
    return len(text) if (found := text.find(closing, position)) < 0 else found + len(closing)


def _field(schema: Any, name: str) -> Any:
    return schema.get(name) if isinstance(schema, dict) else None


def _types(schema: Any) -> list[Any]:
    own = _field(schema, "type")
    choices = _field(schema, "anyOf")
    others = [kind for choice in choices for kind in _types(choice)] if isinstance(choices, list) else []
    return [*(own if isinstance(own, list) else [own]), *others, *["null"] * bool(_field(schema, "nullable"))]


def _value(value: Any, schema: Any) -> Any:
    """An `Untyped` value is text if the schema allows text, and otherwise whatever it spells."""
    if not isinstance(value, Untyped):
        return value
    text, types = str(value), _types(schema)
    if "string" not in types or ("null" in types and text in ("null", "None")):
        with suppress(ValueError, RecursionError):
            literal, end = read_literal(text)
            if not text[end:].strip():
                return literal
    return text
