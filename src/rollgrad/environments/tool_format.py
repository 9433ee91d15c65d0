"""The tool-call format: how the prompt presents the tools, and how calls are parsed from a reply."""

import json
import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from rollgrad.environments.tools import ToolCall
from rollgrad.errors import UserError
from rollgrad.records import Message

log = logging.getLogger(__name__)

Schemas = Sequence[dict[str, Any]]
Parser = Callable[[str], list[ToolCall]]

CALL_ID = "call00001"  # some templates insist on nine letters and digits
_UNREADABLE = ToolCall("", None)
_OBJECT = re.compile(r'\{\s*"(?:name|arguments|parameters)"\s*:')
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*?)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_INSTRUCTIONS = (
    "You can call these tools:\n{tools}\nTo call one, write:\n"
    '<tool_call>{{"name": "the name of the tool", "arguments": {{"its argument": "the value"}}}}</tool_call>'
)


@dataclass(frozen=True)
class ToolFormat:
    schemas: Schemas
    native: bool  # the chat template's own; otherwise a system message, with the results as the user's messages
    parser: Parser

    def parse(self, reply: str) -> list[ToolCall]:
        """The tool calls in a reply. Those inside its thinking do not count."""
        said = reply.rpartition("</think>")[2].partition("<think>")[0]
        return self.parser(said) or [_UNREADABLE] * ("<tool_call>" in said)

    def present(self, messages: list[Message]) -> tuple[list[Message], dict[str, Any]]:
        """The messages and keywords for `apply_chat_template`."""
        if self.native:
            return messages, {"tools": list(self.schemas)}
        text = _INSTRUCTIONS.format(tools="\n".join(json.dumps(schema["function"]) for schema in self.schemas))
        # In the first message, whatever its role: some templates refuse a system message.
        first, own = messages[0], messages[0].get("content", "")
        content = f"{text}\n\n{own}" if isinstance(own, str) else [{"type": "text", "text": f"{text}\n\n"}, *own]
        return [first | {"content": content}, *messages[1:]], {}

    def observation(self, results: list[Message]) -> list[Message]:
        if self.native:
            return results
        return [
            {"role": "user", "content": "\n".join(f"<tool_response>{m['content']}</tool_response>" for m in results)}
        ]


def call_message(calls: Sequence[ToolCall]) -> list[dict[str, Any]]:
    """The calls as the `tool_calls` of an assistant's message."""
    return [{"type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in calls]


def choose_tool_format(tokenizer: Any, schemas: Schemas) -> ToolFormat:
    """The chat template's format, if it shows the tools and their results, and a call that it writes can be parsed."""
    if not tokenizer.chat_template:
        raise UserError("environment.tools need a chat template, and the tokenizer has none. Use an instruct model.")
    name = schemas[0]["function"]["name"]
    example = ToolCall(name, {"trial": "Sentinel0"})
    question: list[Message] = [{"role": "user", "content": "Sentinel1"}]
    called = {"role": "assistant", "content": "", "tool_calls": [call_message([example])[0] | {"id": CALL_ID}]}
    result = {"role": "tool", "name": name, "tool_call_id": CALL_ID, "content": "Sentinel2"}
    render = partial(tokenizer.apply_chat_template, tools=list(schemas), tokenize=False)
    with suppress(Exception):  # a template is a program, and can raise anything
        shown, opened = render(question), render(question, add_generation_prompt=True)
        written = render([*question, called]).rpartition("Sentinel1")[2]
        if name in shown and "Sentinel2" in render([*question, called, result], add_generation_prompt=True):
            written = written.removeprefix(opened.rpartition("Sentinel1")[2])
            for parser in (partial(_parse_with_template, tokenizer, schemas, opened), _parse_json, _parse_xml):
                if (found := ToolFormat(schemas, True, parser)).parse(written) == [example]:
                    return found
    log.info("The chat template has no tool calls that can be read, so the first message explains a format for them.")
    return ToolFormat(schemas, False, _parse_json)


def _parse_with_template(tokenizer: Any, schemas: Schemas, prefix: str, text: str) -> list[ToolCall]:
    if getattr(tokenizer, "response_template", None) is None:
        return []
    try:
        # The thinking is gone from the text, so it is closed if the template opens it.
        closed = "</think>" * prefix.rstrip().endswith("<think>")
        message = tokenizer.parse_response(closed + text, prefix=prefix, tools=list(schemas))
        functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
        return [ToolCall(str(function["name"]), function.get("arguments", {})) for function in functions]
    except Exception:  # the text is the model's
        return [_UNREADABLE]


def _parse_json(text: str) -> list[ToolCall]:
    """Objects with a name and arguments, whatever tags are around them."""
    calls, start = [], 0
    while found := _OBJECT.search(text, start):
        try:
            value, start = json.JSONDecoder().raw_decode(text, found.start())
        except (ValueError, RecursionError):
            start = found.end()
            continue
        if isinstance(value.get("name"), str) and value.keys() & {"arguments", "parameters"}:
            calls.append(ToolCall(value["name"], value.get("arguments", value.get("parameters"))))
    return calls


def _parse_xml(text: str) -> list[ToolCall]:
    return [ToolCall(name, dict(_PARAMETER.findall(body))) for name, body in _FUNCTION.findall(text)]
