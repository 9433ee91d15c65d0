"""Runs a `rollgrad` command in this process, which has already paid for the imports."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout

from rollgrad.cli.commands import app


class _Tee(io.StringIO):
    def write(self, text: str) -> int:
        print(text, end="", file=sys.__stdout__)  # at once, so that the log has it after a time-out
        return super().write(text)


def run_command(*arguments: str) -> tuple[int, str]:
    """Its exit status and its output."""
    with redirect_stdout(output := _Tee()), redirect_stderr(output):
        status = app(list(arguments), prog_name="rollgrad", standalone_mode=False)
    return status or 0, output.getvalue().strip()
