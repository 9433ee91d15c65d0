"""Experiments: sets of runs that differ only in their seed. Each is one line in the charts."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rollgrad.report.runs import Run

_SEED = re.compile(r"(^|[+,_\-/ .]+)(seed[=_\- ]?|s)[0-9]+(?![^+,_\-/ .])", re.IGNORECASE)
_MAX_LABEL = 60  # characters, for a label that is made of settings


@dataclass(frozen=True)
class Experiment:
    label: str
    settings: dict[str, str]  # `seed` lists those of all its runs
    runs: list[Run]


def find_experiments(runs: Sequence[Run]) -> list[Experiment]:
    members: list[list[Run]] = []
    for run in runs:
        if others := next((others for others in members if _is_another_seed(run, others)), None):
            others.append(run)
        else:
            members.append([run])
    keys = differing_keys([_without_seed(each[0]) for each in members])
    labels = [_label(each, keys) for each in members]
    counts = Counter(labels)
    return [
        Experiment(label if counts[label] == 1 else _first_and_rest(each), _settings(each), each)
        for label, each in zip(labels, members, strict=True)
    ]


def _is_another_seed(run: Run, runs: Sequence[Run]) -> bool:
    """The same seed twice is a comparison of something that the configuration does not hold, such as code."""
    seeds = [each.settings.get("seed") for each in (run, *runs)]
    return None not in seeds and seeds[0] not in seeds[1:] and _without_seed(run) == _without_seed(runs[0])


def _settings(runs: Sequence[Run]) -> dict[str, str]:
    seeds = [run.settings["seed"] for run in runs if "seed" in run.settings]
    return runs[0].settings | ({"seed": ", ".join(seeds)} if seeds else {})


def _without_seed(run: Run) -> dict[str, str]:
    return {key: value for key, value in run.settings.items() if key != "seed"}


def _label(runs: Sequence[Run], differing: Sequence[str]) -> str:
    if len(runs) == 1:
        return runs[0].name
    stems = {_SEED.sub("", run.name).strip("+,_-/ .") for run in runs}
    if len(stems) == 1 and (stem := stems.pop()):
        return stem
    settings = ", ".join(f"{key}={runs[0].settings[key]}" for key in differing if key in runs[0].settings)
    return settings if 0 < len(settings) <= _MAX_LABEL else _first_and_rest(runs)


def _first_and_rest(runs: Sequence[Run]) -> str:
    return runs[0].name + f" and {len(runs) - 1} more" * (len(runs) > 1)


def differing_keys(settings: Sequence[Mapping[str, str]]) -> list[str]:
    """The keys whose values differ. A section that is off in some runs is shown by the keys under it."""
    known = [each for each in settings if each]
    keys = list(dict.fromkeys(key for each in known for key in each))
    differing = [key for key in keys if len({each.get(key) for each in known}) > 1]
    sections = {key.rsplit(".", depth)[0] for key in differing for depth in range(1, key.count(".") + 1)}
    return [
        key
        for key in differing
        if key not in sections or any(each.get(key) not in (None, "null", "{}") for each in known)
    ]
