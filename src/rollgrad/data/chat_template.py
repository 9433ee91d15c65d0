"""Renders chats with a tokenizer's template, in the forms that it reads and with one fixed clock."""

import json
import re
import string
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache, cached_property
from typing import Any, Literal

from jinja2 import Environment, meta

from rollgrad.data.messages import message_text, part_text
from rollgrad.errors import brief
from rollgrad.records import Message

Schema = dict[str, Any]  # of one tool
Ending = Literal["reply", "prefill", "closed"]  # a generation prompt, the last message left open, or neither

# Trial chats show what a template does. These texts are looked for in what it renders.
QUESTION, REPLY, THOUGHT, RESULT, FOLLOW_UP = (f"Sentinel{letter}" for letter in "QRTOF")
NAMES, KEYS, VALUE, NUMBER = ("SentinelM", "SentinelN"), ("SentinelA", "SentinelB"), "SentinelV", 70707
ARGUMENTS = {KEYS[0]: VALUE, KEYS[1]: NUMBER}
ASKED: Message = {"role": "user", "content": QUESTION}
_PROPERTIES = {key: {"type": kind, "description": "x"} for key, kind in zip(KEYS, ("string", "integer"), strict=True)}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(KEYS)}
TRIAL_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "x", "parameters": _PARAMETERS}} for name in NAMES
]

# transformers lets only plain data into a template, so `strftime_now` is shadowed by a macro that reads a table.
_CLOCK = """{% macro strftime_now(format) -%}
{% for part in format.split('%%') %}{{ '' if loop.first else '%' }}{% for piece in part.split('%') -%}
{% set size = 2 if piece[:1] in '-_^' else 1 -%}
{{ piece if loop.first else fixed_clock.get(piece[:size], '%' ~ piece[:size]) ~ piece[size:] }}
{%- endfor %}{% endfor %}{% endmacro %}
"""


def call_id(number: int) -> str:
    return f"call{number + 1:05}"  # some templates insist on nine letters and digits


