"""The trainer, with the three parts of a step: collect a rollout, score it, update on it."""

import logging
import os
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import datetime
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Self

from rollgrad.config import Config
from rollgrad.config.objective import SimkoConfig
from rollgrad.config.sources import EVAL, TRAIN
from rollgrad.data.columns import short_columns
from rollgrad.data.detokenizer import Detokenizer
from rollgrad.errors import UserError
from rollgrad.hardware import release_freed_memory
from rollgrad.learner import Batch
from rollgrad.learner.loss import Loss
from rollgrad.metric_names import split_source
from rollgrad.models.policy import policy_settings
from rollgrad.models.saving import save_model
from rollgrad.models.spec import policy_spec
from rollgrad.monitoring.diagnostics import Diagnostics
from rollgrad.monitoring.logged_samples import logged_samples
from rollgrad.native.buffers import release_buffers
from rollgrad.preflight.dry_run import describe_step, learning_rate_advice
from rollgrad.preflight.inputs import Inputs
from rollgrad.preflight.memory import check_memory
from rollgrad.preflight.processor import is_processor
from rollgrad.records import Metrics, Rollout
from rollgrad.rollouts.evaluation import Evaluation
from rollgrad.rollouts.metrics import rollout_metrics
from rollgrad.run.assembly import (
    build_collector,
    build_frozen_policy,
    build_generators,
    build_learner,
    build_placement,
    build_policy,
    build_runner,
)
from rollgrad.run.evaluation import Evaluator
from rollgrad.run.kept_weights import load_step, settings_for
from rollgrad.run.migration import current_names
from rollgrad.storage import fingerprints
from rollgrad.storage.checkpoints import Checkpoint, SavedCheckpoint
from rollgrad.storage.fingerprints import FROZEN
from rollgrad.storage.kept_steps import find_step
from rollgrad.storage.logs import names_checkpoint

log = logging.getLogger(__name__)


