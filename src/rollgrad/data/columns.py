"""Matches a name in a template, a configuration or a function's signature to a column of the data."""

from collections.abc import Collection

from rollgrad.errors import brief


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
