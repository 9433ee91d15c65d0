"""The training loop, from a configuration to a finished run's folder."""

import json
import logging
import math
import shlex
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
from rollgrad.monitoring.callbacks import Callbacks
from rollgrad.monitoring.progress import Progress
from rollgrad.monitoring.trackers import Trackers, check_trackers
from rollgrad.records import Metrics
from rollgrad.run.assembly import build_mesh
from rollgrad.run.migration import may_adapt_experts
from rollgrad.run.resuming import on_saved_model, resume
from rollgrad.run.signals import Stopped, StopRequests
from rollgrad.run.trainer import Trainer
from rollgrad.storage.atomic import replacing
from rollgrad.storage.best import merits, metric_name
from rollgrad.storage.branching import pending_branch
from rollgrad.storage.images import rollout_lines, write_thumbnails
from rollgrad.storage.logs import EVALUATIONS, METRICS, ROLLOUTS, SAMPLES, Row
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
    evaluations: list[
        dict[str, Any]
    ]  # the lines of eval.jsonl; the first is from before training, with `eval.on_start`
    best_step: int | None = None  # by `checkpoint.best`


def run(config: Config, *, show_progress: bool) -> Result:
    """Starts, resumes or extends the run in `config.out`."""
    mesh = build_mesh(config)
    folder = RunFolder(Path(config.out), mesh)
    progress = Progress(config.steps, enabled=show_progress and mesh.is_rank_zero)
    folder.check(planned := folder.with_planned_steps(config))
    mesh.on_rank_zero(lambda: check_trackers(config.log))
    with progress.shown():
        progress.set_status("Loading the data and the model")
        callbacks, branch = Callbacks(config), pending_branch(config, folder)
        stored, earlier = on_saved_model(planned, folder), branch.folder if branch else folder
        experts = may_adapt_experts(earlier.checkpoints)
        trainer = Trainer(stored or config, earlier.started(), folder.path, may_adapt_experts=experts)
        with trainer, folder.locked():
            config = planned if stored else trainer.config
            folder.check(config)  # again: another run may have written there meanwhile
            if branch:
                if branch.step >= config.steps:
                    raise UserError(f"branch_from is at step {branch.step}, and steps counts from 0. Raise steps.")
                folder.branch(branch.folder.path, branch.step, config, branch.changes)
            progress.steps = config.steps
            stop = StopRequests(mesh)
            with stop.listening(), ExitStack() as resources:
                _Run(trainer, config, folder, progress, stop, callbacks, resources).run(from_model=stored is not None)
            logs = folder.rows(METRICS), folder.rows(EVALUATIONS)
            best = next(iter(folder.best_steps(config.checkpoint.best)), None)
            return Result(folder.path, trainer.model, trainer.processing_class, *logs, best)


