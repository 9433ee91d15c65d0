"""Turns prompts into token ids, and ids back into text. Lengths are checked at the start; encoding is lazy."""

import logging
import unicodedata
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, overload

from rollgrad.config.data import DataConfig
from rollgrad.data.rows import Rows
from rollgrad.errors import UserError, first_line
from rollgrad.records import Message, Prompt

logger = logging.getLogger(__name__)

BATCH = 256  # prompts for one call of the tokenizer

WithTools = Callable[[list[Message]], tuple[list[Message], dict[str, Any]]]  # a chat, and keywords for its template
_CONTEXT = 4  # tokens: enough for the bytes of a character, and for a tokenizer to keep a leading space


def encode_prompts(
    rows: Rows,
    tokenizer: Any,
    data: DataConfig,
    key: str,
    *,
    max_prompt_tokens: int | None,
    tools: WithTools | None = None,
) -> Sequence[Prompt]:
    """The prompts of `rows`. One with more than `max_prompt_tokens` is refused or dropped, as `data.too_long` says."""
    encoder = PromptEncoder(tokenizer, key, tools)
    dropped: set[int] = set()
    unsure = _may_be_too_long(rows, encoder, max_prompt_tokens)
    while batch := dict(islice(unsure, BATCH)):
        for index, ids in zip(batch, encoder.encode(batch), strict=True):
            if max_prompt_tokens is None or len(ids) <= max_prompt_tokens:
                continue
            if data.too_long == "error":
                raise UserError(
                    f"{key} row {index + 1}: the prompt has {len(ids):,} tokens, and the model's context leaves "
                    f"{max_prompt_tokens:,} beside sampling.max_new_tokens. Shorten either, or set data.too_long=drop."
                )
            dropped.add(index)
    if len(dropped) == len(rows):
        raise UserError(
            f"{key}: every prompt has more than the {max_prompt_tokens:,} tokens that the model's context leaves "
            "beside sampling.max_new_tokens. Shorten them, or lower that."
        )
    if dropped:
        logger.warning(
            f"{key}: dropped {len(dropped):,} of {len(rows):,} rows with more than {max_prompt_tokens:,} tokens; "
            f"the first is row {min(dropped) + 1}."
        )
    return _Prompts(rows, array("q", (index for index in range(len(rows)) if index not in dropped)), encoder)


class PromptEncoder:
    """Applies the chat template to a prompt, and tokenizes it. `index` is its row's, for errors."""

    def __init__(self, tokenizer: Any, key: str, tools: WithTools | None = None) -> None:
        self._tokenizer, self._key, self._tools = tokenizer, key, tools
        # What the tokenizer puts before a text is kept. What it puts after, such as an EOS, would end the prompt.
        plain, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
        if plain:
            self._bos = whole[: next((n for n in range(len(whole)) if whole[n : n + len(plain)] == plain), 0)]
        else:
            self._bos = whole[:1] if whole[:1] == [tokenizer.bos_token_id] else []

    def render(self, index: int, prompt: str | list[Message]) -> str:
        if isinstance(prompt, str) and self._tools:
            raise UserError(
                f"{self._key} row {index + 1}: tools need a chat, and this is a string. Set data.chat=true."
            )
        if isinstance(prompt, str):
            return prompt
        if not self._tokenizer.chat_template:
            raise UserError(
                f"{self._key} row {index + 1}: the prompt is a chat, and the tokenizer has no chat template. "
                "Use an instruct model, or string prompts (with data.chat=false beside a data.prompt_template)."
            )
        begun = prompt[-1]["role"] == "assistant"
        messages, options = self._tools(prompt) if self._tools else (prompt, {})
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=not begun, continue_final_message=begun, **options
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise UserError(
                f"{self._key} row {index + 1}: the model's chat template refuses these messages: {first_line(error)}"
            ) from None

    def ids(self, index: int, prompt: str | list[Message]) -> tuple[int, ...]:
        return self.encode({index: self.render(index, prompt)})[0]

    def encode(self, texts: dict[int, str]) -> list[tuple[int, ...]]:
        """The ids of each row's text."""
        encoded = self._tokenizer(list(texts.values()), add_special_tokens=False, verbose=False)["input_ids"]
        for index, ids in zip(texts, encoded, strict=True):
            if not ids:
                raise UserError(f"{self._key} row {index + 1}: the prompt has no tokens. Fill or remove the row.")
        return [tuple(ids if ids[: len(self._bos)] == self._bos else self._bos + ids) for ids in encoded]


