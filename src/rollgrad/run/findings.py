"""Reads each step's metrics for signs that the run is not doing what its user thinks, and says what to change."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from rollgrad.config import Config

# Mean |log-prob difference|. Measured on SmolLM2-135M: about 4e-6 in float32 and 0.03 in bfloat16.
_FLOAT32_MISMATCH = 1e-3
_LARGE_MISMATCH = 0.05
_LARGE_BFLOAT16_MISMATCH = 0.1
_LARGE_CORRECTED_MISMATCH = 0.25  # a guess, for a mismatch that the user made on purpose and corrects
_MOSTLY = 0.9


class Findings:
    """Each kind is reported once in a run."""

    def __init__(self, config: Config, dtype: torch.dtype) -> None:
        self.config, self.dtype = config, dtype
        self.state: dict[str, Any] = {"reported": [], "rewards_varied": False}

    def new(self, metrics: Mapping[str, float | None]) -> Iterator[str]:
        known = {name: value for name, value in metrics.items() if value is not None}
        for kind, text in (*self._of_the_rollout(known), *self._of_the_mismatch(known)):
            if kind not in self.state["reported"]:
                self.state["reported"].append(kind)
                yield f"Step {known['step']}: {text}"

    def _of_the_rollout(self, metrics: Mapping[str, float]) -> Iterator[tuple[str, str]]:
        config, count = self.config, metrics["completion/count"]
        by_group = config.objective.advantage.baseline != "gae"
        varies = metrics["reward/flat_groups"] < 1 if by_group else metrics.get("reward/std", 0) > 0
        self.state["rewards_varied"] |= bool(count and varies)
        if count and metrics["reward/unscored"] == count:
            yield "unscored", "no completion has a reward, so none is learned from. Check what the rewards return."
        elif count and not self.state["rewards_varied"]:
            # Not once it has varied: a task that has been learned gives equal rewards too.
            where = " within a group" * by_group
            text = (
                f"the reward never varies{where} (mean {metrics['reward/mean']:.3g}), so it teaches nothing. Check the "
                "reward on a few completions (rollout.save=true; for a chat they reach it as lists of messages), make "
                "the task easier, or sample more widely."
            )
            yield "flat", text
        if metrics["completion/truncated"] >= _MOSTLY:
            text = (
                f"{metrics['completion/truncated']:.0%} of the completions were cut off at the length limit. Raise "
                f"sampling.max_new_tokens (now {config.sampling.max_new_tokens}), or end them with sampling.stop."
            )
            yield "truncated", text
        if (kept := metrics.get("rollout/groups_kept", config.rollout.prompts)) < config.rollout.prompts:
            text = (
                f"dynamic sampling found {kept} of {config.rollout.prompts} groups whose rewards differ, and trains on "
                "those alone. Raise rollout.resample, or use prompts that are neither all solved nor all failed."
            )
            yield "resample", text
        if metrics["step"] > config.steps and config.update.schedule != "constant":
            yield "schedule", f"the learning rate has decayed to 0, as steps is {config.steps}. Raise it."
        if not metrics["update/tokens"]:
            cure = "Check objective.train_truncated and the action masks." if count else "The rollout is empty."
            yield "untrained", f"there is no trained token, so the weights are unchanged. {cure}"

    def _of_the_mismatch(self, metrics: Mapping[str, float]) -> Iterator[tuple[str, str]]:
        gap, rollout, objective = metrics["mismatch/mean_abs"], self.config.rollout, self.config.objective
        builtin, stale = rollout.engine == "builtin", metrics.get("rollout/staleness", 0) > 0
        sampling = self.config.sampling
        filtered = sampling.top_k is not None or sampling.top_p < 1 or sampling.min_p > 0
        unfiltered_loss = objective.views.loss != "sampled" and (filtered or sampling.temperature != 1)
        large = _LARGE_MISMATCH if self.dtype == torch.float32 else _LARGE_BFLOAT16_MISMATCH
        if gap <= _FLOAT32_MISMATCH:
            return
        if metrics.get("mismatch/mean_abs_raw", gap) < gap / 4:
            cause = "The engine's log-probs look like those from before temperature. Have it report processed ones."
        elif metrics.get("mismatch/mean_abs_tempered", gap) < gap / 4:
            cause = "The engine's log-probs look like those from before top-k and top-p. Have it report processed ones."
        elif builtin and self.dtype == torch.float32 and not (rollout.precision or stale or unfiltered_loss):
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
        cure = "" if objective.correction else " objective.correction={} corrects for what remains."
        yield "mismatch", f"sampler and trainer disagree: mismatch/mean_abs is {gap:.3g}. {cause}{cure}"
