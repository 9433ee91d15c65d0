"""Markdown tables of means and spreads over seeds."""

from collections.abc import Iterable, Sequence
from statistics import fmean, stdev


def spread(values: Sequence[float], form: str = ".3f", factor: float = 1.0) -> str:
    """The mean ± the standard deviation, with n - 1."""
    mean = f"{factor * fmean(values):{form}}"
    return f"{mean} ± {factor * stdev(values):{form}}" if len(values) > 1 else mean


def percent(values: Sequence[float]) -> str:
    return spread(values, ".1f", 100)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
