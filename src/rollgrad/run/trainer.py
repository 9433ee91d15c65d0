"""The steps of the loop: collect, score, update."""

import logging
import os
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from rollgrad.config import Config
from rollgrad.errors import UserError
from rollgrad.learner import Scored
from rollgrad.learner.loss import Loss
from rollgrad.models import LanguageModel
from rollgrad.models.saving import save_model
from rollgrad.models.spec import model_spec
from rollgrad.monitoring.diagnostics import Diagnostics
from rollgrad.preflight.inputs import EVAL, TRAIN, Inputs
from rollgrad.preflight.plan import plan_memory
from rollgrad.records import Rollout
from rollgrad.rollouts.client import Engine
from rollgrad.rollouts.collector import Collector, describe
from rollgrad.rollouts.evaluation import Evaluation, evaluate
from rollgrad.rollouts.generator import GroupSampler, Metrics
from rollgrad.run.assembly import build_engines, build_learner, build_placement, build_policy, build_tokenizer
from rollgrad.storage import fingerprints
from rollgrad.storage.checkpoints import Saved, State

log = logging.getLogger(__name__)


class Trainer:
    """A policy, its source of rollouts and its learner. It writes nothing by itself."""

    def __init__(self, config: Config) -> None:
        placement = build_placement(config)
        self._fingerprints = {"model.name": fingerprints.of_loaded_model(config.model.name, config.out)}
        with ExitStack() as stack:
            self._inputs = inputs = Inputs(config, training=True, is_rank_zero=placement.mesh.is_rank_zero)
            stack.callback(inputs.close)
            self.config = config = with_replayed_steps(config, inputs)
            loss = Loss(config.objective, config.log.top_k)
            self.tokenizer = build_tokenizer(config.model)
            sketch = model_spec(config.model.name, "model.name", config.model.trust_remote_code, config.model.lora)
            prompts = inputs.prompts(self.tokenizer, sketch.context_length)
            plan_memory(
                config, sketch, prompts.get(TRAIN), placement.device, placement.dtype, placement.mesh.world.size
            )
            self._policy = policy = build_policy(config.model, placement, config.seed)
            self.model = policy.module
            if inputs.replay:
                inputs.replay.check_fits(policy.profile.vocab_size, policy.context_length)
            if policy.context_length != sketch.context_length:
                prompts = inputs.prompts(self.tokenizer, policy.context_length)
            self._learner = build_learner(config, loss, policy, placement, self.tokenizer)

            self._collector = self._evaluation = None
            engine, evaluation_engine = build_engines(config, policy, list(prompts.values()))
            stack.callback(engine.close)
            if TRAIN in prompts:
                sampler = _sampler(engine, policy, self.tokenizer, inputs, TRAIN)
                self._collector = Collector(sampler, prompts[TRAIN], config.rollout, config.seed)
                self._fingerprints[TRAIN] = fingerprints.of_prompts(prompts[TRAIN])
            if EVAL in prompts:
                self._evaluation = _sampler(evaluation_engine, policy, self.tokenizer, inputs, EVAL), prompts[EVAL]
            self._resources = stack.pop_all()
        self._findings = Diagnostics(config, policy.dtype)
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
        if not isinstance(scored, Scored):
            raise UserError("`update` takes what `score` returns: trainer.update(trainer.score(rollout)).")
        start, rollout = time.perf_counter(), scored.rollout
        learned = self._learner.update(scored)
        metrics: Metrics = {"step": self.step, **describe(rollout.trajectories), **rollout.metrics, **learned}
        seconds = time.perf_counter() - start + scored.metrics.get("time/score", 0) + (metrics.get("time/collect") or 0)
        tokens = (metrics["completion/count"] or 0) * (metrics["completion/mean_length"] or 0)
        metrics |= {"time/step": seconds, "tokens_per_second": tokens / seconds}
        for finding in self._findings.new(metrics):
            log.warning(finding)
        return metrics

    def evaluate(self, save: str | os.PathLike[str] | None = None) -> Evaluation:
        """pass@k and the mean reward of the current weights on `data.eval`. It does not disturb training.

        `save` is a file for the samples.
        """
        if self._evaluation is None:
            raise UserError("There is nothing to evaluate on. Set data.eval and rewards.")
        return evaluate(
            *self._evaluation, self.config.eval, self.config.seed, self.step, None if save is None else Path(save)
        )

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the weights and the tokenizer, for plain transformers or, under LoRA, peft."""
        save_model(self._policy, self.tokenizer, Path(folder))

    def state(self) -> State:
        """What a checkpoint holds. There is no random state: every draw follows from the seed and the step."""
        numbers = {"learner": self._learner.numbers(), "findings": self._findings.state, "inputs": self._fingerprints}
        return State(
            self.step, numbers | {"collector": self._collector and self._collector.state()}, self._learner.tensors()
        )

    def restore(self, saved: Saved) -> None:
        for key, digest in self._fingerprints.items():
            if digest and saved.numbers["inputs"].get(key) not in (digest, None):
                raise UserError(
                    f"{key} is not what the run in {self.config.out} began with. That is another experiment: set "
                    "another out."
                )
        self._learner.restore(saved.step, saved.numbers["learner"])
        saved.read_into(self._learner.tensors())
        self._findings.state, self._collected = saved.numbers["findings"], saved.step
        if self._collector:
            self._collector.restore(saved.numbers["collector"])

    def close(self) -> None:
        """Ends any reward workers, and any server that it started. The model stays usable."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()


def evaluate_model(config: Config, save: Path | None) -> Evaluation:
    """Scores `model.name` on `data.eval`, with no learner."""
    placement = build_placement(config)
    with closing(Inputs(config, training=False, is_rank_zero=placement.mesh.is_rank_zero)) as inputs:
        tokenizer = build_tokenizer(config.model)
        policy = build_policy(config.model.model_copy(update={"lora": None}), placement, config.seed)
        prompts = inputs.prompts(tokenizer, policy.context_length)[EVAL]
        with closing(build_engines(config, policy, [prompts])[1]) as engine:
            return evaluate(
                _sampler(engine, policy, tokenizer, inputs, EVAL), prompts, config.eval, config.seed, 0, save
            )


def _sampler(engine: Engine, policy: LanguageModel, tokenizer: Any, inputs: Inputs, key: str) -> GroupSampler:
    return GroupSampler(engine, policy, tokenizer, inputs.rewards[key], inputs.dialogues, inputs.samplings[key])


def with_replayed_steps(config: Config, inputs: Inputs) -> Config:
    """Unless `steps` is given, a replay runs to the end of its file."""
    if inputs.replay is None:
        return config
    last = inputs.replay.last_step
    if "steps" in config.model_fields_set and config.steps > last:
        raise UserError(f"steps is {config.steps}, and {inputs.replay.path} ends at step {last}. Set steps={last}.")
    return config if "steps" in config.model_fields_set else config.model_copy(update={"steps": last})