def _may_be_too_long(rows: Rows, encoder: PromptEncoder, limit: int | None) -> Iterator[tuple[int, str]]:
    """The index and text of each row that has to be tokenized to know that it fits.

    Rendering and tokenizing a million chats takes minutes. But a byte makes at most one token, and a template adds
    the same to all chats with the same roles, so one example of those roles bounds the rest.
    """
    added: dict[tuple[str, ...], int] = {}  # by roles: at least as many tokens as are added to the texts
    for index in range(len(rows)):
        prompt = rows[index][0]
        if isinstance(prompt, str):
            roles, texts = (), [prompt]
        elif all(len(message) == 2 and isinstance(message.get("content"), str) for message in prompt):
            roles, texts = tuple(m["role"] for m in prompt), [m["content"] for m in prompt]
        else:
            yield index, encoder.render(index, prompt)
            continue
        # Twice the bytes leaves room for a template that escapes them.
        if roles in added and (limit is None or added[roles] + 2 * sum(map(_bytes, texts)) <= limit):
            continue
        rendered = encoder.render(index, prompt)
        if roles not in added and all(rendered.count(text) == 1 for text in texts):
            added[roles] = len(encoder.encode({index: rendered})[0])
        yield index, rendered


def _bytes(text: str) -> int:
    # A tokenizer may normalize first, which can make one character into many.
    return len(text) if text.isascii() else max(len(text.encode()), len(unicodedata.normalize("NFKD", text).encode()))


class _Prompts(Sequence[Prompt]):
    """The kept rows, each tokenized when it is accessed."""

    def __init__(self, rows: Rows, kept: Sequence[int], encoder: PromptEncoder) -> None:
        self._rows, self._kept, self._encoder = rows, kept, encoder

    def __len__(self) -> int:
        return len(self._kept)

    @overload
    def __getitem__(self, position: int) -> Prompt: ...
    @overload
    def __getitem__(self, position: slice) -> list[Prompt]: ...
    def __getitem__(self, position: int | slice) -> Prompt | list[Prompt]:
        if isinstance(position, slice):
            return [self[each] for each in range(len(self))[position]]
        index = self._kept[position]
        content, columns = self._rows[index]
        return Prompt(index + 1, content, self._encoder.ids(index, content), columns)


class Detokenizer:
    """Decodes ids, special tokens included. Without a tokenizer it shows them as `[id]`."""

    def __init__(self, tokenizer: Any | None) -> None:
        self._tokenizer = tokenizer
        self._last_id = -1 if tokenizer is None else max(tokenizer.get_vocab().values())

    def __call__(self, ids: Sequence[int]) -> str:
        if self._tokenizer is None:
            return "".join(f"[{token}]" for token in ids)
        # A head may have more rows than the tokenizer has ids. Those are sampled and trained, and have no text.
        known = [token for token in ids if token <= self._last_id]
        return self._tokenizer.decode(known, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def token_texts(self, ids: Sequence[int], before: Sequence[int]) -> list[str]:
        """The text of each token. A character of several tokens goes to the last of them."""
        every, texts = [*before[-_CONTEXT:], *ids], []
        done = len(every) - len(ids)
        for end in range(done + 1, len(every) + 1):
            start = max(done - _CONTEXT, 0)
            text = self(every[start:end])
            if text.endswith("\ufffd") and end - done < _CONTEXT and end < len(every):
                texts.append("")
            else:
                texts.append(text[len(self(every[start:done])) :])
                done = end
        return texts
