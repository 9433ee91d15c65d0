"""Turns prompts into token ids. Lengths are checked at the start; encoding is lazy."""

import logging
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, overload

from rollgrad.config.data import DataConfig
from rollgrad.data.chat_template import ChatTemplate
from rollgrad.data.demonstration_encoder import DemonstrationEncoder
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
    source: str | None = None,
    context_length: int | None = None,
) -> "Prompts":
    """The prompts of `rows`. One with more than `max_prompt_tokens` is refused or dropped, as `data.too_long` says.

    `tools` are the environment's, and `may_become_chats` says that it can replace a prompt. Rows with images need
    the `processor`. A demonstration must fit in `context_length` with its prompt.
    """
    template = template or ChatTemplate(tokenizer, data.chat_template_kwargs)
    encoder = PromptEncoder(template, data, key, tools, makes_chats=may_become_chats)
    dropped: set[int] = set()
    endings = ChatEndings()
    image_encoder = None if processor is None else ImageEncoder(processor, encoder, rows.image_sizes)
    images = None if image_encoder is None else ImageRows(rows, image_encoder, key)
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
    demonstrations = None
    if rows.has_demonstrations:
        demonstrations = DemonstrationEncoder(rows, template, encoder, image_encoder, key)
        dropped |= _too_long(demonstrations, context_length, data, key)
        if len(dropped) == len(rows):
            raise UserError(f"{key}: every demonstration is too long for the model's context. Shorten them.")
    if data.final_assistant_message is None:
        endings.warn_of_answers(key)
    # The same for all the rows, since a batch has one set of stops and a sample must not depend on its batch.
    are_chats = endings.chats or may_become_chats or encoder.is_rendered(str(rows[0][0]))
    stops = encoder.chat_stops if are_chats else ()
    kept = array("q", (index for index in range(len(rows)) if index not in dropped))
    return Prompts(rows, kept, encoder, stops, images, demonstrations, source)


def _too_long(demonstrations: DemonstrationEncoder, limit: int | None, data: DataConfig, key: str) -> set[int]:
    over = set()
    for index, length in demonstrations.lengths(limit):
        if limit is not None and length > limit:
            if data.too_long == "error":
                raise UserError(
                    f"{key} row {index + 1}: the prompt and its demonstration have {length:,} tokens, and the model "
                    f"takes {limit:,}. Shorten them, or set data.too_long=drop."
                )
            over.add(index)
    if over:
        logger.warning(
            f"{key}: dropped {len(over):,} demonstrations over {limit:,} tokens; the first is row {min(over) + 1}."
        )
    return over


def longest_prompt(prompts: Sequence[Prompt]) -> int:
    """The most tokens that a prompt has. For a large set with images, a bound: each would take the processor."""
    if isinstance(prompts, Prompts) and prompts.images and len(prompts) > _EXACT_UP_TO:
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


@dataclass(frozen=True, eq=False)
class Prompts(Sequence[Prompt]):
    """The kept rows of one source, each tokenized when it is accessed."""

    rows: Rows
    kept: Sequence[int]
    encoder: PromptEncoder
    stops: tuple[int | str, ...]
    images: ImageRows | None
    demonstrations: DemonstrationEncoder | None
    source: str | None

    @property
    def images_digest(self) -> str | None:
        """For a resume's fingerprint."""
        return self.images.digest if self.images and self.rows.image_sizes else None

    def __len__(self) -> int:
        return len(self.kept)

    def lengths_without_images(self) -> Iterator[int]:
        return (len(self[n].ids) for n, index in enumerate(self.kept) if not self.rows.with_images(index)[2])

    @overload
    def __getitem__(self, position: int) -> Prompt: ...
    @overload
    def __getitem__(self, position: slice) -> list[Prompt]: ...
    def __getitem__(self, position: int | slice) -> Prompt | list[Prompt]:
        if isinstance(position, slice):
            return [self[each] for each in range(len(self))[position]]
        index, shown = self.kept[position], None
        content, columns, images = self.rows.with_images(index)
        if not content:  # the environment or agent makes it. An episode that fails before then has this one token
            ids: tuple[int, ...] = (0,)
        elif images and self.images:
            ids, shown = self.images.encode(index)
        else:
            ids = self.encoder.ids(index, content, columns)
        demonstration = self.demonstrations.encode(index) if self.demonstrations else ()
        return Prompt(index + 1, content, ids, columns, self.stops, shown, self.source, demonstration)
