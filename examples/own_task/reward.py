"""A custom reward function. Each data column is passed as a keyword argument, with one entry per completion."""

from typing import Any


def names_the_capital(completions: list[list[dict[str, str]]], capital: list[str], **_: Any) -> list[float]:
    """Returns 1 if the reply is exactly the city, less if it has other text too, and 0 if the city is missing."""
    replies = [messages[-1]["content"] for messages in completions]
    return [(city in reply) * len(city) / max(len(reply), 1) for reply, city in zip(replies, capital, strict=True)]
