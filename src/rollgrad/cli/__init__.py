"""The command line."""

from rollgrad.cli.commands import main

__all__ = ["main"]
