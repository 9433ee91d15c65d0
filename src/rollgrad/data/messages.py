"""Checks a prompt's messages, and reads the text in them."""

import re
from collections.abc import Mapping
from typing import Any

from rollgrad.errors import brief
from rollgrad.records import Message

_SURROGATE = re.compile("[\ud800-\udfff]")
_MEDIA = re.compile("video|audio|file")
IMAGE_PART = {"type": "image"}
# As other data formats and APIs name them.
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"human": "user"} | dict.fromkeys(("gpt", "model", "bot", "chatbot", "ai"), "assistant")


class RowError(Exception):
    """An invalid row. The caller adds the row's number to the message."""


def checked_prompt(prompt: Any) -> str | list[Message]:
    if isinstance(prompt, str) and prompt.strip():
        check_characters(prompt)
        return prompt
    if not isinstance(prompt, str | list | tuple | None):
        raise RowError(f"the prompt is {brief(prompt)}. It must be a string or a list of messages.")
    messages = [checked_message(m, images=True) for m in prompt] if isinstance(prompt, list | tuple) else []
    if not any(m.keys() - {"role", "content"} or message_text(m).strip() or image_count(m) for m in messages):
        raise RowError("the prompt is empty. Fill or remove the row.")
    return messages


def checked_message(message: Any, *, images: bool = False) -> Message:
    if isinstance(message, Mapping) and "role" not in message and str(message.get("from")) in _ROLES:  # ShareGPT's
        others = {name: field for name, field in message.items() if name not in ("from", "value")}
        message = {"role": _ROLES[message["from"]], "content": message.get("value"), **others}
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RowError(f'{brief(message)} is not a message. Write {{"role": "user", "content": "..."}}.')
    cleaned = without_nones(message)
    content = cleaned.get("content")
    if isinstance(content, list):
        for part in content:
            if isinstance(part, dict) and _MEDIA.search(kind := str(part.get("type"))):
                raise RowError(
                    f"a message has a part of type {brief(kind)}, and only text and images are supported. Remove it."
                )
            if is_image_part(part) and not images:
                raise RowError("a message has an image, and only a prompt of the data can have one. Remove it.")
    elif not isinstance(content, str) and not (content is None and "tool_calls" in cleaned):
        raise RowError(f"the message {brief(message)} has no text. Give it a string as its content.")
    check_characters(message_text(cleaned))
    return cleaned


def usual_role(message: Message) -> str:
    """The role as chat templates spell it: `gpt` and `Assistant` are `assistant`."""
    role: str = message["role"]
    return _ROLES.get(role.strip().lower(), role)


def part_text(part: Any) -> str | None:
    """The text of one part of a message's content, or None if it is another kind of part."""
    if isinstance(part, dict) and part.get("type", "text") in ("text", "input_text", "output_text"):
        part = part.get("text")
    return part if isinstance(part, str) else None


def is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and "image" in str(part.get("type"))


def image_count(message: Message) -> int:
    content = message.get("content")
    return sum(map(is_image_part, content)) if isinstance(content, list) else 0


def message_text(message: Message) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(part_text(part) or "" for part in content)


def without_nones(value: Any) -> Any:
    """Arrow gives each object the fields of all the others, as None, and templates ask whether a field is there."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {name: without_nones(item) for name, item in value.items() if item is not None}
    return [without_nones(item) for item in value] if isinstance(value, list) else value


def check_characters(text: str) -> None:
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise RowError(f"the prompt holds {half[0]!r}, half of a character, which cannot be tokenized. Remove it.")
