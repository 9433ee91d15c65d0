"""Runs a `rollgrad` command in this process, which has already paid for the imports."""

import io
from contextlib import redirect_stderr, redirect_stdout

from rollgrad.cli.commands import app


def run_command(*arguments: str) -> tuple[int, str]:
    """Its exit status and its output, which also goes to the log."""
    output = io.StringIO()
    try:
        with redirect_stdout(output), redirect_stderr(output):
            status = app(list(arguments), prog_name="rollgrad", standalone_mode=False)
    finally:
        print(output.getvalue())
    return status or 0, output.getvalue().strip()
