"""Matches a name in a template, a configuration or a function's signature to a column of the data."""

from collections.abc import Collection, Mapping
from itertools import islice
from typing import Any

from rollgrad.errors import brief

_MAX_SHOWN, _MAX_CHARACTERS = 20, 500


def find_column(name: str, columns: Collection[str]) -> str | None:
    """The column with this exact name, or else one that differs in case and spacing, such as `Ground Truth`."""
    if name in columns:
        return name
    wanted = normalize_name(name)
    return next((column for column in columns if normalize_name(column) == wanted), None)


def normalize_name(name: str) -> str:
    return "_".join(name.lower().split())


def missing_column(name: str, columns: Collection[str]) -> str:
    return (
        f"there is no column {name}; the columns are {brief(list(columns), 200)}. "
        "Name one of them in data.prompt_column, or in the braces of data.prompt_template."
    )


def short_columns(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Those that a saved sample shows beside its completion, such as the answer: numbers and short texts."""
    short = {name: cell for name, cell in columns.items() if _is_short(cell)}
    return dict(islice(short.items(), _MAX_SHOWN))


def _is_short(cell: Any) -> bool:
    if isinstance(cell, str):
        return len(cell) <= _MAX_CHARACTERS
    return isinstance(cell, int | float) and abs(cell) < 1e100  # which NaN is not
