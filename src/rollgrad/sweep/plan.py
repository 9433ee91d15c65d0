"""A sweep's combinations, each with its checked configuration or the reason why it has none."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rollgrad.config import Config
from rollgrad.errors import UserError
from rollgrad.monitoring.trackers import check_trackers
from rollgrad.preflight.checks import check_for_training
from rollgrad.recipes import configure
from rollgrad.sweep.axes import Choice, parse_axes
from rollgrad.sweep.names import folder_name

_MOST_RUNS = 10_000


@dataclass(frozen=True)
class Combination:
    choices: tuple[Choice, ...]  # of the keys that have several values
    name: str  # of its folder
    config: Config | None  # None: it cannot run
    problem: str = ""


def plan(source: str, overrides: Sequence[str]) -> tuple[Path, list[Combination]]:
    """The sweep's folder, which is still each configuration's `out`, and the combinations."""
    axes = parse_axes(overrides)
    if (count := math.prod(map(len, axes))) > _MOST_RUNS:
        raise UserError(f"That is {count:,} runs, and a sweep takes {_MOST_RUNS:,}. Give fewer values.")
    combinations = []
    for choices in itertools.product(*axes):
        swept = tuple(choice for choice, axis in zip(choices, axes, strict=True) if len(axis) > 1)
        try:
            config = configure(source, [choice.layer for choice in choices])
            check_for_training(config)
            check_trackers(config.log)
            combinations.append(Combination(swept, folder_name(swept), config))
        except UserError as error:
            combinations.append(Combination(swept, folder_name(swept), None, str(error)))
    refuse_if_none_can_run(combinations)
    _refuse_repeats(combinations)
    return next(Path(one.config.out) for one in combinations if one.config), combinations


def refuse_if_none_can_run(combinations: Sequence[Combination]) -> None:
    if not any(one.config for one in combinations):
        first, alike = combinations[0], len({one.problem for one in combinations}) == 1
        raise UserError(first.problem if alike else f"No combination can run. For {first.name}:\n{first.problem}")


def _refuse_repeats(combinations: Sequence[Combination]) -> None:
    seen: dict[str, Combination] = {}
    for one in combinations:
        if one.config and (earlier := seen.setdefault(repr(one.config), one)) is not one:
            key = next(ours.key for ours, theirs in zip(one.choices, earlier.choices, strict=True) if ours != theirs)
            raise UserError(
                f"{earlier.name} and {one.name} are the same run: two values of {key} mean the same, or a later key "
                "overrides them. Remove one."
            )
