"""Makes a row's prompt from its columns, as the `data` section says."""

import math
import re
from collections.abc import Mapping
from typing import Any

from rollgrad.config.data import DataConfig
from rollgrad.data.columns import find_column, missing_column
from rollgrad.data.demonstrations import completion_cell
from rollgrad.data.messages import IMAGE_PART, RowError, checked_prompt, image_count, message_text, usual_role
from rollgrad.errors import UserError, brief
from rollgrad.records import Message

# LaTeX keeps its braces, or `\boxed{answer}` would put each row's answer in its prompt.
_BRACES = re.compile(r"\\[A-Za-z]{2,}\{[^{}]*\}|\{(?P<escaped>\{[^{}]*\})\}|\{ *(?P<column>[^\W\d][\w .-]*)\}")


class PromptFormat:
    """Applies `prompt_column` or `prompt_template`, `system_prompt`, `chat` and `final_assistant_message` to a row."""

    def __init__(self, data: DataConfig, *, optional: bool = False, for_sft: bool = False) -> None:
        """With `optional`, rows have empty prompts until one has the default prompt column.

        `for_sft`, a whole chat stands in for that column, and keeps its replies if it has no completion.
        """
        self._data, self.for_sft = data, for_sft
        self.is_optional = optional and not data.changed("prompt_column", "prompt_template")
        self._template, self._system = data.prompt_template, data.system_prompt
        self._chat = (self._template, self._system) != (None, None) if data.chat is None else data.chat
        self._drops_reply = data.final_assistant_message == "drop"
        self.needed = [data.prompt_column]  # the columns that a prompt is made from
        if self._template is not None:
            self.needed = [match["column"] for match in _BRACES.finditer(self._template) if match["column"]]
            if not self.needed:
                raise UserError("data.prompt_template names no column. Put one in single braces, as in {question}.")

    def split(self, row: dict[str, Any]) -> tuple[str | list[Message], dict[str, Any]]:
        """The row's prompt, and its other columns."""
        self.is_optional = self.is_optional and find_column(self.needed[0], row) is None
        if self.is_optional:
            return "", row
        if self._template is None:
            row = dict(row)
            prompt = row.pop(self._whole_chat(row) or self._column(self.needed[0], row))
        else:
            prompt = _BRACES.sub(lambda match: self._fill(match, row), self._template)
        prompt = checked_prompt(prompt)
        if isinstance(prompt, str) and not self._chat:
            return prompt, row
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        drops_reply = self._drops_reply and not (self.for_sft and completion_cell(row, self._data) is None)
        while drops_reply and usual_role(messages[-1]) == "assistant":
            messages.pop()
            if not messages:
                raise RowError(
                    "data.final_assistant_message=drop leaves no message. Add a question, or remove the row."
                )
        return with_system_prompt(messages, self._system), row

    def _whole_chat(self, row: Mapping[str, Any]) -> str | None:
        """The column with an SFT row's conversation. Some data sets repeat its first question in `prompt`."""
        if not self.for_sft or self._data.changed("prompt_column"):
            return None
        if find_column(self.needed[0], row) and completion_cell(row, self._data) is not None:
            return None
        columns = (find_column(name, row) for name in ("messages", "conversations"))
        return next((name for name in columns if name and row[name] is not None), None)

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
        is_nan = isinstance(value, float) and math.isnan(value)  # an empty cell, in pandas
        if value is None or is_nan or (value == "" and len(self.needed) == 1):
            raise RowError(f"{match['column']} is empty, and data.prompt_template needs it. Fill or remove the row.")
        if isinstance(value, list) and value and isinstance(value[0], Mapping) and "role" in value[0]:
            raise RowError(f"{match['column']} holds messages, not text. Use data.prompt_column, with no template.")
        if isinstance(value, list) and value and all(isinstance(x, dict) and x.get("type") == "text" for x in value):
            return message_text({"content": value})
        return str(value)


def with_system_prompt(messages: list[Message], system: str | None) -> list[Message]:
    if system is None or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system}, *messages]


def with_question(messages: list[Message], question: str) -> list[Message]:
    """The chat with `question` as its last user message. The system message, examples, images and a prefill stay."""
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if users:
        images = [IMAGE_PART] * image_count(messages[users[-1]])
        content = [*images, {"type": "text", "text": question}] if images else question
        return [m | {"content": content} if index == users[-1] else m for index, m in enumerate(messages)]
    end = len(messages) - (messages[-1]["role"] == "assistant")
    return [*messages[:end], {"role": "user", "content": question}, *messages[end:]]