def calling(calls: Sequence[tuple[str, Any]], **fields: Any) -> Message:
    """An assistant's message that makes these calls, each a name and its arguments."""
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    listed = [{"type": "function", "id": call_id(n), "function": function} for n, function in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": listed, **fields}


CALLED = calling([(NAMES[0], ARGUMENTS)])
ANSWERED: Message = {"role": "tool", "name": NAMES[0], "tool_call_id": call_id(0), "content": RESULT}


class ChatTemplate:
    """A tokenizer's chat template. `kwargs` go to every rendering, and `started` is the time that it reads."""

    def __init__(self, tokenizer: Any, kwargs: Mapping[str, Any], started: datetime | None = None) -> None:
        self.tokenizer, self.kwargs = tokenizer, kwargs
        self.started = started or datetime.now()
        self._reads_parts = cache(self._try_parts)

    @cached_property
    def source(self) -> str:
        """The template's text, or that of all its named variants."""
        found = self.tokenizer.chat_template or ""
        return found if isinstance(found, str) else "\n".join(found.values())

    @cached_property
    def variables(self) -> set[str]:
        """The names that the template reads from its keyword arguments, and a few of its own."""
        plain = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", self.source)  # transformers' own tag
        return meta.find_undeclared_variables(Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain))

    def render(self, messages: list[Message], options: Mapping[str, Any], ending: Ending = "reply") -> str:
        """Raises whatever the template does: it is a program."""
        return self._apply([self._adapted(message) for message in messages], options, ending)

    def trial(self, messages: list[Message], ending: Ending = "reply", /, **options: Any) -> str:
        """As `render`, but empty if the template refuses."""
        with suppress(Exception):
            return self.render(messages, options, ending)
        return ""

    @cached_property
    def shows_tools(self) -> bool:
        return NAMES[0] in self.trial([ASKED], tools=TRIAL_TOOLS)

    @cached_property
    def shows_bare_tools(self) -> bool:
        """Whether it also reads a schema that is not wrapped in `{"type": "function", "function": ...}`."""
        text = self.trial([ASKED], tools=[TRIAL_TOOLS[0]["function"]])
        return NAMES[0] in text and KEYS[0] in text

    def _apply(self, messages: list[Message], options: Mapping[str, Any], ending: Ending) -> str:
        options = {**self.kwargs, "tools": None, **options}
        if "strftime_now" in self.source:
            own = self.tokenizer.get_chat_template(None, options["tools"])
            options |= {"chat_template": _CLOCK + own, "fixed_clock": self._clock}
        options |= {"add_generation_prompt": ending == "reply", "continue_final_message": ending == "prefill"}
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def _tried(self, messages: list[Message], **options: Any) -> str:
        with suppress(Exception):
            return self._apply(messages, options, "reply")
        return ""

    @cached_property
    def _clock(self) -> dict[str, str]:
        table = {}
        for code in (flag + letter for flag in ("", "-", "_", "^") for letter in string.ascii_letters):
            with suppress(ValueError):  # platforms differ in the codes that they know
                table[code] = self.started.strftime(f"%{code}")
        return table

    def _adapted(self, message: Message) -> Message:
        message = message | ({"content": self._content(message)} if "content" in message else self._no_content)
        calls = message.get("tool_calls")
        if calls == []:  # templates ask whether the field is there
            del message["tool_calls"]
        elif isinstance(calls, list):
            message["tool_calls"] = [self._call(call) for call in calls]
        return message

    def _content(self, message: Message) -> str | list[Any]:
        """A template that expects the other form of content writes nothing, or Python's repr."""
        content, role = message.get("content", ""), message["role"]
        if not isinstance(content, str):
            if self._needs_own_parts and any(isinstance(x, dict) and x.keys() - {"type", "text"} for x in content):
                return content
            others = [part for part in content if part_text(part) is None]
            if not others and len(content) > 1 and not self._needs_parts and self._reads_parts(role):
                return [{"type": "text", "text": part_text(part)} for part in content]  # it has its own separator
            typed = [part["type"] for part in others if isinstance(part, dict) and "type" in part]
            if typed and not self._reads_parts(role):
                raise ValueError(f"it does not read a part of type {brief(typed[0])}")
            if others and role != "tool" and not self._reads_parts(role):  # a tool's result may be any list
                raise ValueError(f"it does not read the part {brief(others[0])}")
            if others:
                return content
        return [{"type": "text", "text": message_text(message)}] if self._needs_parts else message_text(message)

    @cached_property
    def _needs_parts(self) -> bool:
        return QUESTION not in self._tried([ASKED]) and self._reads_parts("user")

    @cached_property
    def _needs_own_parts(self) -> bool:
        """Whether it reads neither a string nor plain text parts, as one that needs each part's language does."""
        return QUESTION not in self._tried([ASKED]) and not self._reads_parts("user")

    @cached_property
    def _no_content(self) -> Message:
        """How a message that has only calls must say so: with no content, an empty one, or None."""

        def merit(form: Message) -> tuple[bool, bool]:
            text = "".join(self._tried_calls(form))
            return VALUE in text, bool(text)

        forms: list[Message] = [{}, {"content": self._content({"role": "assistant"})}, {"content": None}]
        return max(forms, key=merit)

    def _tried_calls(self, content: Message) -> list[str]:
        """A call with its arguments as an object, and one with them as JSON text."""
        calls = (calling([(NAMES[0], arguments)])["tool_calls"] for arguments in (ARGUMENTS, json.dumps(ARGUMENTS)))
        return [self._tried([ASKED, {"role": "assistant", "tool_calls": each, **content}, ANSWERED]) for each in calls]

    def _try_parts(self, role: str) -> bool:
        message = {"role": role, "content": [{"type": "text", "text": text} for text in (REPLY, RESULT)]}
        chats = {"system": [message, ASKED], "user": [message], "assistant": [ASKED, message, ASKED]}
        if role == "tool":
            chats[role] = [ASKED, self._adapted(CALLED), ANSWERED | message]
        text = self._tried(chats.get(role, [ASKED, message]))
        return REPLY in text and RESULT in text and not re.search(r"""["']text\\?["']""", text)

    def _call(self, call: Any) -> Any:
        """Arguments come as an object or as JSON text, and most templates read only one of the two."""
        function = call.get("function") if isinstance(call, dict) else None
        if not isinstance(function, dict) or type(arguments := function.get("arguments")) in self._argument_types:
            return call
        if arguments is None:  # Arrow has no empty object
            return self._call(call | {"function": function | {"arguments": {}}})
        with suppress(ValueError, TypeError):
            arguments = (
                json.loads(arguments) if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            )
        return call | {"function": function | {"arguments": arguments}}

    @cached_property
    def _argument_types(self) -> tuple[type, ...]:
        as_object, as_text = self._tried_calls(self._no_content)
        if VALUE not in as_object:
            return (str,) if VALUE in as_text else (dict, str)
        return (dict, str) if as_text == as_object else (dict,)
