"""Gathers the runs that differ only in their seed. Each such experiment is one line in the charts."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rollgrad.report.runs import Run
from rollgrad.report.settings import differing_keys

_SEED = re.compile(r"(^|[+,_\-/ .]+)(seed[=_\- ]?|s)[0-9]+(?![^+,_\-/ .])", re.IGNORECASE)
_LONGEST_LABEL = 60  # of one that is made of settings


@dataclass(frozen=True)
class Experiment:
    label: str
    settings: dict[str, str]  # `seed` lists those of all its runs
    runs: list[Run]


def group_by_seed(runs: Sequence[Run]) -> list[Experiment]:
    groups: list[list[Run]] = []
    for run in runs:
        if group := next((group for group in groups if _is_another_seed(run, group)), None):
            group.append(run)
        else:
            groups.append([run])
    keys = differing_keys([_without_seed(group[0]) for group in groups])
    labels = [_label(group, keys) for group in groups]
    counts = Counter(labels)
    return [
        Experiment(label if counts[label] == 1 else _first_and_rest(group), _settings(group), group)
        for label, group in zip(labels, groups, strict=True)
    ]


def _is_another_seed(run: Run, group: Sequence[Run]) -> bool:
    """The same seed twice is a comparison of something that the configuration does not hold, such as code."""
    seeds = [each.settings.get("seed") for each in (run, *group)]
    return None not in seeds and seeds[0] not in seeds[1:] and _without_seed(run) == _without_seed(group[0])


def _settings(group: Sequence[Run]) -> dict[str, str]:
    seeds = [run.settings["seed"] for run in group if "seed" in run.settings]
    return group[0].settings | ({"seed": ", ".join(seeds)} if seeds else {})


def _without_seed(run: Run) -> dict[str, str]:
    return {key: value for key, value in run.settings.items() if key != "seed"}


def _label(group: Sequence[Run], differing: Sequence[str]) -> str:
    if len(group) == 1:
        return group[0].name
    stems = {_SEED.sub("", run.name).strip("+,_-/ .") for run in group}
    if len(stems) == 1 and (stem := stems.pop()):
        return stem
    settings = ", ".join(f"{key}={group[0].settings[key]}" for key in differing if key in group[0].settings)
    return settings if 0 < len(settings) <= _LONGEST_LABEL else _first_and_rest(group)


def _first_and_rest(group: Sequence[Run]) -> str:
    return group[0].name + f" and {len(group) - 1} more" * (len(group) > 1)
