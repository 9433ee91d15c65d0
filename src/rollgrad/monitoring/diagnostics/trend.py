"""A metric's value at the start of a run and now. Diagnostics, the report and a sweep's table all quote these."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

from rollgrad.storage.logs import scalars

# All guesses.
WINDOW = 10  # steps over which a trend is measured
FIRST_STEPS = 3  # averaged for a metric's initial value
# These are in units of the widest reward/std of any step, as a reward can have any scale.
_RISING = 0.1
_RISEN = 0.25
_NEAR_BEST = 0.9  # for rewards of 0 and 1, a mean of about 0.75 or more


def measured(metrics: Mapping[str, Any]) -> dict[str, float]:
    """A step's numbers, without the means that are logged as 0 when there was nothing to average."""
    empty: tuple[str, ...] = ()
    if metrics.get("update/tokens") == 0:
        empty = ("entropy", "mismatch/mean_abs", "kl/")
    if metrics.get("completion/count") == 0:
        empty += ("reward/flat_groups", "completion/mean_length", "completion/truncated")
    return {name: value for name, value in scalars(dict(metrics)).items() if not name.startswith(empty)}


def windows(steps: int) -> tuple[int, int]:
    """How many of these steps make the first value, and how many the last. Each takes at most half of them."""
    half = max(steps // 2, 1)
    return min(FIRST_STEPS, half), min(WINDOW, half)


def ends(values: Sequence[float]) -> tuple[float, float]:
    first, last = windows(len(values))
    return fmean(values[:first]), fmean(values[-last:])


def format_number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value + 0:.3g}"


class Trend:
    """The first and the latest values of a few metrics. They are kept in `state`, which is checkpointed as JSON."""

    def __init__(self, state: dict[str, Any]) -> None:
        self.state = state

    def add(self, metrics: Mapping[str, Any], reward_keys: Iterable[str]) -> None:
        self.state.setdefault("from_start", "reward/mean" not in self.state)
        numbers = measured(metrics)
        for name in ("reward/mean", "reward/flat_groups", "entropy", *reward_keys):
            if (value := numbers.get(name)) is not None:
                kept = self.state.get(name, {"first": [], "last": []})
                self.state[name] = {
                    "first": [*kept["first"], value][:FIRST_STEPS],
                    "last": [*kept["last"], value][-2 * WINDOW :],
                    "low": min(kept.get("low", value), value),
                    "high": max(kept.get("high", value), value),
                }
        if "reward/mean" in numbers:
            # The highest possible reward is not known. A mean plus its deviation is what the better completions got.
            spread = numbers.get("reward/std", 0.0)
            self.state["steps"] = self.state.get("steps", 0) + 1
            self.state["spread"] = max(self.state.get("spread", 0.0), spread)
            self.state["best"] = max(self.state.get("best", -math.inf), numbers["reward/mean"] + spread)

    @property
    def from_start(self) -> bool:
        """False after resuming from a checkpoint that has only the total reward's history."""
        return self.state.get("from_start", False)

    @property
    def scored_steps(self) -> int:
        """For how many steps each reward has been followed."""
        return self.state.get("steps", 0)

    def has(self, name: str) -> bool:
        return name in self.state

    def has_window(self, name: str) -> bool:
        return self.has(name) and len(self.state[name]["last"]) >= WINDOW

    def window(self, name: str) -> int:
        """The number of steps behind `last`."""
        return windows(len(self.state[name]["last"]))[1]

    def first(self, name: str) -> float:
        return fmean(self.state[name]["first"][: windows(len(self.state[name]["last"]))[0]])

    def last(self, name: str) -> float:
        return ends(self.state[name]["last"])[1]

    def change(self, name: str) -> float:
        return self.last(name) - self.first(name)

    def describe(self, name: str) -> str:
        return f"from {format_number(self.first(name))} to {format_number(self.last(name))}"

    def extremes(self, name: str) -> tuple[float, float]:
        return self.state[name]["low"], self.state[name]["high"]

    def noise(self, name: str) -> float:
        """Two standard errors of `change`. Differences between neighbouring steps leave out the trend itself."""
        variance = fmean((b - a) ** 2 for a, b in pairwise(self.state[name]["last"])) / 2
        return 2 * math.sqrt(variance * (1 / FIRST_STEPS + 1 / self.window(name)))

    def is_rising(self) -> bool:
        if not self.has_window("reward/mean"):
            return False
        earlier, later = self._halves()
        return later - earlier > _RISING * self.spread()

    def has_risen(self, *, dips: bool = False) -> bool:
        """Whether the total reward has risen to near its best. With `dips`, either of the last two windows counts."""
        if not self.has_window("reward/mean"):
            return False
        now, spread = max(self._halves()) if dips else self.last("reward/mean"), self.spread()
        return now - self.first("reward/mean") > _RISEN * spread and self.state["best"] - now <= _NEAR_BEST * spread

    def spread(self) -> float:
        """In a log without reward/std, the mean's own rise gives the scale."""
        return self.state["spread"] or (self.state["best"] - self.first("reward/mean")) / 2

    def _halves(self) -> tuple[float, float]:
        rewards = self.state["reward/mean"]["last"]
        return fmean(rewards[: len(rewards) // 2]), fmean(rewards[len(rewards) // 2 :])
