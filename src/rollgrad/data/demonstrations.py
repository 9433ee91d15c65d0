"""Reads the demonstration in a row of SFT data: a completion column, or the assistant's turns of a chat."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rollgrad.config.data import DataConfig
from rollgrad.data.columns import find_column
from rollgrad.data.messages import RowError, check_characters, checked_message, image_count, message_text, usual_role
from rollgrad.errors import brief
from rollgrad.records import Message


@dataclass(frozen=True)
class Demonstration:
    """What follows a row's prompt."""

    completion: str | list[Message]  # a string goes on from the prompt's last character, in a prefill too
    trains_prompt: bool = False  # the assistant's turns in the prompt belong to it


def completion_cell(columns: Mapping[str, Any], data: DataConfig) -> Any:
    """None if the row has none, or pandas' NaN."""
    cell = columns[name] if (name := find_column(data.completion_column, columns)) else None
    return None if isinstance(cell, float) and cell != cell else cell


def split_demonstration(
    prompt: str | list[Message], columns: Mapping[str, Any], data: DataConfig
) -> tuple[str | list[Message], Demonstration | None]:
    """The prompt that the last reply answers, and the demonstration if the row has one."""
    if (cell := completion_cell(columns, data)) is not None:
        return prompt, Demonstration(_completion(prompt, cell, data.completion_column))
    if isinstance(prompt, str) or (data.final_assistant_message == "continue" and _is_reply(prompt[-1])):
        return prompt, None
    last = max((index for index, message in enumerate(prompt) if index and is_trained(message)), default=None)
    if last is None:
        return prompt, None
    if any(map(image_count, prompt[last:])):
        raise RowError("an image comes after the last question, where no reply reads it. Remove it.")
    return prompt[:last], Demonstration(_checked_replies(prompt[: last + 1])[last:], trains_prompt=True)


def is_trained(message: Message) -> bool:
    """As in OpenAI's format, a reply with the `weight` 0 is only context."""
    return _is_reply(message) and message.get("weight") != 0


def missing_demonstration(columns: Mapping[str, Any], data: DataConfig) -> str:
    others = f"Its other columns are {brief(list(columns), 200)}. Name one in data.completion_column"
    return (
        f"it has no demonstration: no value in the column {data.completion_column}, and no reply of the assistant in a "
        f"chat. {others if columns else 'Add one'}, or remove the row."
    )


def _completion(prompt: str | list[Message], cell: Any, column: str) -> str | list[Message]:
    is_open = isinstance(prompt, str) or _is_reply(prompt[-1])
    if type(cell) in (str, int, float):
        if not (text := str(cell)).strip():
            raise RowError(f"{column} is empty. Fill or remove the row.")
        check_characters(text)
        return text if is_open else [{"role": "assistant", "content": text}]
    if not isinstance(cell, list | tuple):
        raise RowError(f"{column} is {brief(cell)}. It must be a string or a list of messages.")
    messages = _checked_replies([checked_message(message) for message in cell])
    if is_open:
        fix = "Set data.chat=true" if isinstance(prompt, str) else "Give the rest of that reply as a string"
        raise RowError(f"{column} is a list of messages, and the prompt does not end with a question. {fix}.")
    if not any(map(is_trained, messages)):
        raise RowError(f"{column} has no message of the assistant to train on. Add one, or remove the row.")
    return messages


def _checked_replies(messages: list[Message]) -> list[Message]:
    for message in filter(_is_reply, messages):
        if message["role"] != "assistant":
            raise RowError(f"chat templates do not know the role {message['role']!r}. Rename it to 'assistant'.")
        if not (
            message_text(message).strip() or any(x for name, x in message.items() if name not in ("role", "content"))
        ):
            raise RowError("a message of the assistant is empty. Fill it, or remove the row.")
    return messages


def _is_reply(message: Message) -> bool:
    return usual_role(message) == "assistant"
