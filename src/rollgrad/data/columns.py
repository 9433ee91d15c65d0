"""Matches a name in a template, a configuration or a function's signature to a column of the data."""

from collections.abc import Collection


def find_column(name: str, columns: Collection[str]) -> str | None:
    """`ground_truth` takes the column `Ground Truth` where there is none of its own name."""
    if name in columns:
        return name
    return next((column for column in columns if plain_name(column) == plain_name(name)), None)


def plain_name(name: str) -> str:
    return "_".join(name.lower().split())
