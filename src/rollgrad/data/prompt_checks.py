"""Warns where the model would read another prompt than the user meant. Each kind of warning is given once."""

import json
import logging
import re
from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache
from typing import Any

from rollgrad.data.chat_template import ASKED, ChatTemplate, Ending
from rollgrad.data.messages import message_text, part_text, usual_role
from rollgrad.data.template_options import TemplateOptions, function_of
from rollgrad.data.turn_format import THINK
from rollgrad.errors import brief
from rollgrad.records import Message

log = logging.getLogger(__name__)

_REASONING = ("reasoning_content", "reasoning", "thinking")
_FINISHED = re.compile(r"([.!?\d}$)]|</\w+>)\s*$")


class PromptChecks:
    """`key` names the data, and `index` is a row's."""

    def __init__(self, template: ChatTemplate, key: str) -> None:
        self._template, self._key = template, key
        self._said: set[object] = set()
        self._left_out: dict[object, set[tuple[int, str]]] = {}  # by the shape of a chat
        self._is_taken_for_true = cache(self._renders_as_true)

    def warn(self, kind: object, index: int, text: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            log.warning(f"{self._key} row {index + 1}: {text}")

    def check_kwargs(self, index: int, kwargs: Mapping[str, Any]) -> None:
        for name, value in kwargs.items():
            if isinstance(value, str) and value.lower() == "false":
                text = f"{name} is the text {value!r}, which a template takes for true. Remove the quotes."
                self.warn(("quoted", name), index, f"in chat_template_kwargs, {text}")
            elif str(value).lower() in ("no", "off", "0") and self._is_taken_for_true(name, value):
                text = f"{name} is {value!r}, which the chat template takes for true. Write false."
                self.warn(("quoted", name), index, f"in chat_template_kwargs, {text}")
            if name not in self._template.variables and ("name", name) not in self._said:
                near = get_close_matches(name, self._template.variables - kwargs.keys(), n=1, cutoff=0.65)
                cure = f"Did you mean {near[0]}?" if near else "Remove it."
                text = f"the chat template does not read {brief(name)}, so it has no effect. {cure}"
                self.warn(("name", name), index, f"in chat_template_kwargs, {text}")

    def check_rendered(
        self, index: int, messages: list[Message], options: TemplateOptions, ending: Ending, rendered: str
    ) -> None:
        """Warns of each kind of message whose text is not in `rendered`."""
        pieces = [_pieces(message) for message in messages]
        shape = (tuple((m["role"], *own) for m, own in zip(messages, pieces, strict=True)), bool(options.tools))
        if shape not in self._left_out:
            self._left_out[shape] = self._always_left_out(messages, options, ending)
        for number, (message, own) in enumerate(zip(messages, pieces, strict=True)):
            if (role := usual_role(message)) != message["role"] and message["role"] not in self._template.source:
                text = f"the chat template does not know the role {message['role']!r}. Rename it to {role!r}."
                self.warn(("role", message["role"]), index, text)
            for piece, texts in own.items():
                if (number, piece) in self._left_out[shape] or not all(_is_in(text, rendered) for text in texts):
                    self.warn(
                        (message["role"], piece),
                        index,
                        f"the chat template leaves out or changes the {piece} of message {number + 1}, whose role is "
                        f"{brief(message['role'])}: {brief(' '.join(texts))}. If the model should read that, put it "
                        "in the content of a user message.",
                    )
        prefill = message_text(messages[-1]).strip() if ending == "prefill" else ""
        if prefill.startswith(THINK[0]) and rendered.rpartition(prefill)[0].rstrip().endswith(THINK[1]):
            text = "the chat template closes a thought before the prefill opens one, so the reply has two."
            self.warn("two thoughts", index, f"{text} Give the whole prompt as a string.")
        for name in (function_of(schema)["name"] for schema in options.tools):
            if not _is_in(name, rendered):
                text = f"the chat template leaves out the tool {brief(name)}. Describe it in a user message."
                self.warn("tool", index, text)

    def check_reply(self, index: int, message: Message, written: str) -> None:
        """Warns of a part of a demonstration that is not in the text that is trained on."""
        for piece, texts in _pieces(message).items():
            parts = [part for text in texts for part in re.split("|".join(THINK), text)]  # a template may respace those
            if not all(_is_in(part, written) for part in parts):
                text = f"the chat template leaves out or changes the {piece} of a reply, so that is not trained on"
                self.warn(("reply", piece), index, f"{text}: {brief(' '.join(texts))}. Put it in the reply's content.")

    def _renders_as_true(self, name: str, value: Any) -> bool:
        own, on, off = (self._template.trial([ASKED], **{name: each}) for each in (value, True, False))
        return own == on != off

    def _always_left_out(
        self, messages: list[Message], options: TemplateOptions, ending: Ending
    ) -> set[tuple[int, str]]:
        """Renders the chat with texts that cannot be in it by chance, as a short or a repeated one can."""
        marked = []
        for number, message in enumerate(messages):
            own = {name: f"Sentinel{number}r" for name in _REASONING if message.get(name)}
            own |= {"content": f"Sentinel{number}c"} if "text" in _pieces(message) else {}
            call = {"function": {"name": f"Sentinel{number}f", "arguments": {"a": 1}}}
            calls = [each | call for each in _calls(message)]
            marked.append(message | own | ({"tool_calls": calls} if calls else {}))
        text = self._template.trial(marked, ending, **options.keywords)
        found = ((n, piece, texts[0]) for n, message in enumerate(marked) for piece, texts in _pieces(message).items())
        return {(n, piece) for n, piece, mark in found if text and mark not in text and piece != "other parts"}


class ChatEndings:
    """Tells a worked answer at the end of the prompts from a prefill, which is the same few words in every row."""

    def __init__(self) -> None:
        self._first: tuple[int, list[Message]] | None = None
        self.chats = 0
        self._rows, self._chats_differ, self._replies_differ = 0, False, False

    def add(self, index: int, messages: list[Message]) -> None:
        self.chats += 1
        if usual_role(messages[-1]) == "assistant" and _pieces(messages[-1]):
            self._first = self._first or (index, messages)
            self._rows += 1
            self._chats_differ |= messages != self._first[1]
            self._replies_differ |= messages[-1] != self._first[1][-1]

    def warn_of_answers(self, key: str) -> None:
        if self._first is None:
            return
        last = self._first[1][-1]
        text = message_text(last)
        shown = brief(text or _pieces(last))
        is_opening = last["role"] == "assistant" and not _calls(last) and not _FINISHED.search(text)
        if self._replies_differ or not self._chats_differ or not is_opening:
            log.warning(
                f"{key} row {self._first[0] + 1}: the prompt ends with the assistant's message {shown}, which "
                f"the model will read and continue (rows that end so: {self._rows:,}). If it is the answer, set "
                "data.final_assistant_message=drop. If it is a prefill, set data.final_assistant_message=continue."
            )


def _calls(message: Message) -> list[dict[str, Any]]:
    calls = message.get("tool_calls")
    return [call for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []


def _pieces(message: Message) -> dict[str, list[str]]:
    """The texts of a message that the model should read, by what a warning calls them."""
    content = message.get("content", "")
    pieces = {
        "text": [content] if isinstance(content, str) else [part_text(part) or "" for part in content],
        "other parts": [] if isinstance(content, str) else _strings([x for x in content if part_text(x) is None]),
        "reasoning": [message[name] for name in _REASONING if isinstance(message.get(name), str)][:1],
        "tool calls": [str(function_of(call).get("name", "")) for call in _calls(message)],
    }
    return {piece: texts for piece, texts in pieces.items() if any(text.strip() for text in texts)}


def _strings(value: Any) -> list[str]:
    """The texts in parts of any form, without their types and ids."""
    if isinstance(value, dict):
        value = [item for name, item in value.items() if not re.fullmatch(r"type|signature|(\w+_)?id", str(name))]
    if isinstance(value, list):
        return [text for item in value for text in _strings(item)]
    return [value] if isinstance(value, str) else []


def _is_in(text: str, rendered: str) -> bool:
    """A template may trim a text, change its white space, or quote it as JSON."""
    if text.strip() in rendered:
        return True
    forms = (text, json.dumps(text, ensure_ascii=False)[1:-1], json.dumps(text)[1:-1])
    return any("".join(form.split()) in "".join(rendered.split()) for form in forms)
