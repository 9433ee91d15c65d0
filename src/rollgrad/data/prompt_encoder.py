"""From one row to its token ids: the row's template options, the chat template, and the tokenizer."""

import unicodedata
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from rollgrad.config.data import DataConfig
from rollgrad.data.chat_template import ChatTemplate, Ending, Schema
from rollgrad.data.columns import find_column
from rollgrad.data.messages import RowError, message_text
from rollgrad.data.prompt_checks import PromptChecks
from rollgrad.data.prompt_format import PromptFormat
from rollgrad.data.template_options import TemplateOptions, function_of, read_kwargs, read_tools
from rollgrad.data.turn_format import TurnFormat
from rollgrad.errors import UserError, brief, first_line
from rollgrad.records import Message

Columns = Mapping[str, Any]
_OPTION_COLUMNS = ("chat_template_kwargs", "tools")


class PromptEncoder:
    """Applies the chat template to a prompt, and tokenizes it. `index` is its row's, for errors.

    `tools` are those of the environment, which every prompt shows. With `makes_chats`, a string beside them is a user
    message, as the environment's episodes will make it.
    """

    def __init__(
        self,
        template: ChatTemplate,
        data: DataConfig,
        key: str,
        tools: TemplateOptions | None = None,
        *,
        makes_chats: bool = False,
    ) -> None:
        self._template, self._tokenizer, self._key, self._tools = template, template.tokenizer, key, tools
        self._checks, self._makes_chats = PromptChecks(template, key), makes_chats
        self._in_the_text = PromptFormat(data).needed
        self._names: dict[tuple[str, ...], list[str | None]] = {}
        # What the tokenizer puts before a text is kept. What it puts after, such as an EOS, would end the prompt.
        plain, whole = self._tokenizer.encode("a", add_special_tokens=False), self._tokenizer.encode("a")
        if plain:
            self._bos = whole[: next((n for n in range(len(whole)) if whole[n : n + len(plain)] == plain), 0)]
        else:
            self._bos = whole[:1] if whole[:1] == [self._tokenizer.bos_token_id] else []

    @cached_property
    def _turns(self) -> TurnFormat | None:
        return TurnFormat(self._template) if self._template.source else None

    @property
    def chat_stops(self) -> tuple[int | str, ...]:
        return self._turns.stops if self._turns else ()

    def is_rendered(self, text: str) -> bool:
        """Whether the chat template has already been applied to this text."""
        end = self._turns and self._turns.end_of_question
        return bool(end and end in text)

    def option_cells(self, columns: Columns) -> list[Any]:
        """The row's `chat_template_kwargs` and `tools`, unless data.prompt_template has put them in its text."""
        if (names := tuple(columns)) not in self._names:
            unused = [name for name in _OPTION_COLUMNS if not find_column(name, self._in_the_text)]
            self._names[names] = [find_column(name, names) if name in unused else None for name in _OPTION_COLUMNS]
        return [columns[name] if name else None for name in self._names[names]]

    def options(self, index: int, columns: Columns) -> TemplateOptions:
        """Those of `data.chat_template_kwargs`, overridden by the row's; the row's tools, then the environment's."""
        own_kwargs, own_tools = self.option_cells(columns)
        try:
            kwargs = {**self._template.kwargs, **read_kwargs(own_kwargs)}
            shared = kwargs.pop("tools", None)
            tools = self._read_tools(index, own_tools) or self._read_tools(index, shared)
        except RowError as error:
            raise UserError(f"{self._key} row {index + 1}: {error}") from None
        native = self._tools.native if self._tools else not tools or self._template.shows_tools
        if tools and native and not self._template.shows_bare_tools:
            tools = [{"type": "function", "function": tool} if function_of(tool) is tool else tool for tool in tools]
        if self._tools:
            own = {function_of(tool)["name"] for tool in tools}
            tools = [*tools, *(tool for tool in self._tools.tools if function_of(tool)["name"] not in own)]
        return TemplateOptions(kwargs, tools, native)

    def render(self, index: int, prompt: str | list[Message], columns: Columns, ending: Ending | None = None) -> str:
        """By default, up to where the model goes on: after the generation prompt, or within a prefill."""
        where = f"{self._key} row {index + 1}"
        if isinstance(prompt, str) and self._tools:
            if not self._makes_chats:
                raise UserError(f"{where}: tools need a chat, and this is a string. Set data.chat=true.")
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, str):
            if self._template.kwargs or any(_is_set(cell) for cell in self.option_cells(columns)):
                text = "the prompt is a string, so chat_template_kwargs and tools have no effect. Set data.chat=true."
                self._checks.warn("string", index, text)
            return prompt
        if not self._template.source:
            raise UserError(
                f"{where}: the prompt is a chat, and the tokenizer has no chat template. "
                "Use an instruct model, or string prompts (with data.chat=false beside a data.prompt_template)."
            )
        options = self.options(index, columns)
        if not options.native and not self._tools:
            text = "the chat template does not show tools, so the first message lists them, with a format for calls."
            self._checks.warn("no tools", index, text)
        ending = ending or ("prefill" if prompt[-1]["role"] == "assistant" else "reply")
        try:
            rendered = self._template.render(options.with_instructions(prompt), options.keywords, ending)
        except Exception as error:  # a template is a program, and can raise anything
            given = "these messages" + " or their tools" * bool(options.tools)
            cure = " If the last one is the answer, set data.final_assistant_message=drop." * (ending == "prefill")
            raise UserError(f"{where}: the model's chat template refuses {given}: {first_line(error)}{cure}") from None
        if ending == "reply" and self.is_rendered(message_text(prompt[-1])):
            text = "a message holds the chat template's own markup, as if the template had been applied already."
            self._checks.warn("twice", index, f"{text} Give the plain text, or the whole prompt as a string.")
        self._checks.check_kwargs(index, options.kwargs)
        if ending != "closed":
            self._checks.check_rendered(index, prompt, options, ending, rendered)
        return rendered

    def check_reply(self, index: int, message: Message, written: str) -> None:
        self._checks.check_reply(index, message, written)

    def ids(self, index: int, prompt: str | list[Message], columns: Columns) -> tuple[int, ...]:
        return self.encode({index: self.render(index, prompt, columns)})[0]

    def with_bos(self, text: str) -> str:
        """The text with what `encode` would put before its ids, for a processor, which is told to add nothing."""
        start = self._tokenizer.decode(self._bos)
        return text if text.startswith(start) else start + text

    def encode(self, texts: dict[int, str]) -> list[tuple[int, ...]]:
        """The ids of each row's text."""
        encoded = self._tokenizer(list(texts.values()), add_special_tokens=False, verbose=False)["input_ids"]
        for index, ids in zip(texts, encoded, strict=True):
            if not ids:
                raise UserError(f"{self._key} row {index + 1}: the prompt has no tokens. Fill or remove the row.")
        return [tuple(ids if ids[: len(self._bos)] == self._bos else self._bos + ids) for ids in encoded]

    def _read_tools(self, index: int, cell: Any) -> Sequence[Schema]:
        if (tools := read_tools(cell)) is None:
            text = f"tools is {brief(cell)}, which the model is not shown. Give JSON schemas, or rename the column."
            self._checks.warn("not tools", index, text)
        return tools or ()


def continuation_ids(tokenizer: Any, text: str, *, plain: bool = False) -> list[int]:
    """The ids of `text`, without the space that some tokenizers put before the start of a text.

    With `plain`, a special token that it spells out stays text.
    """

    def encode(some: str) -> list[int]:
        return tokenizer.encode(some, add_special_tokens=False, split_special_tokens=plain, verbose=False)

    for prefix in ("\n", "0", "!"):
        before, whole = encode(prefix), encode(prefix + text)
        if whole[: len(before)] == before:
            return whole[len(before) :]
    return encode(text)


def most_tokens(text: str) -> int:
    """A byte makes at most one token. A tokenizer may normalize first, which can make one character into many."""
    return len(text) if text.isascii() else max(len(text.encode()), len(unicodedata.normalize("NFKD", text).encode()))


def _is_set(cell: Any) -> bool:
    return isinstance(cell, str | list | tuple | dict) and bool(cell)
