"""The keyword arguments of an environment's `reset` and of an agent: whichever of those on offer they name."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from rollgrad.data.columns import find_column
from rollgrad.data.image_column import with_pil_images
from rollgrad.errors import UserError
from rollgrad.usercode.loading import copied


def keyword_sources(function: Callable[..., Any], known: Collection[str], where: str) -> dict[str, str]:
    """For each keyword that the function is called with, the name among `known` of what fills it."""
    parameters = inspect.signature(function).parameters.values()
    sources = {name: name for name in known} if any(p.kind is p.VAR_KEYWORD for p in parameters) else {}
    for parameter in (p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)):
        if (source := find_column(parameter.name, known)) is not None:
            sources[parameter.name] = source
        elif parameter.default is parameter.empty:
            raise UserError(
                f"{where} needs the argument {parameter.name}, and the data has no such column. It is given "
                f"{', '.join(known)}. Rename the argument or the column."
            )
    return sources


def needs_prompt(function: Callable[..., Any]) -> bool:
    parameter = inspect.signature(function).parameters.get("prompt")
    return parameter is not None and parameter.default is parameter.empty


def keywords(
    function: Callable[..., Any], columns: Mapping[str, Any], seed: int, where: str, standard: Mapping[str, Any]
) -> dict[str, Any]:
    """Those of one call. A column called `seed` takes the place of the run's."""
    given = {"seed": seed} | {name: with_pil_images(copied(cell)) for name, cell in columns.items()} | dict(standard)
    return {name: given[source] for name, source in keyword_sources(function, given, where).items()}
