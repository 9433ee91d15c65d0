"""Applies every rule as a run goes on. The rules about a step's rollout, the sampler and entropy are here."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from rollgrad.config import Config
from rollgrad.config.environment import AGENTS_AT_ONCE
from rollgrad.monitoring.diagnostics.held_out import HeldOut, check_held_out_loss, data_name, has_own_rewards
from rollgrad.monitoring.diagnostics.kinds import Diagnostic
from rollgrad.monitoring.diagnostics.reward_terms import RewardTerm, check_terms, is_at_top, reward_name, reward_terms
from rollgrad.monitoring.diagnostics.trend import Trend, format_number
from rollgrad.storage.changes import HELD_OUT_KEY, REWARD_KEY
from rollgrad.storage.logs import scalars

# Mean |log-prob difference|. Measured on SmolLM2-135M: about 4e-6 in float32 and 0.03 in bfloat16.
_FLOAT32_MISMATCH = 1e-3
_LARGE_MISMATCH = 0.05
_LARGE_BFLOAT16_MISMATCH = 0.1
_LARGE_CORRECTED_MISMATCH = 0.25  # a guess, for a mismatch that the user made on purpose and corrects
_MOSTLY = 0.9

# The rest are guesses.
_COLLAPSED = 0.1  # share of the initial entropy
_RUNAWAY = 1.5  # times the initial entropy
_MOSTLY_FLAT = 0.8
_MOSTLY_UNSCORED = 0.5
_LONG_WAIT = 1.0  # seconds

_ABOUT_SAMPLING = ("unscored", "mostly_unscored", "flat", "no_signal", "truncated")


class Diagnostics:
    """Applies the rules step by step. `dtype` is the compute dtype or its name; any but float32 counts as bfloat16."""

    def __init__(self, config: Config, dtype: object) -> None:
        self.config, self._float32 = config, str(dtype).removeprefix("torch.") == "float32"
        self.state: dict[str, Any] = {"reported": [], "rewards_varied": False}
        self._terms: list[RewardTerm] = []
        self._step, self._learns_from_rewards = 0, config.learns_from_rewards

    def new_warnings(self, metrics: Mapping[str, Any]) -> Iterator[str]:
        """Like `check`, but as messages, and each only once in a run."""
        self._notice_changes()
        return self._unreported(metrics["step"], self.check(metrics))

    def new_evaluation_warnings(self, step: int, evaluation: Mapping[str, Any]) -> Iterator[str]:
        """Like `check_evaluation`, but as messages, and each only once in a run."""
        self._notice_changes()
        return self._unreported(step, self.check_evaluation(step, evaluation))

    def check(self, metrics: Mapping[str, Any]) -> list[Diagnostic]:
        """The diagnostics that hold at this step. Call it once for each step, in order."""
        self._step, self._terms = metrics["step"], reward_terms(self.config, metrics) or self._terms
        self._trend.add(metrics, (term.key for term in self._terms))
        known = scalars(dict(metrics))
        found = [*self._check_step(known), *self._check_mismatch(known)]
        if self._learns_from_rewards:
            found = [*self._check_rewards(known), *self._check_terms(), *found, *self._check_trend()]
        if self.config.rollout.engine != "replay":
            return found
        where = " This run replays a file, so make that change in the run that writes it."
        return [replace(each, fix=each.fix + where * (each.kind in _ABOUT_SAMPLING)) for each in found]

    def check_evaluation(self, step: int, evaluation: Mapping[str, Any]) -> list[Diagnostic]:
        """The diagnostics that hold at an evaluation. Call it after `check` for its step."""
        self._held_out.add(step, evaluation)
        losses = check_held_out_loss(self.state.setdefault("held_out_loss", {}), step, evaluation, self.config)
        return [*self._held_out.check(), *losses]

    def forget(self, changed_key: str) -> None:
        """Starts the trends anew that a change to this config key has broken."""
        if REWARD_KEY.match(changed_key):
            self.state |= {"trend": {}, "held_out": {}}
        elif HELD_OUT_KEY.match(changed_key):
            self.state |= {"held_out": {}, "held_out_loss": {}}

    def note(self) -> Diagnostic | None:
        """A note on a reward that has risen to near its best, unless a warning explains the rise.

        It claims success only if each reward is near its own top, and a recent evaluation agrees.
        """
        trend, held_out = self._trend, self._held_out
        if not (self._learns_from_rewards and trend.has_risen()) or any(self._check_terms()) or any(held_out.check()):
            return None
        terms = [term for term in self._terms if trend.has_window(term.key)]
        each = "; ".join(f"{term.name} {trend.describe(term.key)}" for term in terms)
        problem = (
            f"the training reward rose {trend.describe('reward/mean')}{f' ({each})' * (len(terms) > 1)}, near the best "
            "that the run has seen"
        )
        problem += f", and {held_out.describe()}." if held_out.has_two else "."
        if not held_out.state and not self.config.evaluates:
            doubt: str | None = "No held-out result shows whether the model is better at the task. Set data.eval."
        elif held_out.state and not (held_out.has_two or self.config.eval.on_start):
            doubt = "One evaluation cannot show whether the model is better at the task. Next time set eval.on_start."
        elif not held_out.is_recent(self._step):
            doubt = "No recent evaluation shows whether the model is better at the task. A finished run ends with one."
        elif short := [term.name for term in terms if not is_at_top(term, trend)]:
            doubt = f"That does not show that the task has been learned: {' and '.join(short)} could still improve."
        else:
            doubt = held_out.doubt()
        if doubt:
            return Diagnostic("risen", problem, doubt)
        fix = "Falling entropy and groups with equal rewards are then expected."
        if not has_own_rewards(self.config):
            fix += " Both results come from the same reward, so read a few samples to see what it pays for."
        return Diagnostic("learned", problem, f"{fix} To teach the model more, use harder prompts.")

    @property
    def _trend(self) -> Trend:
        return Trend(self.state.setdefault("trend", {}))  # older checkpoints have none

    @property
    def _held_out(self) -> HeldOut:
        return HeldOut(self.state.setdefault("held_out", {}), self.config, self._trend)

    def _notice_changes(self) -> None:
        """A run may have resumed with other settings than its checkpoint had."""
        config = self.config
        settings = {
            "rewards": [[reward_name(spec), spec.weight] for spec in config.training_rewards],
            "eval.rewards": [[reward_name(spec), spec.weight] for spec in config.eval.rewards],
            "eval.problems": config.eval.problems,
            "eval.threshold": config.eval.threshold,
            "eval.sampling": config.eval.sampling and config.eval.sampling.model_dump_json(),
            "data.eval": zlib.crc32(ascii(data_name(config.data.eval)).encode()),  # it may be a long list
        }
        for key, before in self.state.get("settings", {}).items():
            if settings.get(key) != before:
                self.forget(key)
        self.state["settings"] = settings

    def _unreported(self, step: int, diagnostics: Iterable[Diagnostic]) -> Iterator[str]:
        for diagnostic in diagnostics:
            if (key := f"{diagnostic.kind} {diagnostic.reward}".strip()) not in self.state["reported"]:
                self.state["reported"].append(key)
                yield f"Step {step}: {diagnostic.problem} {diagnostic.fix}"

    def _check_terms(self) -> Iterator[Diagnostic]:
        if self.state["rewards_varied"] and len(self._terms) > 1:
            yield from check_terms(self._terms, self._trend)

    def _check_rewards(self, metrics: Mapping[str, float]) -> Iterator[Diagnostic]:
        config, count = self.config, metrics.get("completion/count")
        by_group = not config.objective.advantage.uses_critic
        varies = metrics.get("reward/flat_groups", 0) < 1 if by_group else metrics.get("reward/std", 1) > 0
        scored = count != 0 and "reward/mean" in metrics
        self.state["rewards_varied"] |= scored and varies
        if count and (unscored := metrics.get("reward/unscored", 0)) == count:
            problem = "no completion has a reward, so none is learned from."
            yield Diagnostic("unscored", problem, _fix_for_unscored(metrics))
        elif count and unscored > _MOSTLY_UNSCORED * count:
            problem = f"{unscored:g} of {count:g} completions have no reward, and the mean reward leaves them out."
            yield Diagnostic("mostly_unscored", problem, _fix_for_unscored(metrics))
        if scored and not self.state["rewards_varied"]:
            # Not once it has varied: a task that has been learned gives equal rewards too.
            where, mean = " within a group" * by_group, format_number(metrics["reward/mean"])
            yield Diagnostic(
                "flat",
                f"the reward never varies{where} (mean {mean}), so it teaches nothing.",
                "Check the reward on a few completions (rollout.save=true; for a chat they reach it as lists of "
                "messages). If it is right, use prompts that are neither all solved nor all failed, or raise "
                "sampling.temperature.",
            )
        if config.objective.advantage.scale == "mean" and by_group and varies and metrics.get("reward/mean", 1) < 0:
            yield Diagnostic(
                "negative",
                f"the mean reward is {format_number(metrics['reward/mean'])}, and MaxRL learns nothing from a group "
                "whose mean is not above 0.",
                "Make the rewards 0 for a failure and above 0 for a success.",
            )

    def _check_step(self, metrics: Mapping[str, float]) -> Iterator[Diagnostic]:
        config = self.config
        if self._learns_from_rewards and metrics.get("completion/truncated", 0) >= _MOSTLY:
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
        if (waited := metrics.get("time/wait", 0)) > max(_LONG_WAIT, metrics.get("time/step", 0) / 2):
            whom = "agent" if config.environment.agent else "environment" if config.environment.plays else "tools"
            problem = (
                f"{waited:.3g} s of the step's {metrics.get('time/step', waited):.3g} s went to waiting for the {whom}."
            )
            yield Diagnostic("waiting", problem, _fix_for_waiting(config))
        if metrics["step"] > config.steps and config.update.schedule != "constant":
            problem = f"the learning rate has decayed to 0, as steps is {config.steps}."
            yield Diagnostic("schedule", problem, "Raise steps, or set update.schedule=constant.")
        if metrics.get("update/tokens") == 0:
            problem = "there is no trained token, so the weights are unchanged."
            yield Diagnostic("untrained", problem, self._fix_for_untrained(metrics))

    def _fix_for_untrained(self, metrics: Mapping[str, float]) -> str:
        count = metrics.get("completion/count")
        if count == 0 or metrics.get("rollout/groups_kept") == 0:
            return "The rollout is empty."
        if count and metrics.get("reward/unscored") == count and self._learns_from_rewards:
            return "A completion without a reward is not trained on."
        if not self.config.objective.train_truncated and metrics.get("completion/truncated"):
            return "Completions that were cut off are left out. Set objective.train_truncated=true."
        return "Check the action masks."

    def _check_mismatch(self, metrics: Mapping[str, float]) -> Iterator[Diagnostic]:
        gap, rollout, objective = metrics.get("mismatch/mean_abs", 0), self.config.rollout, self.config.objective
        builtin, stale = rollout.engine == "builtin", metrics.get("rollout/staleness", 0) > 0
        sampling = self.config.sampling
        filtered = sampling.top_k is not None or sampling.top_p < 1 or sampling.min_p > 0
        unfiltered_loss = objective.views.loss != "sampled" and (filtered or sampling.temperature != 1)
        large = _LARGE_MISMATCH if self._float32 else _LARGE_BFLOAT16_MISMATCH
        if (unrecorded := metrics.get("mismatch/routing_missing", 0)) > _MOSTLY:
            yield Diagnostic(
                "unrecorded",
                f"{unrecorded:.0%} of the trained tokens have no recorded experts, so the trainer chose its own.",
                "Sample them with objective.routing_replay=true too, or set objective.routing_replay=false.",
            )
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
            cause = "The loss leaves out the sampler's temperature or filters. Set objective.views.loss=sampled."
        elif stale:
            cause = f"The likely cause is old weights. Lower rollout.max_staleness (now {rollout.max_staleness})."
        elif builtin and rollout.precision:
            cause = f"The likely cause is a sampler in {rollout.precision}. Set rollout.precision=null."
        elif builtin:
            cause = "The likely cause is bfloat16 arithmetic. Set model.dtype=float32."
        else:
            cause = "The sampler probably had old or other weights, or another temperature, top-k or top-p."
        fix = "" if objective.correction else " objective.correction={} corrects for what remains."
        if not (objective.routing_replay or stale or unfiltered_loss) and "bfloat16" in cause:
            fix = f" In a mixture of experts, objective.routing_replay=true removes a part of it.{fix}"
        yield Diagnostic("mismatch", f"sampler and trainer disagree: mismatch/mean_abs is {gap:.3g}.", cause + fix)

    def _check_trend(self) -> Iterator[Diagnostic]:
        """Learning a task also lowers entropy and makes groups flat, so these are faults only if it has stalled."""
        trend, config = self._trend, self.config
        if trend.is_rising() or trend.has_risen(dips=True):
            return
        stalled = ""
        if trend.has_window("reward/mean"):
            stalled = f", and the reward has stalled at {format_number(trend.last('reward/mean'))}"
        if trend.has_window("entropy") and trend.last("entropy") < _COLLAPSED * trend.first("entropy"):
            keep = "raise objective.simko.alpha" if config.objective.simko else "set objective.simko={}"
            anchor = next(iter(config.objective.anchors), "start")
            yield Diagnostic(
                "collapse",
                f"entropy has collapsed, {trend.describe('entropy')} over the last {trend.window('entropy')} "
                f"steps{stalled}. The policy hardly explores any more.",
                f"Lower update.lr (now {config.update.lr:g}), {keep}, raise objective.entropy_bonus, or raise "
                f"objective.anchors.{anchor}.coef for a KL penalty.",
            )
        has_climbed = trend.has_window("entropy") and trend.last("entropy") > _RUNAWAY * trend.first("entropy")
        if has_climbed and (bonus := config.objective.entropy_bonus) > 0:
            yield Diagnostic(
                "runaway",
                f"entropy has climbed {trend.describe('entropy')}{stalled}. The bonus is all that a group with equal "
                "rewards trains on, so the text can turn to noise.",
                f"Lower objective.entropy_bonus (now {bonus:g}), and go back to a step from before the climb.",
            )
            return  # the groups with no signal are its effect
        # Dynamic sampling is the fix, and has its own diagnostic, as has a reward that has never varied.
        by_group = not config.objective.advantage.uses_critic and not config.rollout.resample
        judged = by_group and self.state["rewards_varied"] and trend.has_window("reward/flat_groups")
        if judged and (flat := trend.last("reward/flat_groups")) >= _MOSTLY_FLAT:
            yield Diagnostic(
                "no_signal",
                f"most groups give no signal: {flat:.0%} had equal rewards over the last "
                f"{trend.window('reward/flat_groups')} steps{stalled}.",
                f"Use prompts that are neither all solved nor all failed, raise rollout.group_size (now "
                f"{config.rollout.group_size}), or replace such groups with rollout.resample=3.",
            )


def _fix_for_waiting(config: Config) -> str:
    episodes, settings = config.rollout.prompts * config.rollout.group_size, config.environment
    limit = settings.concurrency or (AGENTS_AT_ONCE if settings.agent else None)
    cure = f"Set environment.concurrency={episodes}"
    slowest = "the slowest episode sets the pace: bound it with environment.timeout, or raise rollout.prompts."
    if limit is None:
        return f"{cure}, which runs sync code in threads, and never in lockstep. If that gains nothing, {slowest}"
    return f"{cure}, so that all episodes wait at once." if limit < episodes else f"All run at once, so {slowest}"


def _fix_for_unscored(metrics: Mapping[str, float]) -> str:
    fixes = {
        "reward/timeouts": "A reward ran out of time. Raise its `timeout`.",
        "reward/crashes": "A reward's worker process crashed. Run the reward on those completions to find out why.",
        "reward/judge_failures": "The judge gave no score. Its replies are under `extra` in samples.jsonl.",
        "environment/timeouts": "The environment ran out of time. Raise environment.timeout.",
        "environment/failures": "The environment or agent raised. To see the traceback, set environment.on_error=stop.",
    }
    sources = "the rewards" + ", and the environment or agent," * ("environment/failures" in metrics)
    return " ".join(fix for key, fix in fixes.items() if metrics.get(key)) or f"Check why {sources} return None."
