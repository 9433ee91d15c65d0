"""How a command ends when something goes wrong."""

import os
import re
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from signal import SIGINT

import typer

from rollgrad.errors import RankZeroError, UserCodeError, UserError, first_line, printable

# Seconds. torchrun ends all ranks once one has failed, and the first must have given its reason by then.
_RANK_ZERO_REPORTS_WITHIN = 10


@contextmanager
def explained() -> Iterator[None]:
    """A user's mistake gets a message. Only their own code's exceptions, and our bugs, get a traceback."""
    try:
        yield
    except KeyboardInterrupt as stop:
        raise typer.Exit(128 + getattr(stop, "number", SIGINT)) from None
    except RankZeroError:
        time.sleep(_RANK_ZERO_REPORTS_WITHIN)
        raise typer.Exit(1) from None
    except UserCodeError as error:
        _fail("".join(traceback.format_exception(error.__cause__)) + f"\nError: {error}")
    except (UserError, FloatingPointError) as error:
        _fail(f"Error: {error}")
    except (RuntimeError, MemoryError) as error:
        if "torch" in sys.modules and _is_out_of_memory(error):
            _fail(f"Error: out of memory: {first_line(error)}\n`rollgrad check` shows what takes it.")
        if not re.search("Connection (closed|reset) by peer", str(error)):
            raise
        _fail(f"Rank {os.environ.get('RANK')} stops, as another rank has failed.")
    except BrokenPipeError:
        raise
    except OSError as error:
        _fail(f"Error: {error}\nOnce that is put right, the same command goes on from the last checkpoint.")


def _is_out_of_memory(error: BaseException) -> bool:
    from rollgrad.hardware import is_out_of_memory

    return is_out_of_memory(error)


def _fail(message: str) -> None:
    print(printable(message), file=sys.stderr)
    raise typer.Exit(1) from None