class Trainer:
    """A policy, its source of rollouts and its learner. It writes nothing by itself.

    `started` is the time that a chat template reads, so that a run's prompts stay the same on the next day.
    `log_folder` is for the logs of the vLLM servers that it starts. `may_adapt_experts` is False for a run that began
    without LoRA on its experts.
    """

    def __init__(
        self,
        config: Config,
        started: datetime | None = None,
        log_folder: Path | None = None,
        *,
        may_adapt_experts: bool = True,
    ) -> None:
        placement = build_placement(config)
        self._fingerprints = {"model.name": fingerprints.of_loaded_model(config.model.name, config.out)}
        loss = Loss(config.objective, config.log.top_k)
        with ExitStack() as stack:
            inputs = stack.enter_context(
                closing(Inputs(config, training=True, is_rank_zero=placement.mesh.is_rank_zero, started=started))
            )
            self.tokenizer, self._replay = inputs.tokenizer, inputs.replay
            settings = policy_settings(config, may_adapt_experts=may_adapt_experts)
            spec = policy_spec(settings)
            prompts = inputs.prompts(spec.context_length)
            check_memory(
                inputs.config, spec, prompts.get(TRAIN), placement.device, placement.dtype, placement.mesh.world.size
            )

            self._policy = policy = build_policy(settings, placement, config.seed, stack, inputs.processor)
            self.model = policy.module
            self._fingerprints[FROZEN] = policy.origin.frozen_digest
            if inputs.replay:
                inputs.replay.check_fits(policy.profile.vocab_size, policy.context_length)
            if policy.context_length != spec.context_length:
                prompts = inputs.prompts(policy.context_length)
            inputs.count_steps(prompts)
            self.config = config = inputs.config
            self._advice = [*learning_rate_advice(config, spec.weights, has_adapters=bool(spec.adapters))]
            self._learner = build_learner(config, loss, policy, placement, self.tokenizer)

            generators = build_generators(inputs, policy, prompts, stack, log_folder)
            self._prompts, self._collector, self._evaluator = prompts.get(TRAIN), None, None
            if self._prompts is not None:
                self._collector = build_collector(config, self._prompts, generators.get(TRAIN))
                for source in config.training_sources:
                    self._fingerprints[source.key] = fingerprints.of_prompts(self._prompts.parts[source.name])
            if EVAL in prompts:
                learner = self._learner
                self._evaluator = Evaluator(config, prompts[EVAL], generators.get(EVAL), lambda: learner.runner)
            self._resources = stack.pop_all()
        release_buffers()  # of loading and probing
        release_freed_memory()
        self._diagnostics = Diagnostics(config, policy.dtype)
        self._collected = 0

    @property
    def step(self) -> int:
        """How many rollouts it has been updated on."""
        return self._learner.steps_done

    def collect(self) -> Rollout:
        """The next rollout: sampled from the current weights and rewarded, or read from the data or a replayed file."""
        start, step = time.perf_counter(), max(self._collected, self.step) + 1
        if self._collector:
            rollout = self._collector.rollout(step, version=self.step)
        else:
            assert self._replay
            rollout = self._learner.mesh.on_rank_zero(partial(self._replay.rollout, step))
        self._collected = step
        return replace(rollout, metrics={**rollout.metrics, "time/collect": time.perf_counter() - start})

    def score(self, rollout: Rollout) -> Batch:
        """Runs the reference models on a rollout, and computes its advantages."""
        return self._learner.score(rollout)

    def update(self, scored: Batch) -> Metrics:
        """Trains on a scored rollout for all its epochs and mini-batches, and returns the step's metrics."""
        if not isinstance(scored, Batch):
            raise UserError("`update` takes what `score` returns: trainer.update(trainer.score(rollout)).")
        start, rollout = time.perf_counter(), scored.rollout
        learned = self._learner.update(scored)
        metrics: Metrics = {"step": self.step, **rollout_metrics(rollout.trajectories), **rollout.metrics, **learned}
        if not self.config.learns_from_rewards and all(t.reward is None for t in rollout.trajectories):
            metrics = {key: value for key, value in metrics.items() if not split_source(key)[1].startswith("reward/")}
        seconds = time.perf_counter() - start + scored.metrics.get("time/score", 0) + (metrics.get("time/collect") or 0)
        tokens = (metrics["completion/count"] or 0) * (metrics["completion/mean_length"] or 0)
        metrics |= {"time/step": seconds, "tokens_per_second": tokens / seconds}
        for warning in self._diagnostics.new_warnings(metrics):
            log.warning(warning)
        return metrics

    def evaluate(self, save: str | os.PathLike[str] | None = None) -> Evaluation:
        """The metrics of the current weights on `data.eval`, such as pass@k. It does not disturb training.

        `save` is a file for the samples.
        """
        if self._evaluator is None:
            raise UserError("There is nothing to evaluate on. Set data.eval and rewards.")
        result = self._evaluator(self.step, None if save is None else Path(save))
        for warning in self._diagnostics.new_evaluation_warnings(self.step, result):
            log.warning(warning)
        return result

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the weights and the tokenizer or processor, for plain transformers or, under LoRA, peft."""
        save_model(self._policy, self.processing_class, Path(folder))

    @property
    def processing_class(self) -> Any:
        """The processor that was passed as `tokenizer`, or else the tokenizer."""
        return given if is_processor(given := self.config.model.tokenizer) else self.tokenizer

    def logged_samples(self, scored: Batch) -> list[dict[str, Any]]:
        """The lines of samples.jsonl for a batch that `update` has had."""
        count, simko = self.config.log.samples, self.config.objective.simko or SimkoConfig()
        lines = logged_samples(
            scored, self._learner.old_policy(scored), count, self._detokenize, simko.entropy_quantile
        )
        sources = self._prompts.parts if self._prompts is not None else {}  # a replay has none
        for line in lines:
            part = sources.get(line.get("source")) if "row" in line else None
            if part is not None and (columns := short_columns(part.rows[line["row"] - 1][1])):
                line["columns"] = columns
        return lines

    def describe(self) -> list[str]:
        """What a run says before its first step."""
        return [describe_step(self.config), *self._advice]

    @cached_property
    def _detokenize(self) -> Detokenizer:
        return Detokenizer(self.tokenizer)

    def state(self) -> Checkpoint:
        """What a checkpoint holds. There is no random state: every draw follows from the seed and the step."""
        collector, rollouts = self._collector.state() if self._collector else (None, [])
        metadata = {
            "learner": self._learner.scalars(),
            "findings": self._diagnostics.state,  # the key that released checkpoints have
            "inputs": self._fingerprints,
            "policy_as_anchor": True,  # that an anchor given as the policy object is saved, as `initial` is
            "collector": collector,
        }
        return Checkpoint(self.step, metadata, self._learner.tensors(), rollouts)

    def restore(self, saved: SavedCheckpoint, *, is_branch: bool = False) -> None:
        """At the start of a branch the data may be other data, which is then read from its beginning."""
        is_first_release, stored = "policy_as_anchor" not in saved.metadata, saved.metadata["inputs"]
        data, stored_data = (
            {k: x for k, x in each.items() if k.startswith(TRAIN)} for each in (self._fingerprints, stored)
        )
        has_new_data = is_branch and data != stored_data
        for key, digest in self._fingerprints.items():
            earlier = self._policy.origin.text_digest if key == FROZEN else None
            if not digest or stored.get(key) in (digest, earlier, None) or (has_new_data and key in data):
                continue
            if (
                key != TRAIN
                or not is_first_release
                or fingerprints.render_as_in_0_1(self._prompts or (), self.tokenizer)
            ):
                raise UserError(
                    f"{key} is not what the run in {self.config.out} began with. That is another experiment: set "
                    f"another out.{' A changed image counts too.' * (key in data and bool(self._policy.processor))}"
                )
            log.warning(
                f"The prompts of {key} differ from those that the run began with. Version 0.1.0 rendered such chats "
                "in another way, so the run goes on with them as they are now. See them with rollgrad check."
            )
        self._learner.restore(saved.step, saved.metadata["learner"])
        tensors, anchors = self._learner.tensors(), self.config.objective.anchors.values()
        if is_first_release and all(anchor.model != "initial" for anchor in anchors):
            del tensors["initial"]
        critic = self._learner.critic and self._learner.critic.model
        saved.read_into(tensors, current_names({"policy": self.model} | ({"critic": critic.module} if critic else {})))
        self._diagnostics.state, self._collected = saved.metadata["findings"], saved.step
        if self._collector and not has_new_data:
            self._collector.restore(saved.metadata["collector"], saved.read_rollout)

    def close(self) -> None:
        """Ends any reward workers, and any server that it started. The model stays usable."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()


def evaluate_model(config: Config, save: Path | None) -> Evaluation:
    """Scores `model.name`, which may be a run's checkpoint, on `data.eval`, with no learner."""
    placement, kept = build_placement(config), None
    if names_checkpoint(config.model.name):
        kept = find_step(Path(config.model.name), mesh=placement.mesh)
        own = {key: getattr(config.model, key) for key in ("dtype", "device")}
        config = config.model_copy(update={"model": settings_for(kept).model_copy(update=own)})
    with ExitStack() as stack:
        inputs = stack.enter_context(closing(Inputs(config, training=False, is_rank_zero=placement.mesh.is_rank_zero)))
        if kept:
            policy = load_step(kept, config.model, placement, stack, inputs.processor)
        else:
            policy = build_frozen_policy(config.model, placement, inputs.processor)
        prompts = inputs.prompts(policy.context_length)
        generator = build_generators(inputs, policy, prompts, stack).get(EVAL)
        runner = cache(partial(build_runner, config, policy, placement, inputs.tokenizer))
        return Evaluator(config, prompts[EVAL], generator, runner)(0, save)
