"""The training loop, from a configuration to a finished run's folder."""

import json
import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from rollgrad.config import Config
from rollgrad.errors import RankZeroError, UserCodeError, UserError
from rollgrad.learner import Batch
from rollgrad.monitoring.progress import Progress
from rollgrad.monitoring.trackers import Trackers, check_trackers
from rollgrad.preflight.dry_run import describe_step
from rollgrad.records import Metrics
from rollgrad.records.rollouts_file import format_rollout
from rollgrad.run.assembly import build_mesh
from rollgrad.run.signals import Stopped, stop_requests
from rollgrad.run.trainer import Trainer
from rollgrad.storage.atomic import replacing
from rollgrad.storage.logs import EVALUATIONS, METRICS, ROLLOUTS, SAMPLES
from rollgrad.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

# The failures of a reward or a server. They reach all ranks together, so the steps so far can still be saved.
_RECOVERABLE = (UserError, UserCodeError, RankZeroError)


@dataclass(frozen=True)
class Result:
    out: Path  # the run's folder
    model: Any  # the trained transformers or peft model
    tokenizer: Any
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl
    evaluations: list[dict[str, Any]]  # the lines of eval.jsonl; the first is from before training


def run(config: Config, *, show_progress: bool) -> Result:
    """Starts, resumes or extends the run in `config.out`."""
    mesh = build_mesh(config)
    folder = RunFolder(Path(config.out), mesh)
    progress = Progress(config.steps, enabled=show_progress and mesh.is_rank_zero)
    folder.check(config)
    mesh.on_rank_zero(lambda: check_trackers(config.log))
    with progress.shown():
        progress.set_status("Loading the data and the model")
        with Trainer(config) as trainer, folder.locked():
            folder.check(config)  # again: another run may have written there meanwhile
            progress.steps = trainer.config.steps
            with ExitStack() as resources:
                _Run(trainer, folder, progress, resources).run()
            return Result(folder.path, trainer.model, trainer.tokenizer, folder.rows(METRICS), folder.rows(EVALUATIONS))


class _Run:
    """Drives a trainer, and keeps its folder, trackers and progress display up to date."""

    def __init__(self, trainer: Trainer, folder: RunFolder, progress: Progress, resources: ExitStack) -> None:
        self.trainer, self.config, self.folder, self.progress = trainer, trainer.config, folder, progress
        self.evaluates, self._resources = self.config.evaluates, resources
        self._trackers: list[Trackers] = []  # on rank 0

    def run(self) -> None:
        trainer, folder, progress = self.trainer, self.folder, self.progress
        self._resume()
        if trainer.step == self.config.steps == folder.finished_step():
            progress.print(
                f"This run has finished its {trainer.step} steps. Raise steps to extend it, or set another out."
            )
        else:
            self._train()
            progress.set_status("Saving the model")
            with replacing(folder.model, folder.mesh) as temporary:
                trainer.save(temporary)
            folder.mark_finished(trainer.step)
        if len(evaluations := folder.rows(EVALUATIONS)) > 1:
            first = evaluations[0]["step"]
            progress.evaluation(f"At step {first}" if first else "Before training", evaluations[0])
            progress.evaluation("After training", evaluations[-1])
        progress.print(f"The model is in {folder.model}")

    def _train(self) -> None:
        trainer, config, folder = self.trainer, self.config, self.folder
        folder.mesh.on_rank_zero(self._open_trackers)
        self.progress.print(describe_step(config))
        if self.evaluates and trainer.step == 0:
            self._evaluate()
        self.progress.set_status("Training")
        start = time.perf_counter()
        stop: list[int] = []
        with stop_requests(folder.mesh) as signals:
            while trainer.step < config.steps and not (stop := max(folder.mesh.world.all_gather_object(signals))):
                try:
                    rollout = trainer.collect()
                except _RECOVERABLE:
                    self._checkpoint()
                    raise
                if config.rollout.save:
                    folder.append(ROLLOUTS, format_rollout(rollout))
                batch = trainer.score(rollout)
                self._record(trainer.update(batch), batch)
                if self.evaluates and trainer.step < config.steps and _is_due(config.eval.every, trainer.step):
                    self._evaluate()
                    self.progress.set_status("Training")
                if _is_due(config.checkpoint.every, trainer.step):
                    self._checkpoint()
            elapsed = timedelta(seconds=round(time.perf_counter() - start))
            self._checkpoint()
        if stop:
            if config.checkpoint.every is not None:
                self.progress.print(f"Stopped after step {trainer.step}. The same command resumes the run.")
            raise Stopped(stop[0])
        self.progress.print(f"Trained to step {trainer.step} in {elapsed}.")
        if self.evaluates:
            self._evaluate(shown=False)

    def _open_trackers(self) -> None:
        self._trackers.append(self._resources.enter_context(Trackers(self.config, self.folder.path, self.trainer.step)))

    def _record(self, metrics: Metrics, batch: Batch) -> None:
        samples = self.trainer.logged_samples(batch) if self.folder.mesh.is_rank_zero else []
        self.folder.append_row(METRICS, metrics)
        if self.config.log.samples:
            self.folder.append(SAMPLES, map(json.dumps, samples))
        for trackers in self._trackers:
            trackers.step(metrics, samples)
        self.progress.step(metrics)

    def _resume(self) -> None:
        trainer, config, folder = self.trainer, self.config, self.folder
        step, finished = folder.checkpoint_step(), folder.finished_step()
        if max(step, finished) > config.steps:
            raise UserError(f"{folder.path} is already at step {max(step, finished)}. Raise steps, or set another out.")
        if finished > step:
            raise UserError(
                f"{folder.path} holds a finished run with no checkpoint to go on from. Set another out, and to start "
                f"from its weights model.name={folder.model}."
            )
        sizes = {}
        if step:
            state = folder.checkpoints.load(step)
            trainer.restore(state)
            if step == config.steps == finished:
                return
            sizes = state.metadata["logs"]
            log.info("Resuming from step %d.", step)
            if config.update.schedule != "constant" and state.metadata["steps"] != config.steps:
                log.warning(
                    "The %s schedule decayed over %d steps and now decays over %d, so the learning rate jumps.",
                    *(config.update.schedule, state.metadata["steps"], config.steps),
                )
        folder.mark_finished(finished)
        folder.write_config(config)
        folder.truncate_logs(step, sizes)

    def _evaluate(self, *, shown: bool = True) -> None:
        earlier = [row["step"] for row in self.folder.rows(EVALUATIONS)]
        if self.trainer.step in earlier:  # by a run that was stopped just after it
            return
        self.progress.set_status("Evaluating")
        try:
            file = self.folder.evaluation_samples(self.trainer.step)
            result = self.trainer.evaluate(file if self.config.eval.save else None)
        except _RECOVERABLE:
            self._checkpoint()
            raise
        self.folder.append_row(EVALUATIONS, {"step": self.trainer.step, **result})
        for trackers in self._trackers:
            trackers.evaluation(self.trainer.step, result)
        if shown or not earlier:
            self.progress.evaluation(f"At step {self.trainer.step}", result)

    def _checkpoint(self) -> None:
        settings = self.config.checkpoint
        if settings.every is not None and self.trainer.step > self.folder.checkpoint_step():
            state = self.trainer.state()
            metadata = state.metadata | {"logs": self.folder.log_sizes(), "steps": self.config.steps}
            self.folder.checkpoints.save(replace(state, metadata=metadata), settings.keep)


def _is_due(every: int | None, step: int) -> bool:
    return every is not None and step % every == 0
