"""The errors that rollgrad raises on purpose, and the wording that their messages share."""

import difflib
import logging
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """A mistake in the user's input. The message says what is wrong, where, and what to change."""


class DivergedError(UserError, FloatingPointError):
    """An update has ruined the weights in memory. They must not be saved."""


class UserCodeError(RuntimeError):
    """The user's own function raised. Its exception is the `__cause__`, and is shown with its traceback."""


class ToolArgumentError(Exception):
    """The model called a tool with arguments that do not fit. The message is for the model."""


class RankZeroError(RuntimeError):
    """Another rank failed, usually rank 0, and reports why. The others raise this at the same point."""


def format_error(error: BaseException) -> str:
    """What the terminal shows for an error. Only the user's own code, and our bugs, get a traceback."""
    if isinstance(error, UserCodeError) and error.__cause__:
        return "".join(traceback.format_exception(error.__cause__)) + f"\nError: {error}"
    if isinstance(error, UserError | UserCodeError | FloatingPointError | OSError):
        return f"Error: {error}"
    return "".join(traceback.format_exception(error))


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, or lists them when none is near."""
    known = list(known)
    nearest = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(known)}."


def brief(value: object, limit: int = 80) -> str:
    """`repr(value)`, cut to fit in a message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def first_line(error: BaseException) -> str:
    """What another library's exception says, without the pages of advice that may follow."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that data or model output cannot steer a terminal."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


@contextmanager
def without_warnings() -> Iterator[None]:
    """For loading a model again, which would repeat them."""
    logger = logging.getLogger("rollgrad")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
