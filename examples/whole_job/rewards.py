from typing import Any


def correct(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
    """1 for the right answer, in the form that the demonstrations show."""
    return [float(chat[-1]["content"] == f"Answer: {right}") for chat, right in zip(completions, answer, strict=True)]
