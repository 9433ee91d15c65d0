"""The steps of the loop: collect, score, update."""

import logging
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from rollgrad.config import Config
from rollgrad.errors import UserError
from rollgrad.learner import Scored
from rollgrad.learner.loss import Loss
from rollgrad.models.loading import save_model
from rollgrad.models.positions import context_length
from rollgrad.records import Rollout
from rollgrad.run.assembly import build_engine, build_learner, build_policy, build_tokenizer
from rollgrad.run.checkpoints import State
from rollgrad.run.collecting import Collector, describe
from rollgrad.run.evaluation import evaluate
from rollgrad.run.findings import Findings
from rollgrad.run.inputs import Inputs
from rollgrad.run.sampling import GroupSampler, Metrics

log = logging.getLogger(__name__)


class Trainer:
    """A policy, its source of rollouts and its learner. It writes nothing by itself."""

    def __init__(self, config: Config) -> None:
        self._inputs = inputs = Inputs(config, training=True)
        try:
            self.config = config = _with_replayed_steps(config, inputs)
            loss = Loss(config.objective)
            self.tokenizer = build_tokenizer(config.model)
            policy = build_policy(config.model, config.seed)
            self.model = policy.module
            context, engine = context_length(policy.core.config), build_engine(policy, config.rollout)
            if inputs.replay:
                inputs.replay.check_fits(policy.footprint.vocabulary, context)

            self._collector = self._evaluation = None
            if "data.train" in inputs.rows:
                prompts = inputs.prompts("data.train", self.tokenizer, config.sampling, context)
                sampler = GroupSampler(engine, self.tokenizer, inputs.rewards, config.sampling)
                self._collector = Collector(sampler, prompts, config.rollout, config.seed)
            if "data.eval" in inputs.rows:
                sampling = config.eval.sampling or config.sampling
                prompts = inputs.prompts("data.eval", self.tokenizer, sampling, context)
                # The policy itself is scored, not the rounded copy that rollouts may come from.
                exact = build_engine(policy, config.rollout.model_copy(update={"precision": None}))
                self._evaluation = GroupSampler(exact, self.tokenizer, inputs.rewards, sampling), prompts
            self._learner = build_learner(config, loss, policy, self.tokenizer)
        except BaseException:
            inputs.close()
            raise
        self._findings = Findings(config, policy.dtype)
        self._collected = 0

    @property
    def step(self) -> int:
        """How many rollouts it has been updated on."""
        return self._learner.steps_done

    def collect(self) -> Rollout:
        """The next rollout: sampled from the current weights and rewarded, or read from the file under `replay`."""
        start, step = time.perf_counter(), max(self._collected, self.step) + 1
        if self._collector:
            rollout = self._collector.rollout(step, version=self.step)
        else:
            assert self._inputs.replay
            rollout = self._inputs.replay.rollout(step)
        self._collected = step
        return replace(rollout, metrics={**rollout.metrics, "time/collect": time.perf_counter() - start})

    def score(self, rollout: Rollout) -> Scored:
        """Runs the anchors on it and works out its advantages."""
        return self._learner.score(rollout)

    def update(self, scored: Scored) -> Metrics:
        """Trains on it for all its epochs and mini-batches, and returns the step's metrics."""
        start, rollout = time.perf_counter(), scored.rollout
        learned = self._learner.update(scored)
        metrics: Metrics = {"step": self.step, **describe(rollout.trajectories), **rollout.metrics, **learned}
        seconds = time.perf_counter() - start + scored.metrics.get("time/score", 0) + (metrics.get("time/collect") or 0)
        tokens = (metrics["completion/count"] or 0) * (metrics["completion/mean_length"] or 0)
        metrics |= {"time/step": seconds, "tokens_per_second": tokens / seconds}
        for finding in self._findings.new(metrics):
            log.warning(finding)
        return metrics

    def evaluate(self) -> Metrics:
        """pass@k and the mean reward of the current weights on `data.eval`. It does not disturb training."""
        if self._evaluation is None:
            raise UserError("There is nothing to evaluate on. Set data.eval and rewards.")
        return evaluate(*self._evaluation, self.config.eval, self.config.seed)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the weights and the tokenizer, for plain transformers or, under LoRA, peft."""
        save_model(self.model, self.tokenizer, Path(folder))

    def state(self) -> State:
        """What a checkpoint holds. Sampling has no state: its random numbers follow from the seed and the step."""
        numbers, tensors = self._learner.state()
        numbers |= {"position": self._collector.position if self._collector else 0, "findings": self._findings.state}
        return State(self.step, numbers, tensors)

    def restore(self, state: State) -> None:
        self._learner.restore(state.step, state.numbers, state.tensors)
        self._findings.state, self._collected = state.numbers["findings"], state.step
        if self._collector:
            self._collector.position = state.numbers["position"]

    def close(self) -> None:
        """Ends any reward workers. The model stays usable."""
        self._inputs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()


def evaluate_model(config: Config) -> Metrics:
    """Scores `model.name` on `data.eval`, with no learner."""
    inputs = Inputs(config, training=False)
    try:
        tokenizer = build_tokenizer(config.model)
        policy = build_policy(config.model.model_copy(update={"lora": None}), config.seed)
        sampling = config.eval.sampling or config.sampling
        prompts = inputs.prompts("data.eval", tokenizer, sampling, context_length(policy.core.config))
        engine = build_engine(policy, config.rollout.model_copy(update={"precision": None}))
        return evaluate(GroupSampler(engine, tokenizer, inputs.rewards, sampling), prompts, config.eval, config.seed)
    finally:
        inputs.close()


def _with_replayed_steps(config: Config, inputs: Inputs) -> Config:
    """Unless `steps` is given, a replay runs to the end of its file."""
    if inputs.replay is None:
        return config
    last = inputs.replay.last_step
    if "steps" in config.model_fields_set and config.steps > last:
        raise UserError(f"steps is {config.steps}, and {inputs.replay.path} ends at step {last}. Set steps={last}.")
    return config if "steps" in config.model_fields_set else config.model_copy(update={"steps": last})
