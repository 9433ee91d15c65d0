"""The rules that compare held-out results with the training reward."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from rollgrad.config import Config
from rollgrad.config.data import unnamed
from rollgrad.config.objective import TEACHER
from rollgrad.config.saving import NOT_STORED
from rollgrad.metric_names import k_of
from rollgrad.monitoring.diagnostics.kinds import Diagnostic
from rollgrad.monitoring.diagnostics.trend import WINDOW, Trend, format_number
from rollgrad.storage.logs import scalars

# Guesses.
_MARGIN = 0.035  # of a pass rate that was logged without its interval
_SATURATED = 0.9  # a pass rate that starts above this cannot show progress, as when every reward is above the threshold
_MOSTLY_SOLVED = 0.5
_HARDLY = 0.1  # share of what there was to gain
_FALLEN = 0.5  # in units of the widest reward/std of any training step
_FALLEN_SHARE = 0.2  # of its best value, for a reward that training gives no scale for
_RISEN_LOSS = 0.1  # share of the lowest held-out loss
_SMALL_LOSS = 0.01  # nats a token: a rise of less is no news


def logged_ks(row: Mapping[str, Any]) -> list[int]:
    """The k of each pass@k in a row of eval.jsonl."""
    return sorted(filter(None, map(k_of, scalars(dict(row)))))


def has_own_rewards(config: Config) -> bool:
    """Whether evaluation scores with other rewards than training, so that their means cannot be compared."""
    trained = [source.rewards for source in config.training_sources]
    return any(source.rewards and source.rewards not in trained for source in config.held_out_sources)


def data_name(source: Any) -> str | None:
    """What names a data set or its files. None for rows in memory, and for their placeholder in a stored config."""
    names = [name for each in unnamed(source) for name in (each if isinstance(each, list | tuple) else [each])]
    is_named = all(isinstance(name, str) and not name.endswith(NOT_STORED) for name in names)
    return "\n".join(names) if is_named else None


def evaluates_on_training_data(config: Config) -> bool:
    """Whether both keys name one data set. A reasoning-gym task makes other problems for each."""
    name = data_name(config.data.eval)
    return name is not None and not name.startswith("reasoning_gym:") and name == data_name(config.data.train)


def check_held_out_loss(
    lowest: dict[str, Any], step: int, evaluation: Mapping[str, Any], config: Config
) -> Iterator[Diagnostic]:
    """Compares SFT's loss, or the KL to a teacher, with its `lowest` so far, which it keeps up to date."""
    key = f"kl/{TEACHER}" if config.distills else "loss"
    if (value := scalars(dict(evaluation)).get(key)) is None:
        return
    if value < lowest.get("value", math.inf):
        lowest.update(step=step, value=value)
    elif value - lowest["value"] > max(_RISEN_LOSS * lowest["value"], _SMALL_LOSS):
        yield Diagnostic(
            "held_out_loss",
            f"held-out {key} went from {format_number(lowest['value'])} at step {lowest['step']} to "
            f"{format_number(value)} at step {step}. The model is overfitting, or its steps are too large.",
            f"Lower update.lr (now {config.update.lr:g}), train for fewer steps, or keep the best with "
            f"checkpoint.best={key}.",
        )


