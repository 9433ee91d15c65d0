"""Tokenizes what goes between two replies: an observation and its chat markup. Sampled ids are never re-encoded."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from rollgrad.data.chat_template import ASKED, REPLY, ChatTemplate, call_id, calling
from rollgrad.data.detokenizer import Detokenizer
from rollgrad.data.prompt_encoder import continuation_ids
from rollgrad.data.turn_format import TurnFormat
from rollgrad.errors import UserError, brief, first_line
from rollgrad.records import Message

MARKER_TOKENS = 32  # at the end of a text: enough to hold the marker that ends a turn or opens a thought
_HIDDEN = re.compile(r"SentinelH(\d+)x")


class ObservationEncoder:
    def __init__(self, template: ChatTemplate, turns: TurnFormat, detokenize: Detokenizer) -> None:
        self._detokenize, self._continuation = detokenize, partial(continuation_ids, template.tokenizer)
        self._template, self._tokenizer, self._turns = template, template.tokenizer, turns
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, [*sorted(special, key=len, reverse=True), "Sentinel"])))

    def encode(self, observation: str | list[Message], ended: str | None, options: Mapping[str, Any]) -> list[int]:
        """What follows a reply, up to where the next one begins.

        `ended` is the marker with which the model ended its turn, if it did. `options` go to the chat template.
        """
        if isinstance(observation, str):
            return self._continuation(_encodable(observation), plain=True)
        hidden: list[str] = []
        text = self._after_the_reply(self._escaped(observation, hidden), options, shown=observation)
        return self._encode_escaped(self._without_closing(text, ended) if ended else text, hidden)

    def encode_chat(
        self, messages: list[Message], options: Mapping[str, Any], start: Callable[[str], Sequence[int]]
    ) -> list[int]:
        """A whole chat, up to where its reply begins. `start` encodes the beginning of a text."""
        hidden: list[str] = []
        text = self._template.render(self._escaped(messages, hidden), options)
        end = found.start() if (found := _HIDDEN.search(text)) else len(text)
        return [*(start(text[:end]) if end else ()), *self._encode_escaped(text[end:], hidden)]

    def end_of_turn(self, ids: Sequence[int], eos_ids: Collection[int]) -> str | None:
        """The marker with which the model ended the reply at the end of `ids`, if any. A `sampling.stop` is not one."""
        stops = self._turns.stops
        if ids[-1] in eos_ids or ids[-1] in stops:
            return self._detokenize(ids[-1:])
        text = self._detokenize(ids[-MARKER_TOKENS:]).rstrip()
        return next((stop for stop in stops if isinstance(stop, str) and text.endswith(stop)), None)

    def _escaped(self, value: Any, hidden: list[str]) -> Any:
        """A web page or a tool may spell out a control token. That stays text, and cannot end or open a turn."""

        def hide(found: re.Match[str]) -> str:
            hidden.append(found[0])
            return f"SentinelH{len(hidden) - 1}x"

        if isinstance(value, dict):
            return {name: item if name == "role" else self._escaped(item, hidden) for name, item in value.items()}
        if isinstance(value, list):
            return [self._escaped(item, hidden) for item in value]
        return self._special.sub(hide, _encodable(value)) if isinstance(value, str) else value

    def _encode_escaped(self, text: str, hidden: Sequence[str]) -> list[int]:
        return [
            token
            for index, part in enumerate(_HIDDEN.split(text))
            for token in (self._continuation(hidden[int(part)], plain=True) if index % 2 else self._continuation(part))
        ]

    def _without_closing(self, text: str, ended: str) -> str:
        """The template closes the reply with markers of its own, and a model that stopped has written those."""
        turns, position, leading = self._turns, 0, []
        while (found := turns.marker.search(text, position)) and not text[position : found.start()].strip():
            leading.append(found)
            position = found.end()
        for ends in ([ended], [*turns.turn_ends, *turns.call_ends], [turns.end_of_question]):
            if closing := next((found for found in leading if found[0] in ends), None):
                is_needed = closing[0] != ended and turns.opens_a_message(closing[0])
                return text[closing.start() if is_needed else closing.end() :]
        return text

    def _after_the_reply(self, messages: list[Message], options: Mapping[str, Any], shown: list[Message]) -> str:
        """The text after a reply, rendered in a dummy chat: templates may drop the thinking of earlier turns."""
        results = [message for message in messages if message["role"] == "tool"]
        called = calling([(result.get("name") or "tool", {"a": REPLY}) for result in results])
        for number, (call, result) in enumerate(zip(called["tool_calls"], results, strict=True)):
            call["id"] = result.setdefault("tool_call_id", call_id(number))
        marked = [message | {"content": f"Sentinel{number}x"} for number, message in enumerate(messages)]
        # Some templates write a result only after a call, and some leave out a role that they do not know.
        replies = [called] * any(m["role"] == "tool" for m in messages[:1]) + [{"role": "assistant", "content": REPLY}]
        for reply in replies:
            try:
                text = self._render(reply, marked, options)
                if all(message["content"] in text for message in marked):
                    return self._render(reply, messages, options)
                problem = "it leaves it out"
            except Exception as error:  # a template is a program, and can raise anything
                problem = first_line(error)
        raise UserError(
            f"environment: the model's chat template cannot write the observation {brief(shown, 200)}: {problem}. "
            "Return a string, which becomes the user's message."
        )

    def _render(self, reply: Message, messages: list[Message], options: Mapping[str, Any]) -> str:
        _, found, text = self._template.render([ASKED, reply, *messages], options).rpartition(REPLY)
        if not found:
            raise ValueError("it leaves out the replies")
        if "tool_calls" not in reply:
            return text
        # The call's own text goes on to the marker that ends it.
        return text[min(text.index(end) for end in (*self._turns.turn_ends, *self._turns.call_ends) if end in text) :]


def _encodable(text: str) -> str:
    """`text` without lone surrogates, which a tokenizer refuses."""
    return text.encode(errors="replace").decode()
