"""A reward is a function of keyword arguments. Each column of the data arrives as a list."""

from typing import Any


def names_the_capital(completions: list[list[dict[str, str]]], capital: list[str], **_: Any) -> list[float]:
    """1 for a reply that is just the city, less for one that buries it in other words, 0 for one without it."""
    replies = [messages[-1]["content"] for messages in completions]
    return [(city in reply) * len(city) / max(len(reply), 1) for reply, city in zip(replies, capital, strict=True)]