class HeldOut:
    """The first, the best and the latest evaluation. They are kept in `state`, which is checkpointed as JSON."""

    def __init__(self, state: dict[str, Any], config: Config, trend: Trend) -> None:
        self.state, self.config, self.trend = state, config, trend

    def add(self, step: int, evaluation: Mapping[str, Any]) -> None:
        numbers = scalars(dict(evaluation))
        point: dict[str, Any] = {"step": step}
        if "reward/mean" in numbers:
            point["reward"] = numbers["reward/mean"]
        for key in (f"pass@{k}" for k in logged_ks(numbers)[:1]):
            low, high = numbers.get(f"ci_low/{key}"), numbers.get(f"ci_high/{key}")
            margin = _MARGIN if low is None or high is None else (high - low) / 2
            point |= {"key": key, "passed": numbers[key], "margin": margin}
        if len(point) == 1:
            return
        first = self.state.get("first", point)
        if (first.keys(), first.get("key")) != (point.keys(), point.get("key")):
            self.state.clear()  # what is measured has changed
        self.state.setdefault("first", point)
        for name in point.keys() & {"passed", "reward"}:
            self.state[name] = max(self.state.get(name, point), point, key=lambda each: each[name])
        self.state["last"] = point

    @property
    def has_two(self) -> bool:
        return bool(self.state) and self.state["first"]["step"] < self.state["last"]["step"]

    def is_recent(self, step: int) -> bool:
        return self.has_two and step - self.state["last"]["step"] < WINDOW

    def check(self) -> Iterator[Diagnostic]:
        if not self.state:
            return
        first, last = self.state["first"], self.state["last"]
        if fallen := self._fallen():
            yield Diagnostic(
                "held_out_fell",
                f"{_describe(self.state[fallen], last, fallen)}. The model is getting worse on prompts that it is not "
                "trained on.",
                f"Check in samples.jsonl that the reward pays for what you want. If it does, lower update.lr (now "
                f"{self.config.update.lr:g}), or train for fewer steps.",
            )
        elif first["step"] == 0 < last["step"] and self.trend.has_risen() and self._is_flat():
            scorer = "eval.rewards" if has_own_rewards(self.config) else "the reward"
            yield Diagnostic(
                "held_out_flat",
                f"the training reward has risen, but {self.describe()}. That may be reward hacking or overfitting.",
                "Check in samples.jsonl that the reward pays for what you want, and train on more prompts like the "
                f"held-out ones. A sample passes only if {scorer} gives more than eval.threshold (now "
                f"{self.config.eval.threshold:g}).",
            )

    def doubt(self) -> str | None:
        """Why the latest evaluation does not bear out a training reward that has risen to near its best."""
        first, last = self.state["first"], self.state["last"]
        if evaluates_on_training_data(self.config):
            return "data.eval is the training data, so it may have been memorised. Evaluate on other prompts."
        if self._is_below_threshold():
            return "No held-out sample gets more than eval.threshold (now 0). If 0 is the best reward, lower that."
        if not (self._pass_rate_tells or self._rewards_compare):
            return (
                "Nearly every held-out sample passed before training, so that cannot show whether the task has been "
                f"learned. Raise eval.threshold (now {self.config.eval.threshold:g}), or use harder held-out prompts."
            )
        if self._rewards_compare and not (last["reward"] > first["reward"] and self._reward_is_halfway()):
            return "The held-out reward has risen too little to show that the task has been learned."
        if self._pass_rate_tells and last["passed"] < _MOSTLY_SOLVED:
            return "Most held-out samples still fail, so the task has not been learned."
        if self._pass_rate_tells and last["passed"] - first["passed"] <= _noise(first, last):
            return "That change could be chance. More prompts in data.eval would show whether it is."
        return None

    def describe(self) -> str:
        first = self.state["first"]
        name = "passed" if self._pass_rate_tells or "reward" not in first else "reward"
        return _describe(first, self.state["last"], name)

    @property
    def _pass_rate_tells(self) -> bool:
        return self.state["first"].get("passed", 1) < _SATURATED

    @property
    def _rewards_compare(self) -> bool:
        return "reward" in self.state and self.trend.has("reward/mean") and not has_own_rewards(self.config)

    def _fallen(self) -> str | None:
        """Which result is well below its best."""
        last = self.state["last"]
        if (best := self.state.get("passed")) and best["passed"] - last["passed"] > _noise(best, last):
            return "passed"
        if self._pass_rate_tells or not (best := self.state.get("reward")) or not self.trend.has_window("reward/mean"):
            return None
        allowed = _FALLEN * self.trend.spread() if self._rewards_compare else _FALLEN_SHARE * abs(best["reward"])
        return "reward" if best["reward"] - last["reward"] > allowed else None

    def _is_flat(self) -> bool:
        first, last = self.state["first"], self.state["last"]
        if self._is_below_threshold():
            return False
        if self._pass_rate_tells:
            return last["passed"] - first["passed"] < min(_noise(first, last), _HARDLY * (1 - first["passed"]))
        if not self._rewards_compare or self._reward_is_halfway():
            return False
        return last["reward"] - first["reward"] < _HARDLY * self.trend.change("reward/mean")

    def _is_below_threshold(self) -> bool:
        """Whether the held-out reward nears 0 from below, as one of -1 or 0 does. No sample can then pass."""
        first, last = self.state["first"], self.state["last"]
        none_pass = self._rewards_compare and self.config.eval.threshold == 0 and last.get("passed") == 0
        return none_pass and first["reward"] / 2 < last["reward"] <= 0

    def _reward_is_halfway(self) -> bool:
        """Whether the held-out reward is nearer to where the training reward is than to where it began."""
        return self.state["last"]["reward"] >= (self.trend.first("reward/mean") + self.trend.last("reward/mean")) / 2


def _noise(a: Mapping[str, Any], b: Mapping[str, Any]) -> float:
    return math.hypot(a["margin"], b["margin"])


def _describe(a: Mapping[str, Any], b: Mapping[str, Any], name: str) -> str:
    what, text = (a["key"], "{:.1%}".format) if name == "passed" else ("reward", format_number)
    return f"held-out {what} went from {text(a[name])} at step {a['step']} to {text(b[name])} at step {b['step']}"
