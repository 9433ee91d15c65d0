"""One run for each combination of some keys' values, and a table of the results."""

from rollgrad.sweep.command import run_sweep

__all__ = ["run_sweep"]
