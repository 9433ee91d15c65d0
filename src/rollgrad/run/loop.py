"""The training loop, from a configuration to a finished run's folder."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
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
from rollgrad.run.assembly import build_mesh
from rollgrad.run.migration import may_adapt_experts
from rollgrad.run.resuming import on_saved_model, resume
from rollgrad.run.signals import Stopped, StopRequests
from rollgrad.run.trainer import Trainer
from rollgrad.storage.atomic import replacing
from rollgrad.storage.images import rollout_lines, write_thumbnails
from rollgrad.storage.logs import EVALUATIONS, METRICS, ROLLOUTS, SAMPLES
from rollgrad.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

# The failures of a reward or a server, and a signal. They reach all ranks together and leave the weights sound.
_RECOVERABLE = (UserError, UserCodeError, RankZeroError, Stopped)


@dataclass(frozen=True)
class Result:
    out: Path  # the run's folder
    model: Any  # the trained transformers or peft model
    tokenizer: Any  # the processor, if one was passed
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
        stored = on_saved_model(config, folder)
        experts = may_adapt_experts(folder.checkpoints)
        trainer = Trainer(stored or config, folder.started(), folder.path, may_adapt_experts=experts)
        with trainer, folder.locked():
            config = config if stored else trainer.config
            folder.check(config)  # again: another run may have written there meanwhile
            progress.steps = config.steps
            stop = StopRequests(mesh)
            with stop.listening(), ExitStack() as resources:
                _Run(trainer, config, folder, progress, stop, resources).run(from_model=stored is not None)
            logs = folder.rows(METRICS), folder.rows(EVALUATIONS)
            return Result(folder.path, trainer.model, trainer.processing_class, *logs)


@dataclass
class _Run:
    """Drives a trainer, and keeps its folder, trackers and progress display up to date."""

    trainer: Trainer
    config: Config
    folder: RunFolder
    progress: Progress
    stop: StopRequests
    resources: ExitStack
    _trackers: list[Trackers] = field(default_factory=list)  # on rank 0

    def run(self, *, from_model: bool) -> None:
        """With `from_model`, the trainer holds the weights of model/, and at most the last evaluation is left."""
        config, folder, progress = self.config, self.folder, self.progress
        if resume(self.trainer, config, folder, from_model=from_model):
            folder.mesh.on_rank_zero(lambda: self._open_trackers(config.steps if from_model else self.trainer.step))
            if not from_model:
                self._train()
                progress.set_status("Saving the model")  # first, as the evaluation may fail
                with replacing(folder.model, folder.mesh) as temporary:
                    self.trainer.save(temporary)
                folder.mark_saved(config.steps)
            if config.evaluates:
                self._evaluate_saved_model()
            folder.mark_finished(config.steps)
        else:
            progress.print(f"This run has finished its {config.steps} steps.")
        if len(evaluations := folder.rows(EVALUATIONS)) > 1:
            first = evaluations[0]["step"]
            progress.evaluation(f"At step {first}" if first else "Before training", evaluations[0])
            progress.evaluation("After training", evaluations[-1])
        progress.print(f"The model is in {folder.model}")
        self.stop.raise_if_requested()  # or the caller would go on to its next run

    def _train(self) -> None:
        trainer, config, folder = self.trainer, self.config, self.folder
        self.progress.print(describe_step(config))
        start, is_first = time.perf_counter(), True
        while trainer.step < config.steps:
            with self._saving_on_failure():
                # Before a step and not after one, so that a resume makes up for an evaluation that was cut short.
                due = config.evaluates and (trainer.step == 0 or _is_due(config.eval.every, trainer.step))
                if due:
                    self._evaluate(trainer.step)
                start = time.perf_counter() if is_first else start
                if due or is_first:
                    self.progress.set_status("Training")
                self.stop.raise_if_requested()
                rollout, is_first = trainer.collect(), False
            if config.rollout.save:
                folder.append(ROLLOUTS, rollout_lines(rollout, folder.path))
            batch = trainer.score(rollout)
            self._record(metrics := trainer.update(batch), batch)
            del rollout, batch  # or they would be held while the next rollout is sampled
            # Weights that give no finite gradient must not displace an older checkpoint.
            is_stuck = metrics["update/skipped"] and not metrics["grad_norm"]
            if _is_due(config.checkpoint.every, trainer.step) and not is_stuck:
                self._checkpoint()
        elapsed = timedelta(seconds=round(time.perf_counter() - start))
        self._checkpoint()
        self.progress.print(f"Trained to step {trainer.step} in {elapsed}.")

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        try:
            yield
        except _RECOVERABLE as error:
            self._checkpoint()
            if self.trainer.step and self.config.checkpoint.every is None:
                log.warning("The run ends after step %d, unsaved, as checkpoint.every is null.", self.trainer.step)
            elif isinstance(error, Stopped):
                self.progress.print(f"Stopped after step {self.trainer.step}. The same command resumes the run.")
            raise

    def _evaluate_saved_model(self) -> None:
        try:
            self._evaluate(self.config.steps, shown=False)
        except BaseException:
            log.warning("The trained model is in %s. Only its last evaluation is missing.", self.folder.model)
            raise

    def _open_trackers(self, step: int) -> None:
        self._trackers.append(self.resources.enter_context(Trackers(self.config, self.folder.path, step)))

    def _record(self, metrics: Metrics, batch: Batch) -> None:
        samples = self.trainer.logged_samples(batch) if self.folder.mesh.is_rank_zero else []
        self.folder.append_row(METRICS, metrics)
        if self.config.log.samples:
            self.folder.append(SAMPLES, self._sample_lines(samples, batch))
        for trackers in self._trackers:
            trackers.step(metrics, samples)
        self.progress.step(metrics)

    def _sample_lines(self, samples: list[dict[str, Any]], batch: Batch) -> Iterator[str]:
        """Rank 0 alone reads them, and then first writes the thumbnails that they name."""
        names = {name for sample in samples for name in sample.get("images", ())}
        write_thumbnails(names, batch.trajectories, self.folder.path)
        yield from map(json.dumps, samples)

    def _evaluate(self, step: int, *, shown: bool = True) -> None:
        earlier = [row["step"] for row in self.folder.rows(EVALUATIONS)]
        if step in earlier:  # by a run that was stopped just after it
            return
        self.progress.set_status("Evaluating")
        with self.stop.interruptible():
            result = self.trainer.evaluate(self.folder.evaluation_samples(step) if self.config.eval.save else None)
        self.folder.append_row(EVALUATIONS, {"step": step, **result})
        for trackers in self._trackers:
            trackers.evaluation(step, result)
        if shown or not earlier:
            self.progress.evaluation(f"At step {step}", result)

    def _checkpoint(self) -> None:
        settings = self.config.checkpoint
        if settings.every is not None and self.trainer.step > self.folder.checkpoint_step():
            state = self.trainer.state()
            self.folder.sync_logs()
            metadata = state.metadata | {"steps": self.config.steps}
            self.folder.checkpoints.save(replace(state, metadata=metadata), settings.keep)


def _is_due(every: int | None, step: int) -> bool:
    return every is not None and step % every == 0
