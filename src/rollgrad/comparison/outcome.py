"""A run's final results: one number for each measure, and where its samples were saved, one for each prompt."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from statistics import fmean

from rollgrad.config import Config
from rollgrad.errors import printable
from rollgrad.metric_names import DISTINCT, k_of, split_source
from rollgrad.monitoring.diagnostics.trend import ends, measured
from rollgrad.pass_at_k import pass_at_k
from rollgrad.storage.logs import Row, evaluation_samples, open_or_empty, scalars

TRAINING = {"reward": "reward/mean", "loss": "loss", "entropy": "entropy"}  # by a measure's name, its metric
DISTINCT_RIGHT, HELD_OUT_REWARD = "distinct right", "held-out reward"
_NAMES = {DISTINCT: DISTINCT_RIGHT, "reward/mean": HELD_OUT_REWARD}


@dataclass(frozen=True)
class _Prompt:
    """What the samples of one held-out prompt came to."""

    place: tuple[str | None, int]  # its set, and its row there
    successes: int
    distinct: int
    reward: float


@dataclass(frozen=True)
class Outcome:
    """How one run ended. Its measures go by the names of a sweep's columns."""

    folder: Path
    config: Config
    values: dict[str, float]
    evaluation: Row  # of its last step; empty if there is none

    @property
    def samples(self) -> int:
        """For each prompt, when it was evaluated. The configuration may have changed since."""
        counts = self.evaluation.get("successes")
        return len(counts) - 1 if isinstance(counts, list) and len(counts) > 1 else self.config.eval.samples

    @property
    def places(self) -> list[tuple[str | None, int]]:
        """Which prompts have saved samples."""
        return [prompt.place for prompt in self._prompts]

    @cached_property
    def by_prompt(self) -> dict[str, list[float]]:
        """The measures that the saved samples reproduce."""
        found = {}
        for measure, key in _held_out_measures(self.evaluation).items():
            source, name = split_source(key)
            values = self._values([each for each in self._prompts if source in (None, each.place[0])], name)
            if values and math.isclose(fmean(values), self.values[measure], abs_tol=1e-9):
                found[measure] = values
        return found

    def _values(self, prompts: Sequence[_Prompt], name: str) -> list[float]:
        if (k := k_of(name)) and k <= self.samples:
            return [pass_at_k(self.samples, each.successes, k) for each in prompts]
        return [each.distinct if name == DISTINCT else each.reward for each in prompts] if name in _NAMES else []

    @cached_property
    def _prompts(self) -> list[_Prompt]:
        """Empty if the file is missing or damaged."""
        if not self.evaluation:
            return []
        with open_or_empty(evaluation_samples(self.folder, self.evaluation["step"])) as file:
            try:
                return [*_read_prompts(map(json.loads, file), self.samples)]
            except (ValueError, RecursionError, KeyError, TypeError, AttributeError, OverflowError):
                return []


def read_outcome(folder: Path, config: Config, steps: Sequence[Row], evaluations: Sequence[Row]) -> Outcome:
    """The logs are in step order. An evaluation from before the last step is no final result."""
    rows, values = [*map(measured, steps)], {}
    for name, key in TRAINING.items():
        if (series := [row[key] for row in rows if key in row]) and not (name == "loss" and config.learns_from_rewards):
            values[name] = ends(series)[1]
    last = next((row for row in evaluations[-1:] if not steps or row["step"] >= steps[-1]["step"]), {})
    return Outcome(folder, config, values | {name: last[key] for name, key in _held_out_measures(last).items()}, last)


def informative(outcomes: Sequence[Outcome]) -> list[str]:
    """The held-out measures of these runs in order, without those that only repeat pass@k."""

    def says_more(outcome: Outcome, measure: str) -> bool:
        name, on, source = measure.partition(" on ")
        value = outcome.values[measure]
        if name == HELD_OUT_REWARD:
            return not math.isclose(value, outcome.values.get(f"pass@1{on}{source}", math.nan), abs_tol=1e-9)
        return name != DISTINCT_RIGHT or value > 1

    found = {name for each in outcomes for name in each.values if name not in TRAINING and says_more(each, name)}
    return sorted(found, key=_order)


def _order(measure: str) -> tuple[str, int, str]:
    return measure.partition(" on ")[2], len(measure), measure


def _held_out_measures(evaluation: Row) -> dict[str, str]:
    """By each measure's name, its key."""
    keys = {}
    for key in scalars(evaluation):
        source, name = split_source(key)
        if name in _NAMES or re.fullmatch("pass@.*|loss|kl/[^/]+", name):
            measure = _NAMES.get(name, name if name.startswith("pass@") else f"held-out {name}")
            keys[printable(measure if source is None else f"{measure} on {source}")] = key
    return keys


def _read_prompts(lines: Iterator[Row], samples: int) -> Iterator[_Prompt]:
    while group := [*islice(lines, samples)]:
        (place,) = {(line.get("source"), line["row"]) for line in group}
        rewards = [line["reward"] for line in group if line["reward"] is not None]
        counts = (sum(line.get(key) is True for line in group) for key in ("success", "distinct"))
        yield _Prompt(place, next(counts), next(counts), fmean(rewards) if rewards else math.nan)