@dataclass
class _Run:
    """Drives a trainer, and keeps its folder, trackers and progress display up to date."""

    trainer: Trainer
    config: Config
    folder: RunFolder
    progress: Progress
    stop: StopRequests
    callbacks: Callbacks
    resources: ExitStack
    _trackers: list[Trackers] = field(default_factory=list)  # on rank 0
    _metrics: Row = field(default_factory=dict)  # of the latest step
    _evaluations: list[Row] = field(default_factory=list)  # all that have been logged
    _has_evaluated: bool = False  # since this start

    def run(self, *, from_model: bool) -> None:
        """With `from_model`, the trainer holds the weights of model/, and at most the last evaluation is left."""
        config, folder, progress = self.config, self.folder, self.progress
        if resume(self.trainer, config, folder, from_model=from_model):
            self._finish(from_model=from_model)
        else:
            progress.print(f"This run has finished its {folder.finished_step()} steps.")
        if len(evaluations := folder.rows(EVALUATIONS)) > 1:
            first, last = evaluations[0]["step"], evaluations[-1]["step"]
            progress.evaluation(f"At step {first}" if first else "Before training", evaluations[0])
            progress.evaluation(
                "After training" if last == folder.finished_step() else f"At step {last}", evaluations[-1]
            )
        progress.print(f"The model is in {folder.model}")
        self._describe_best(evaluations)
        self.stop.raise_if_requested()  # or the caller would go on to its next run

    def _finish(self, *, from_model: bool) -> None:
        trainer, config, folder = self.trainer, self.config, self.folder
        last = folder.last_step(config)
        folder.mesh.on_rank_zero(lambda: self._open_trackers(last if from_model else trainer.step))
        self._metrics, self._evaluations = (
            (folder.rows(METRICS) or [{"step": trainer.step}])[-1],
            folder.rows(EVALUATIONS),
        )
        self.callbacks.begin(trainer, self._evaluations, folder.mesh)
        if not from_model:
            last = self._train(last)
            self.progress.set_status("Saving the model")  # first, as the evaluation may fail
            with replacing(folder.model, folder.mesh) as temporary:
                trainer.save(temporary)
            folder.mark_saved(last)
        if config.evaluates:
            self._evaluate_saved_model(last)
        if last == config.steps:  # otherwise they have had this step, and ended the run
            self._call_back(self._evaluations[-1] if config.evaluates else None)
        self.callbacks.end(trainer, folder.mesh)
        folder.mark_finished(last)

    def _train(self, last: int) -> int:
        """Trains up to step `last`, or until a callback ends the run. Returns the step that it reached."""
        trainer, config, folder = self.trainer, self.config, self.folder
        for line in trainer.describe():
            self.progress.print(line)
        start, is_first = time.perf_counter(), True
        while trainer.step < last:
            with self._saving_on_failure():
                # Before a step and not after one, so that a resume makes up for an evaluation that was cut short,
                # and for the callbacks that were waiting for it.
                is_due = _is_due(config.eval.every, trainer.step) if trainer.step else config.eval.on_start
                due = config.evaluates and is_due
                evaluation = self._evaluate(trainer.step) if due else None
                if trainer.step and (evaluation or not is_first) and self._call_back(evaluation):
                    folder.mark_stopped(trainer.step, config.steps)
                    self.progress.print(f"A callback has ended the run after step {trainer.step}.")
                    break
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
        return trainer.step

    def _call_back(self, evaluation: Row | None) -> bool:
        return self.callbacks.after_step(self.trainer, self._metrics, evaluation, self._evaluations, self.folder.mesh)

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

    def _evaluate_saved_model(self, step: int) -> None:
        try:
            self._evaluate(step, shown=False)
        except BaseException:
            log.warning("The trained model is in %s. Only its last evaluation is missing.", self.folder.model)
            raise

    def _open_trackers(self, step: int) -> None:
        self._trackers.append(self.resources.enter_context(Trackers(self.config, self.folder.path, step)))

    def _record(self, metrics: Metrics, batch: Batch) -> None:
        samples = self.trainer.logged_samples(batch) if self.folder.mesh.is_rank_zero else []
        self.folder.append_row(METRICS, metrics)
        self._metrics = metrics
        if self.config.log.samples:
            self.folder.append(SAMPLES, self._sample_lines(samples, batch))
        for trackers in self._trackers:
            trackers.step(metrics, samples)
        self.progress.step(metrics, samples)

    def _sample_lines(self, samples: list[dict[str, Any]], batch: Batch) -> Iterator[str]:
        """Rank 0 alone reads them, and then first writes the thumbnails that they name."""
        names = {name for sample in samples for name in sample.get("images", ())}
        write_thumbnails(names, batch.trajectories, self.folder.path)
        yield from map(json.dumps, samples)

    def _evaluate(self, step: int, *, shown: bool = True) -> Row | None:
        """The new line of the log. None if a run that was stopped just after this evaluation has logged it."""
        if any(row["step"] == step for row in self._evaluations):
            return None
        self.progress.set_status("Evaluating")
        with self.stop.interruptible():
            result = self.trainer.evaluate(self.folder.evaluation_samples(step) if self.config.eval.save else None)
        if not self._has_evaluated:  # before it is logged, so that the run evaluates again with a corrected name
            self.callbacks.check_metrics(result)
        self.folder.append_row(EVALUATIONS, row := {"step": step, **result})
        for trackers in self._trackers:
            trackers.evaluation(step, result)
        if shown or not self._evaluations:
            self.progress.evaluation(f"At step {step}", result)
        self._evaluations.append(row)
        self._has_evaluated = True
        if step in (best := self.folder.best_steps(self.config.checkpoint.best, also=step)):
            self._checkpoint()
            self.folder.checkpoints.prune(self.config.checkpoint.keep, best)
        return row

    def _describe_best(self, evaluations: list[Row]) -> None:
        if (metric := self.config.checkpoint.best) is None or not (best := self.folder.best_steps(metric)):
            return
        ranked, name = merits(evaluations, metric), metric_name(metric)
        value = next(row[name] for row in evaluations if row["step"] == best[0])
        self.progress.print(
            f"The best checkpoint is that of step {best[0]}, with a held-out {name} of {value:.4g}. To serve it: "
            f"rollgrad export {shlex.quote(str(self.folder.path))} FOLDER --step best"
        )
        if ranked.get(0, -math.inf) >= ranked[best[0]]:
            log.warning("No checkpoint has a better held-out %s than the model had before training.", name)

    def _checkpoint(self) -> None:
        settings = self.config.checkpoint
        if settings.every is not None and self.trainer.step > self.folder.checkpoint_step():
            state = self.trainer.state()
            self.folder.sync_logs()
            metadata = state.metadata | {"steps": self.config.steps}
            best = self.folder.best_steps(settings.best, also=state.step)
            self.folder.checkpoints.save(replace(state, metadata=metadata), settings.keep, best)


def _is_due(every: int | None, step: int) -> bool:
    return every is not None and step % every == 0
