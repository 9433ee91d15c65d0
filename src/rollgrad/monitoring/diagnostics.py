"""Training diagnostics: rules that spot a problem in a step's metrics, and say what to change.

Training logs them as warnings. The report applies the same rules to a stored log, in which any key may be missing.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from rollgrad.config import Config

# Mean |log-prob difference|. Measured on SmolLM2-135M: about 4e-6 in float32 and 0.03 in bfloat16.
_FLOAT32_MISMATCH = 1e-3
_LARGE_MISMATCH = 0.05
_LARGE_BFLOAT16_MISMATCH = 0.1
_LARGE_CORRECTED_MISMATCH = 0.25  # a guess, for a mismatch that the user made on purpose and corrects
_MOSTLY = 0.9

# The rest are guesses.
WINDOW = 10  # steps over which a trend is measured
FIRST_STEPS = 3  # averaged for a metric's initial value
_COLLAPSED = 0.1  # share of the initial entropy
_MOSTLY_FLAT = 0.8
# These are in units of the widest reward/std of any step, as a reward can have any scale.
_RISING = 0.1
_RISEN = 0.25
_NEAR_BEST = 0.9  # for rewards of 0 and 1, a mean of about 0.75 or more

TITLES = {
    "unscored": "No completion has a reward",
    "untrained": "No token is trained",
    "flat": "The reward never varies",
    "mismatch": "The sampler disagrees with the trainer",
    "collapse": "Entropy has collapsed",
    "no_signal": "Most groups give no signal",
    "truncated": "Most answers are cut off",
    "resample": "Dynamic sampling falls short",
    "schedule": "The learning rate is 0",
    "learned": "The task has been learned",
}


@dataclass(frozen=True)
class Diagnostic:
    kind: str  # a key of TITLES
    problem: str
    fix: str


class Diagnostics:
    """Applies the rules step by step. `dtype` is the compute dtype or its name; any but float32 counts as bfloat16."""

    def __init__(self, config: Config, dtype: object) -> None:
        self.config, self._float32 = config, str(dtype).removeprefix("torch.") == "float32"
        self.state: dict[str, Any] = {"reported": [], "rewards_varied": False}

    def new_warnings(self, metrics: Mapping[str, float | None]) -> Iterator[str]:
        """Like `check`, but as messages, and each kind only once in a run."""
        for diagnostic in self.check(metrics):
            if diagnostic.kind not in self.state["reported"]:
                self.state["reported"].append(diagnostic.kind)
                yield f"Step {metrics['step']}: {diagnostic.problem} {diagnostic.fix}"

    def check(self, metrics: Mapping[str, float | None]) -> list[Diagnostic]:
        """The diagnostics that hold at this step. Call it once for each step, in order."""
        known = {name: value for name, value in metrics.items() if value is not None}
        self._trend.add(known)
        return [*self._check_rollout(known), *self._check_mismatch(known), *self._check_trend()]

    def note(self) -> Diagnostic | None:
        """A note that the task has been learned, if it has. Falling entropy and flat groups are then expected."""
        trend = self._trend
        if not trend.has_learned(dips=False):
            return None
        problem = (
            f"the reward rose from {trend.first('reward/mean'):.3g} to {trend.last('reward/mean'):.3g}, near the best "
            "that the run has seen. Falling entropy and groups with equal rewards are what that looks like."
        )
        return Diagnostic("learned", problem, "Nothing needs to change. To teach it more, use harder prompts.")

    @property
    def _trend(self) -> "_Trend":
        return _Trend(self.state.setdefault("trend", {}))  # older checkpoints have none

    def _check_rollout(self, metrics: Mapping[str, float]) -> Iterator[Diagnostic]:
        config, count = self.config, metrics.get("completion/count")
        by_group = not config.objective.advantage.uses_critic
        varies = metrics.get("reward/flat_groups", 0) < 1 if by_group else metrics.get("reward/std", 1) > 0
        scored = count != 0 and "reward/mean" in metrics
        self.state["rewards_varied"] |= scored and varies
        if count and metrics.get("reward/unscored") == count:
            yield Diagnostic(
                "unscored", "no completion has a reward, so none is learned from.", "Check what the rewards return."
            )
        elif scored and not self.state["rewards_varied"]:
            # Not once it has varied: a task that has been learned gives equal rewards too.
            where = " within a group" * by_group
            yield Diagnostic(
                "flat",
                f"the reward never varies{where} (mean {metrics['reward/mean']:.3g}), so it teaches nothing.",
                "Check the reward on a few completions (rollout.save=true; for a chat they reach it as lists of "
                "messages), make the task easier, or sample more widely.",
            )
        if metrics.get("completion/truncated", 0) >= _MOSTLY:
            others = ", environment.max_turns or environment.max_turn_tokens" * ("completion/mean_turns" in metrics)
            yield Diagnostic(
                "truncated",
                f"{metrics['completion/truncated']:.0%} of the completions were cut off at the length limit.",
                f"Raise sampling.max_new_tokens (now {config.sampling.max_new_tokens}){others}, or end them with "
                "sampling.stop.",
            )
        wanted = config.rollout.prompts
        if config.rollout.resample and (kept := metrics.get("rollout/groups_kept", wanted)) < wanted:
            yield Diagnostic(
                "resample",
                f"dynamic sampling found {kept:g} of {wanted} groups whose rewards differ, and trains on those alone.",
                "Raise rollout.resample, or use prompts that are neither all solved nor all failed.",
            )
        if metrics["step"] > config.steps and config.update.schedule != "constant":
            yield Diagnostic(
                "schedule", f"the learning rate has decayed to 0, as steps is {config.steps}.", "Raise it."
            )
        if metrics.get("update/tokens") == 0:
            fix = "The rollout is empty." if count == 0 else "Check objective.train_truncated and the action masks."
            yield Diagnostic("untrained", "there is no trained token, so the weights are unchanged.", fix)

    def _check_mismatch(self, metrics: Mapping[str, float]) -> Iterator[Diagnostic]:
        gap, rollout, objective = metrics.get("mismatch/mean_abs", 0), self.config.rollout, self.config.objective
        builtin, stale = rollout.engine == "builtin", metrics.get("rollout/staleness", 0) > 0
        sampling = self.config.sampling
        filtered = sampling.top_k is not None or sampling.top_p < 1 or sampling.min_p > 0
        unfiltered_loss = objective.views.loss != "sampled" and (filtered or sampling.temperature != 1)
        large = _LARGE_MISMATCH if self._float32 else _LARGE_BFLOAT16_MISMATCH
        if gap <= _FLOAT32_MISMATCH:
            return
        if metrics.get("mismatch/mean_abs_raw", gap) < gap / 4:
            cause = "The engine's log-probs look like those from before temperature. Have it report processed ones."
        elif metrics.get("mismatch/mean_abs_tempered", gap) < gap / 4:
            cause = "The engine's log-probs look like those from before top-k and top-p. Have it report processed ones."
        elif builtin and self._float32 and not (rollout.precision or stale or unfiltered_loss):
            cause = "The rollout is probably from older weights. Collect it after the last update."
        elif gap <= (_LARGE_CORRECTED_MISMATCH if objective.correction else large):
            return
        elif unfiltered_loss:
            cause = f"views.loss={objective.views.loss} leaves out the sampler's temperature or filters. Use `sampled`."
        elif stale:
            cause = f"The likely cause is rollout.max_staleness={rollout.max_staleness}."
        elif builtin:
            key = f"rollout.precision={rollout.precision}" if rollout.precision else "bfloat16 arithmetic"
            cause = f"The likely cause is {key}."
        else:
            cause = "The sampler probably had old or other weights, or another temperature, top-k or top-p."
        fix = "" if objective.correction else " objective.correction={} corrects for what remains."
        yield Diagnostic("mismatch", f"sampler and trainer disagree: mismatch/mean_abs is {gap:.3g}.", cause + fix)

    def _check_trend(self) -> Iterator[Diagnostic]:
        """Learning a task also lowers entropy and makes groups flat, so these are faults only if it has stalled."""
        trend, config = self._trend, self.config
        if trend.is_rising() or trend.has_learned(dips=True):
            return
        stalled = f", and the reward has stalled at {trend.last('reward/mean'):.3g}" * trend.has_window("reward/mean")
        if trend.has_window("entropy") and (now := trend.last("entropy")) < _COLLAPSED * trend.first("entropy"):
            keep = "raise objective.simko.alpha" if config.objective.simko else "set objective.simko={}"
            yield Diagnostic(
                "collapse",
                f"entropy has collapsed, from {trend.first('entropy'):.3g} to {now:.3g} over the last {WINDOW} "
                f"steps{stalled}. The policy hardly explores any more.",
                f"Lower update.lr (now {config.update.lr:g}), {keep}, raise objective.entropy_bonus, or add a KL "
                "penalty in objective.anchors.",
            )
        # Dynamic sampling is the fix, and has its own diagnostic, as has a reward that has never varied.
        by_group = not config.objective.advantage.uses_critic and not config.rollout.resample
        judged = by_group and self.state["rewards_varied"] and trend.has_window("reward/flat_groups")
        if judged and (flat := trend.last("reward/flat_groups")) >= _MOSTLY_FLAT:
            yield Diagnostic(
                "no_signal",
                f"most groups give no signal: {flat:.0%} had equal rewards over the last {WINDOW} steps{stalled}.",
                f"Use prompts that are neither all solved nor all failed, raise rollout.group_size (now "
                f"{config.rollout.group_size}), or replace such groups with rollout.resample=3.",
            )


class _Trend:
    """The first and the latest values of a few metrics. They are kept in `state`, which is checkpointed as JSON."""

    def __init__(self, state: dict[str, Any]) -> None:
        self.state = state

    def add(self, metrics: Mapping[str, float]) -> None:
        finite = {name: float(value) for name, value in metrics.items() if math.isfinite(value)}
        if finite.get("completion/count") == 0:
            return
        if finite.get("update/tokens") == 0:
            finite.pop("entropy", None)  # it is logged as 0
        for name in ("reward/mean", "reward/flat_groups", "entropy"):
            if name in finite:
                kept = self.state.get(name, {"first": [], "last": []})
                self.state[name] = {
                    "first": [*kept["first"], finite[name]][:FIRST_STEPS],
                    "last": [*kept["last"], finite[name]][-2 * WINDOW :],
                }
        if "reward/mean" in finite:
            # The highest possible reward is not known. A mean plus its deviation is what the better completions got.
            spread = finite.get("reward/std", 0.0)
            self.state["spread"] = max(self.state.get("spread", 0.0), spread)
            self.state["best"] = max(self.state.get("best", -math.inf), finite["reward/mean"] + spread)

    def has_window(self, name: str) -> bool:
        return name in self.state and len(self.state[name]["last"]) >= WINDOW

    def first(self, name: str) -> float:
        return fmean(self.state[name]["first"])

    def last(self, name: str) -> float:
        return fmean(self.state[name]["last"][-WINDOW:]) if name in self.state else math.nan

    def is_rising(self) -> bool:
        if not self.has_window("reward/mean"):
            return False
        earlier, later = self._halves()
        return later - earlier > _RISING * self._spread()

    def has_learned(self, *, dips: bool) -> bool:
        """Whether the reward has risen to near its best. With `dips`, either of the last two windows counts."""
        if not self.has_window("reward/mean"):
            return False
        now, spread = max(self._halves()) if dips else self.last("reward/mean"), self._spread()
        return now - self.first("reward/mean") > _RISEN * spread and self.state["best"] - now <= _NEAR_BEST * spread

    def _halves(self) -> tuple[float, float]:
        rewards = self.state["reward/mean"]["last"]
        return fmean(rewards[: len(rewards) // 2]), fmean(rewards[len(rewards) // 2 :])

    def _spread(self) -> float:
        """In a log without reward/std, the mean's own rise gives the scale."""
        return self.state["spread"] or (self.state["best"] - self.first("reward/mean")) / 2
