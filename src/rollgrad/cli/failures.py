"""How a command ends when something goes wrong."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from signal import SIGINT

import typer

from rollgrad.errors import UserCodeError, UserError, printable


@contextmanager
def explained() -> Iterator[None]:
    """A user's mistake gets a message. Only their own code's exceptions, and our bugs, get a traceback."""
    try:
        yield
    except KeyboardInterrupt as stop:
        raise typer.Exit(128 + getattr(stop, "number", SIGINT)) from None
    except UserCodeError as error:
        _fail("".join(traceback.format_exception(error.__cause__)) + f"\nError: {error}")
    except (UserError, FloatingPointError) as error:
        _fail(f"Error: {error}")
    except BrokenPipeError:
        raise
    except OSError as error:
        _fail(f"Error: {error}\nOnce that is put right, the same command goes on from the last checkpoint.")


def _fail(message: str) -> None:
    print(printable(message), file=sys.stderr)
    raise typer.Exit(1) from None
