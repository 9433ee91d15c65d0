"""Tokenizes what goes between two replies: an observation and its chat markup. Sampled ids are never re-encoded."""

import re
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from rollgrad.environments.tool_format import CALL_ID, ToolCall, ToolFormat, call_message
from rollgrad.errors import UserError, brief, first_line
from rollgrad.records import Message

_REPLY, _OBSERVED = "Sentinel3", "Sentinel5"
_HIDDEN = re.compile(r"Sentinel4x(\d+)x")


class ObservationEncoder:
    def __init__(self, tokenizer: Any, tools: ToolFormat | None) -> None:
        self._tokenizer, self._options = tokenizer, {"tools": list(tools.schemas)} if tools and tools.native else {}
        self._added = tokenizer.added_tokens_decoder
        special = [token.content for token in self._added.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, [*sorted(special, key=len, reverse=True), "Sentinel"])))

    def encode(self, observation: str | list[Message], last: int, stop_ids: Collection[int]) -> list[int]:
        """What follows a reply whose last id is `last`, up to where the next one begins."""
        if isinstance(observation, str):
            return self._continuation(_encodable(observation), plain=True)
        hidden: list[str] = []

        def hide(found: re.Match[str]) -> str:
            hidden.append(found[0])
            return f"Sentinel4x{len(hidden) - 1}x"

        # A web page or a tool may spell out a control token. That stays text, and cannot end or open a turn.
        messages = [
            m | {"content": self._special.sub(hide, _encodable(m["content"]))}
            if isinstance(m.get("content"), str)
            else m
            for m in observation
        ]
        parts = _HIDDEN.split(self._after_the_reply(messages, stop_ids))
        ids = [
            token
            for index, part in enumerate(parts)
            for token in (self._continuation(hidden[int(part)], plain=True) if index % 2 else self._continuation(part))
        ]
        # The template closes the reply with control tokens, up to a stop id. A model that stopped has written its own.
        closing = next((index for index, token in enumerate(ids) if token in stop_ids), None)
        if last not in stop_ids or closing is None:
            return ids
        words = self._tokenizer.decode([token for token in ids[:closing] if token not in self._added])
        return ids if words.strip() else ids[closing + 1 :]

    def _after_the_reply(self, messages: list[Message], stop_ids: Collection[int]) -> str:
        """The text after a reply, rendered in a dummy chat: templates may drop the thinking of earlier turns."""
        messages = [{"tool_call_id": CALL_ID} | m if m["role"] == "tool" else m for m in messages]
        stops = [stop for stop in self._tokenizer.convert_ids_to_tokens(sorted(stop_ids)) if stop]
        marked = [message | {"content": _OBSERVED} for message in messages]
        # Some templates write a result only after a call, and some leave out a role that they do not know.
        renderers: list[Callable[[list[Message]], str]] = [partial(self._after_calls, stops=stops), self._after_text]
        for render in renderers if messages[0]["role"] == "tool" else renderers[1:]:
            try:
                if _OBSERVED in render(marked):
                    return render(messages)
                problem = "it leaves it out"
            except Exception as error:  # a template is a program, and can raise anything
                problem = first_line(error)
        raise UserError(
            f"environment: the model's chat template cannot write the observation {brief(messages, 200)}: {problem}. "
            "Return a string, which becomes the user's message."
        )

    def _after_calls(self, messages: list[Message], stops: list[str]) -> str:
        """The text after a tool call, whose own text goes on to the first stop token."""
        wanted = [ToolCall(m.get("name", "tool"), {"a": _REPLY}) for m in messages if m["role"] == "tool"]
        calls = [call | {"id": CALL_ID} for call in call_message(wanted)]
        text = self._render({"role": "assistant", "content": "", "tool_calls": calls}, messages)
        return text[min(text.index(stop) for stop in stops if stop in text) :]

    def _after_text(self, messages: list[Message]) -> str:
        return self._render({"role": "assistant", "content": _REPLY}, messages)

    def _render(self, reply: Message, messages: list[Message]) -> str:
        chat = [{"role": "user", "content": "?"}, reply, *messages]
        text = self._tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, **self._options)
        if _REPLY not in text:
            raise ValueError("it leaves out the replies")
        return text.rpartition(_REPLY)[2]

    def _continuation(self, text: str, *, plain: bool = False) -> list[int]:
        """The ids of `text`, without the space that some tokenizers put before the start of a text."""

        def encode(some: str) -> list[int]:
            return self._tokenizer.encode(some, add_special_tokens=False, split_special_tokens=plain, verbose=False)

        for prefix in ("\n", "0", "!"):
            before, whole = encode(prefix), encode(prefix + text)
            if whole[: len(before)] == before:
                return whole[len(before) :]
        return encode(text)


def _encodable(text: str) -> str:
    """`text` without lone surrogates, which a tokenizer refuses."""
    return text.encode(errors="replace").decode()
