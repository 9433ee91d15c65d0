"""Turns prompts into token ids, and ids back into text. Lengths are checked at the start; encoding is lazy."""

import logging
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, overload

from rollgrad.config.data import DataConfig
from rollgrad.data.chat_template import ChatTemplate
from rollgrad.data.image_encoder import ImageEncoder
from rollgrad.data.image_rows import ImageRows
from rollgrad.data.messages import message_text
from rollgrad.data.prompt_checks import ChatEndings
from rollgrad.data.prompt_encoder import PromptEncoder, most_tokens
from rollgrad.data.rows import Rows
from rollgrad.data.template_options import TemplateOptions
from rollgrad.errors import UserError
from rollgrad.records import Message, Prompt

logger = logging.getLogger(__name__)

BATCH = 256  # prompts for one call of the tokenizer
_EXACT_UP_TO = 32  # prompts
_CONTEXT = 4  # tokens: enough for the bytes of a character, and for a tokenizer to keep a leading space


def encode_prompts(
    rows: Rows,
    tokenizer: Any,
    data: DataConfig,
    key: str,
    *,
    max_prompt_tokens: int | None,
    template: ChatTemplate | None = None,
    tools: TemplateOptions | None = None,
    may_become_chats: bool = False,
    processor: Any | None = None,
) -> Sequence[Prompt]:
    """The prompts of `rows`. One with more than `max_prompt_tokens` is refused or dropped, as `data.too_long` says.

    `tools` are the environment's, and `may_become_chats` says that it can replace a prompt. Rows with images need
    the `processor`.
    """
    template = template or ChatTemplate(tokenizer, data.chat_template_kwargs)
    encoder = PromptEncoder(template, data, key, tools, makes_chats=may_become_chats)
    dropped: set[int] = set()
    endings = ChatEndings()
    images = None if processor is None else ImageRows(rows, ImageEncoder(processor, encoder, rows.image_sizes), key)
    lengths = _lengths(_may_be_too_long(rows, encoder, max_prompt_tokens, endings.add), encoder)
    for index, length in chain(images.lengths(max_prompt_tokens) if images else (), lengths):
        if max_prompt_tokens is None or length <= max_prompt_tokens:
            continue
        if data.too_long == "error":
            hint = " Its images count, and data.processor_kwargs can shrink them." * bool(rows.with_images(index)[2])
            raise UserError(
                f"{key} row {index + 1}: the prompt has {length:,} tokens, and the model's context leaves "
                f"{max_prompt_tokens:,} beside sampling.max_new_tokens. Shorten either, or set data.too_long=drop."
                + hint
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
    if data.final_assistant_message is None:
        endings.warn_of_answers(key)
    # The same for all the rows, since a batch has one set of stops and a sample must not depend on its batch.
    are_chats = endings.chats or may_become_chats or encoder.is_rendered(str(rows[0][0]))
    stops = encoder.chat_stops if are_chats else ()
    kept = array("q", (index for index in range(len(rows)) if index not in dropped))
    return _Prompts(rows, kept, encoder, stops, images)


def longest_prompt(prompts: Sequence[Prompt]) -> int:
    """The most tokens that a prompt has. For a large set with images, a bound: each would take the processor."""
    if isinstance(prompts, _Prompts) and prompts.images and len(prompts) > _EXACT_UP_TO:
        return max(prompts.images.longest, *prompts.lengths_without_images(), 0)
    return max(len(prompt.ids) for prompt in prompts)


def _lengths(texts: Iterator[tuple[int, str]], encoder: PromptEncoder) -> Iterator[tuple[int, int]]:
    while batch := dict(islice(texts, BATCH)):
        yield from zip(batch, map(len, encoder.encode(batch)), strict=True)


def _may_be_too_long(
    rows: Rows, encoder: PromptEncoder, limit: int | None, on_chat: Callable[[int, list[Message]], None]
) -> Iterator[tuple[int, str]]:
    """The index and text of each row without images that has to be tokenized to know that it fits.

    Rendering and tokenizing a million chats takes minutes. But a byte makes at most one token, and a template adds
    the same to all chats with the same roles and options, so one example of those bounds the rest.
    """
    # By the hash of the roles and options: at least as many tokens as the template adds to the texts.
    added: dict[int, int] = {}
    for index in range(len(rows)):
        prompt, columns, images = rows.with_images(index)
        if not isinstance(prompt, str):
            on_chat(index, prompt)
        if images or not prompt:
            continue
        if isinstance(prompt, str):
            roles, texts = (), [prompt]
        else:
            if not all(map(_is_one_text, prompt)):
                yield index, encoder.render(index, prompt, columns)
                continue
            roles, texts = tuple(m["role"] for m in prompt), [message_text(m) for m in prompt]
        kind = hash((roles, repr(encoder.option_cells(columns))))
        # Twice the bytes leaves room for a template that escapes them.
        if kind in added and (limit is None or added[kind] + 2 * sum(map(most_tokens, texts)) <= limit):
            continue
        rendered = encoder.render(index, prompt, columns)
        if kind not in added and all(rendered.count(text) == 1 for text in texts):
            added[kind] = len(encoder.encode({index: rendered})[0])
        yield index, rendered


def _is_one_text(message: Message) -> bool:
    content = message.get("content")
    is_one_part = isinstance(content, list) and content == [{"type": "text", "text": message_text(message)}]
    return len(message) == 2 and (isinstance(content, str) or is_one_part)


class _Prompts(Sequence[Prompt]):
    """The kept rows, each tokenized when it is accessed."""

    def __init__(
        self,
        rows: Rows,
        kept: Sequence[int],
        encoder: PromptEncoder,
        stops: tuple[int | str, ...],
        images: ImageRows | None,
    ) -> None:
        self._rows, self._kept, self._encoder, self._stops, self.images = rows, kept, encoder, stops, images
        self.images_digest = images.digest if images and rows.image_sizes else None  # for a resume's fingerprint

    def __len__(self) -> int:
        return len(self._kept)

    def lengths_without_images(self) -> Iterator[int]:
        return (len(self[n].ids) for n, index in enumerate(self._kept) if not self._rows.with_images(index)[2])

    @overload
    def __getitem__(self, position: int) -> Prompt: ...
    @overload
    def __getitem__(self, position: slice) -> list[Prompt]: ...
    def __getitem__(self, position: int | slice) -> Prompt | list[Prompt]:
        if isinstance(position, slice):
            return [self[each] for each in range(len(self))[position]]
        index = self._kept[position]
        content, columns, images = self._rows.with_images(index)
        if not content:  # the environment or agent makes it. An episode that fails before then has this one token
            return Prompt(index + 1, content, (0,), columns, self._stops)
        if images and self.images:
            ids, shown = self.images.encode(index)
            return Prompt(index + 1, content, ids, columns, self._stops, shown)
        return Prompt(index + 1, content, self._encoder.ids(index, content, columns), columns, self._stops)


class Detokenizer:
    """Decodes ids, special tokens included. Without a tokenizer it shows them as `[id]`."""

    def __init__(self, tokenizer: Any | None) -> None:
        self._tokenizer = tokenizer
        self._last_id = -1 if tokenizer is None else max(tokenizer.get_vocab().values())
        self._word = [] if tokenizer is None else tokenizer.encode("a", add_special_tokens=False)

    def __call__(self, ids: Sequence[int]) -> str:
        if self._tokenizer is None:
            return "".join(f"[{token}]" for token in ids)
        # A head may have more rows than the tokenizer has ids. Those are sampled and trained, and have no text.
        known = [token for token in ids if token <= self._last_id]
        return self._tokenizer.decode(known, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def continuation(self, ids: Sequence[int]) -> str:
        """The text of ids that follow others. At the start of a text, SentencePiece would drop a leading space."""
        word, text = self(self._word), self([*self._word, *ids])
        return text[len(word) :] if text.startswith(word) else self(ids)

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
