"""Makes a row's prompt from its columns, as the `data` section says."""

import re
from collections.abc import Mapping
from typing import Any

from rollgrad.config.data import DataConfig
from rollgrad.data.columns import find_column, missing_column
from rollgrad.errors import UserError, brief
from rollgrad.records import Message

# LaTeX keeps its braces, or `\boxed{answer}` would put each row's answer in its prompt.
_BRACES = re.compile(r"\\[A-Za-z]{2,}\{[^{}]*\}|\{(?P<escaped>\{[^{}]*\})\}|\{ *(?P<column>[^\W\d][\w .-]*)\}")
_SURROGATE = re.compile("[\ud800-\udfff]")


class RowError(Exception):
    """An invalid row. The caller adds the row's number to the message."""


class PromptFormat:
    """Applies `prompt_column` or `prompt_template`, `system_prompt` and `chat` to a row."""

    def __init__(self, data: DataConfig) -> None:
        self._template, self._system = data.prompt_template, data.system_prompt
        self._chat = (self._template, self._system) != (None, None) if data.chat is None else data.chat
        self.needed = [data.prompt_column]  # the columns that a prompt is made from
        if self._template is not None:
            self.needed = [match["column"] for match in _BRACES.finditer(self._template) if match["column"]]
            if not self.needed:
                raise UserError("data.prompt_template names no column. Put one in single braces, as in {question}.")

    def split(self, row: dict[str, Any]) -> tuple[str | list[Message], dict[str, Any]]:
        """The row's prompt, and its other columns."""
        if self._template is None:
            row = dict(row)
            prompt = row.pop(self._column(self.needed[0], row))
        else:
            prompt = _BRACES.sub(lambda match: self._fill(match, row), self._template)
        prompt = checked_prompt(prompt)
        if isinstance(prompt, str) and not self._chat:
            return prompt, row
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self._system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._system})
        return messages, row

    def _column(self, name: str, row: Mapping[str, Any]) -> str:
        if (found := find_column(name, row)) is not None:
            return found
        if self._template is None:
            raise RowError(missing_column(name, row))
        raise RowError(
            f"data.prompt_template names the column {name}, and the columns are {brief(list(row), 200)}. "
            f"For plain braces, write {{{{{name}}}}}."
        )

    def _fill(self, match: re.Match[str], row: Mapping[str, Any]) -> str:
        if not match["column"]:
            return match["escaped"] or match[0]
        value = row[self._column(match["column"], row)]
        if value is None or (value == "" and len(self.needed) == 1):
            raise RowError(f"{match['column']} is empty, and data.prompt_template needs it. Fill or remove the row.")
        if isinstance(value, list) and value and isinstance(value[0], Mapping) and "role" in value[0]:
            raise RowError(f"{match['column']} holds messages, not text. Use data.prompt_column, with no template.")
        return str(value)


def checked_prompt(prompt: Any) -> str | list[Message]:
    if isinstance(prompt, str) and prompt.strip():
        _check_characters(prompt)
        return prompt
    if not isinstance(prompt, str | list | tuple | None):
        raise RowError(f"the prompt is {brief(prompt)}. It must be a string or a list of messages.")
    messages = [checked_message(message) for message in prompt] if isinstance(prompt, list | tuple) else []
    if not any(m.keys() - {"role", "content"} or str(m.get("content") or "").strip() for m in messages):
        raise RowError("the prompt is empty. Fill or remove the row.")
    return messages


def _check_characters(text: str) -> None:
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise RowError(f"the prompt holds {half[0]!r}, half of a character, which cannot be tokenized. Remove it.")


def checked_message(message: Any) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RowError(f'{brief(message)} is not a message. Write {{"role": "user", "content": "..."}}.')
    cleaned = _without_nones(message)
    content = cleaned.get("content")
    if isinstance(content, str):
        _check_characters(content)
    elif not isinstance(content, list) and not (content is None and "tool_calls" in cleaned):
        raise RowError(f"the message {brief(message)} has no text. Give it a string as its content.")
    return cleaned


def _without_nones(value: Any) -> Any:
    """Arrow gives each message the fields of all the others, as None, and templates ask whether a field is there."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {name: _without_nones(item) for name, item in value.items() if item is not None}
    return [_without_nones(item) for item in value] if isinstance(value, list) else value
