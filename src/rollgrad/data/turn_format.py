"""How a chat template marks the assistant's turn: where it ends, and how it sets a thought apart.

All of it is read from trial chats, so that no model family has code of its own.
"""

import os
import re
from functools import cached_property

from rollgrad.data.chat_template import (
    ANSWERED,
    ARGUMENTS,
    ASKED,
    CALLED,
    FOLLOW_UP,
    NAMES,
    NUMBER,
    QUESTION,
    REPLY,
    RESULT,
    THOUGHT,
    TRIAL_TOOLS,
    ChatTemplate,
    calling,
)
from rollgrad.records import Message

THINK = ("<think>", "</think>")  # models write these even where their template does not
_TAG = r"<[^<>\n]+>|\[/?[A-Z_]+\]"
_END_OF_MESSAGE = "<|eom_id|>"  # Llama 3 ends a call with it, though its templates write the end of a turn there
_REPLIED: Message = {"role": "assistant", "content": REPLY}
_THINKING = {"reasoning_content": THOUGHT, "reasoning": THOUGHT, "thinking": THOUGHT}


class TurnFormat:
    """A marker is a special token, or a tag such as `</tool_call>` or `[INST]`."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template, tokenizer = template, template.tokenizer
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        used = [text for text in special if text.strip() and (text in template.source or text == tokenizer.eos_token)]
        self.marker = re.compile("|".join([*map(re.escape, sorted(used, key=len, reverse=True)), _TAG]))
        self._before_question, _, self._after_question = template.trial([ASKED]).rpartition(QUESTION)
        self.end_of_question = next(iter(self.marker.findall(self._after_question)), None)

    def written(self, reply: Message, *following: Message) -> str:
        """What the template writes for a reply and the messages after it, from where the model would begin."""
        text = self._turn(reply, *following)
        shared = len(os.path.commonprefix([text, self._after_question]))  # noqa: RUF071 (they are not paths)
        return text[next((m.start() for m in self.marker.finditer(text) if m.start() < shared < m.end()), shared) :]

    @cached_property
    def two_calls(self) -> str:
        """A reply with two calls, or with one if that is all that the template writes."""
        return self.written(calling([(name, ARGUMENTS) for name in NAMES])) or self.written(CALLED)

    @cached_property
    def reply_markers(self) -> set[str]:
        """Those of a reply that calls no tool."""
        return {*self.marker.findall(self._turn(_REPLIED | _THINKING)), *(self.thought or ()), *THINK}

    @cached_property
    def thought(self) -> tuple[str, str] | None:
        """The texts that open and close a thought, if the template writes one."""
        for reply in (_REPLIED, CALLED):
            before, found, after = self._turn(reply | _THINKING).partition(THOUGHT)
            opening, closing = list(self.marker.finditer(before)), self.marker.search(after)
            if found and opening and closing:
                # With the word before the marker, which may be a channel's name: `analysis<|message|>`.
                word = re.split(r"\W", before[: opening[-1].start()])[-1]
                return word + before[opening[-1].start() :].strip(), closing[0]
        return None

    @cached_property
    def turn_ends(self) -> list[str]:
        """The markers at which a reply is over. A template may end the last turn in another way than earlier ones."""
        inside = self.marker.findall(self.written(_REPLIED | _THINKING).partition(REPLY)[0])
        ends: list[str | None] = []
        for following in ([], [{"role": "user", "content": FOLLOW_UP}]):
            after = self.written(_REPLIED, *following).partition(REPLY)[2].partition(FOLLOW_UP)[0]
            found = [marker for marker in self.marker.findall(after) if marker not in inside]
            ends += [self.end_of_question] if self.end_of_question in found else found[:1]
        return list(dict.fromkeys(end for end in ends if end))

    @cached_property
    def call_ends(self) -> list[str]:
        """The markers at which a reply with calls is over, where they are not the ends of a turn."""
        after = self.written(CALLED, ANSWERED).partition(str(NUMBER))[2].partition(RESULT)[0]
        inside = self.marker.findall(self.two_calls.rpartition(str(NUMBER))[0])
        found = [marker for marker in self.marker.findall(after) if marker not in inside]
        ends = [] if set(found) & set(self.turn_ends) else found[:1]
        return ends + [_END_OF_MESSAGE] * bool(after and _END_OF_MESSAGE in self._template.tokenizer.get_added_vocab())

    def opens_a_message(self, end: str) -> bool:
        """Whether this end of a reply is also the start of what follows, so that no other stop token can replace it."""
        return end in self.call_ends or (end in self._before_question and end not in self._after_question)

    @cached_property
    def stops(self) -> tuple[int | str, ...]:
        """Where sampling must stop: each end's token id, or its text if the tokenizer has no single token for it."""
        tokenizer, ends = self._template.tokenizer, [*self.turn_ends, *self.call_ends]
        ids = [tokenizer.convert_tokens_to_ids(end) for end in ends]
        return tuple(
            token if token is not None and tokenizer.convert_ids_to_tokens(token) == end else end
            for end, token in zip(ends, ids, strict=True)
        )

    def _turn(self, reply: Message, *following: Message) -> str:
        options = {"tools": TRIAL_TOOLS} if "tool_calls" in reply else {}
        thinking = {"enable_thinking": True} if "thinking" in reply else {}
        text = self._template.trial([ASKED, reply, *following], "closed", **options, **thinking)
        return text.rpartition(QUESTION)[2]
