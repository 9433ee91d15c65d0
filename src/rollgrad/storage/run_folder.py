"""A run's folder: its config, logs, checkpoints and final model, and the check that it can be resumed."""

import json
import logging
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel

from rollgrad.config import Config
from rollgrad.config.derived import format_config
from rollgrad.config.saving import config_to_dict
from rollgrad.config.schema import MAX_STEPS
from rollgrad.config.yaml_text import parse_yaml
from rollgrad.errors import UserError, brief
from rollgrad.parallel import Mesh
from rollgrad.storage.atomic import replacing, writing
from rollgrad.storage.best import merits
from rollgrad.storage.changes import HELD_OUT_KEY, REWARD_KEY, TIMEOUTS, Change, compare, settings_of
from rollgrad.storage.checkpoints import Checkpoints, file_checksum
from rollgrad.storage.code_digests import code_digests
from rollgrad.storage.images import THUMBNAILS
from rollgrad.storage.logs import (
    CONFIG_FILE,
    EVALUATION_SAMPLES,
    EVALUATIONS,
    LOGS,
    METRICS,
    RUN_FILE,
    SAMPLES,
    SWEEP_SUMMARY,
    evaluation_samples,
    read_log,
    rewind_log,
)

logger = logging.getLogger(__name__)

FORMAT = 1
_MEND_MARKER = f'If the folder does hold a run, write {{"format": {FORMAT}, "finished": 0}} in that file to resume it.'

P = ParamSpec("P")
T = TypeVar("T")


class _Marker(BaseModel):
    """run.json. That of release 0.1.0 has only the first two fields."""

    format: int
    finished: int  # the step at which model/ was saved and then evaluated, or 0
    model: int = 0  # the step at which model/ was saved
    model_checksums: dict[str, int] = {}  # of its weights, by file
    started: datetime | None = None
    config: str | None = None  # config.yaml as it was written: the user may edit that file, and resume with it
    code: dict[str, str] = {}  # digests of the user's functions
    changes: list[Change] = []
    stopped: tuple[int, int] | None = None  # the step at which a callback ended the run, and its `steps` then
    branched: int = 0  # the step of the other run's checkpoint that it began with


def _on_rank_zero(method: Callable[Concatenate["RunFolder", P], T]) -> Callable[Concatenate["RunFolder", P], T]:
    return lambda folder, /, *args, **kwargs: folder.mesh.on_rank_zero(
        lambda: method(RunFolder(folder.path), *args, **kwargs)
    )


class RunFolder:
    """The files of one run. All ranks call its methods: rank 0 does the work, and broadcasts the result."""

    def __init__(self, path: Path, mesh: Mesh | None = None) -> None:
        self.path, self.mesh = path, mesh or Mesh()
        self.checkpoints = Checkpoints(path / "checkpoints", self.mesh)
        self.model = path / "model"
        self._config, self._marker = path / CONFIG_FILE, path / RUN_FILE
        self._evaluation_samples = path / EVALUATION_SAMPLES
        self._started: datetime | None = None

    @_on_rank_zero
    def check(self, config: Config) -> None:
        """Raises unless the folder can be written, and holds no run's files or an earlier part of this experiment."""
        ours = (self._config, self.model, self.checkpoints.folder, *(self.path / log for log in LOGS))
        _check_writable(self.path, [self.checkpoints.folder, self._evaluation_samples, *map(self.path.joinpath, LOGS)])
        if not self._marker.exists():
            if (self.path / SWEEP_SUMMARY).exists() and any(self.path.glob(f"*/{RUN_FILE}")):
                raise UserError(f"out: {self.path} holds a sweep. Set another out, such as a new folder inside it.")
            if found := next((path for path in ours if path.exists()), None):
                raise UserError(
                    f"out: {self.path} holds no run, and one would write over its {found.name}. Set another out."
                    + f" It has no {RUN_FILE}. {_MEND_MARKER}" * bool(self.checkpoints.steps())
                )
            return
        if self._read_marker().format > FORMAT:
            raise UserError(f"out: {self.path} was written by a newer rollgrad. Upgrade rollgrad, or set another out.")
        if not (self.rows(METRICS) or self.checkpoints.steps() or self.model_step()):
            return
        self.rows(EVALUATIONS)  # a damaged line shows now, and not at the next evaluation
        has_steps_left = self.finished_step() < self.last_step(config)
        settings = settings_of(config_to_dict(config))
        # To edit config.yaml too is deliberate, as when a model has moved. That change is only logged.
        differing = {change.key for change in compare(self.settings(), settings, 0)}
        for change in compare(self._trained_with(), settings, 0):
            # With no step left, config.yaml would name a value that the model was never trained with.
            too_late = not has_steps_left and change.affects_training and not change.is_under(*TIMEOUTS)
            if change.key in differing and (change.is_another_experiment or too_late):
                extend = "" if change.is_another_experiment else " To train on with the new value, raise steps."
                raise UserError(
                    f"{self.path} holds a run with {change.key}={brief(change.before)}, and this one has "
                    f"{brief(change.after)}. That is another experiment: set another out, or change {change.key} "
                    f"back.{extend}"
                )

    def with_planned_steps(self, config: Config) -> Config:
        """For `passes`, before the data is read: the config with the steps that they took here, or else the most."""
        if config.passes is None or "steps" in config.model_fields_set or config.rollout.engine == "replay":
            return config
        stored = self._stored_plan()
        is_same = stored[:2] == (config.passes, config.rollout.prompts) and isinstance(stored[2], int)
        return config.model_copy(update={"steps": stored[2] if is_same else MAX_STEPS})

    @_on_rank_zero
    def last_step(self, config: Config) -> int:
        """`steps`, unless a callback has ended the run. Raising `steps`, or removing `callbacks`, undoes that."""
        step, planned = self._read_marker().stopped or (0, 0)
        return step if config.callbacks and step < config.steps <= planned else config.steps

    def is_finished(self, config: Config) -> bool:
        return self.finished_step() == self.last_step(self.with_planned_steps(config))

    def started(self) -> datetime:
        """When the run first started, in the time zone that it had. For a new run: now, which `begin` will store."""
        self._started = self._started or self._stored_start() or self.mesh.on_rank_zero(datetime.now().astimezone)
        return self._started

    @_on_rank_zero
    def settings(self) -> dict[str, Any]:
        """config.yaml, by dotted key."""
        with suppress(OSError, ValueError):
            if settings := _settings_in(self._config.read_text("utf-8")):
                return settings
        raise UserError(
            f"{self._config} is missing or damaged. Restore it, or copy it from a new run with the same settings."
        )

    @_on_rank_zero
    def changes(self, config: Config, step: int) -> list[Change]:
        """How `config` and the user's code differ from those that trained the run up to `step`."""
        if not self._marker.exists():
            return []
        marker = self._read_marker()
        with suppress(UserError):  # a run that has done nothing yet needs no config.yaml
            before = self._trained_with() | marker.code
            # These were made for steps that are now run again.
            before |= {change.key: change.before for change in reversed(marker.changes) if change.step >= step}
            changes = compare(before, settings_of(config_to_dict(config)) | code_digests(config), step)
            return [change for change in changes if not change.is_under("steps", "out", "branch_from")]
        return []

    def begin(self, config: Config, step: int, changes: list[Change]) -> None:
        """Records that the run goes on from `step` with these settings, and drops what was logged after it."""
        self._begin(config, step, changes, self.started())

    @_on_rank_zero
    def _begin(self, config: Config, step: int, changes: list[Change], started: datetime) -> None:
        earlier = [change for change in self._read_marker().changes if change.step < step]
        self._update_marker(
            stopped=self._read_marker().stopped if self.last_step(config) < config.steps else None,
            finished=finished if (finished := self.finished_step()) <= step else 0,
            model=saved if (saved := self.model_step()) <= step else 0,
            started=started,
        )
        self._store_config(config, [*earlier, *changes] if step else [])
        for path in filter(Path.exists, map(self.path.joinpath, LOGS)):
            with writing(path):
                if not step:
                    os.truncate(path, 0)
                elif damaged := rewind_log(path, step):
                    logger.warning("%s is damaged at line %d. Mend or remove that line.", path, damaged[0])
        for path in self._evaluation_samples.glob("step-*.jsonl"):
            if path.stem[5:].isdecimal() and int(path.stem[5:]) > step:
                path.unlink()

    @_on_rank_zero
    def branch(self, parent: Path, step: int, config: Config, changes: list[Change]) -> None:
        """Copies a checkpoint of the run in `parent`, with its logs. `begin` then cuts those off at its step."""
        other = RunFolder(parent)
        self._update_marker(started=other.started(), branched=step)
        self._store_config(
            config, [*(change for change in other._read_marker().changes if change.step < step), *changes]
        )
        with writing(self.path):
            for path in filter(Path.exists, map(parent.joinpath, (METRICS, EVALUATIONS, SAMPLES))):
                shutil.copyfile(path, self.path / path.name)
            if (parent / THUMBNAILS).is_dir():
                shutil.copytree(parent / THUMBNAILS, self.path / THUMBNAILS, dirs_exist_ok=True)
            self.checkpoints.folder.mkdir(exist_ok=True)
        with replacing(self.checkpoints.path(step)) as temporary:  # last: until it is there, all this is done again
            shutil.copytree(other.checkpoints.path(step), temporary)

    @_on_rank_zero
    def branch_step(self) -> int:
        return self._read_marker().branched

    @_on_rank_zero
    def best_steps(self, metric: str | None, also: int = 0) -> list[int]:
        """The step with the best evaluation, among those with a checkpoint and `also`. Of equals, the earliest.

        If what is measured has changed on the way, the best since then comes first, and the best of all after it.
        """
        if metric is None:
            return []
        kept = {*self.checkpoints.steps(), also} - {0}
        ranked = {step: merit for step, merit in merits(self.rows(EVALUATIONS), metric).items() if step in kept}
        changes = self._read_marker().changes
        since = max((x.step for x in changes if REWARD_KEY.match(x.key) or HELD_OUT_KEY.match(x.key)), default=0)
        pools = [step for step in ranked if step > since], list(ranked)
        return list(dict.fromkeys(max(pool, key=ranked.__getitem__) for pool in pools if pool))

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = FileLock(self.path / ".lock")

        def acquire() -> None:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                lock.acquire(blocking=False)
            except Timeout:
                raise UserError(
                    f"out: another run is writing to {self.path}. Wait for it, or set another out."
                ) from None
            except OSError as error:
                raise UserError(f"out: cannot write to {self.path}: {error.strerror}. Set another out.") from None

        self.mesh.on_rank_zero(acquire)
        try:
            if not all(self.mesh.world.all_gather_object(self.path.is_dir())):
                raise UserError(f"out: not every node sees {self.path}. Put it on a file system that they share.")
            yield
        finally:
            lock.release()

    @_on_rank_zero
    def checkpoint_step(self) -> int:
        """The step of the newest checkpoint, or 0."""
        return max(self.checkpoints.steps(), default=0)

    @_on_rank_zero
    def model_step(self) -> int:
        """The step whose weights are in model/, or 0."""
        marker = self._read_marker()
        return max(marker.model, marker.finished) if self.model.is_dir() else 0

    @_on_rank_zero
    def finished_step(self) -> int:
        """`model_step`, once the run has also had its last evaluation. Until then, 0."""
        return self._read_marker().finished if self.model.is_dir() else 0

    @_on_rank_zero
    def mark_saved(self, step: int) -> None:
        checksums = {file.name: file_checksum(file) for file in self.model.glob("*.safetensors")}
        self._update_marker(model=step, finished=0, model_checksums=checksums)

    @_on_rank_zero
    def mark_stopped(self, step: int, steps: int) -> None:
        self._update_marker(stopped=(step, steps))

    @_on_rank_zero
    def mark_finished(self, step: int) -> None:
        self._update_marker(finished=step)

    @_on_rank_zero
    def altered_weights(self) -> Path | None:
        """A file of model/ whose weights are not those that were saved."""
        for name, checksum in self._read_marker().model_checksums.items():
            if not (file := self.model / name).is_file() or file_checksum(file) != checksum:
                return file
        return None

    @_on_rank_zero
    def append(self, log: str, lines: Iterable[str]) -> None:
        with writing(self.path / log), (self.path / log).open("a", encoding="utf-8", newline="\n") as file:
            file.writelines(f"{line}\n" for line in lines)

    @_on_rank_zero
    def append_row(self, log: str, row: Mapping[str, Any]) -> None:
        """Appends one JSON line. NaN and infinity, which JSON lacks, are written as null."""
        finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in row.items()}
        self.append(log, [json.dumps(finite)])

    def evaluation_samples(self, step: int) -> Path:
        return evaluation_samples(self.path, step)

    @_on_rank_zero
    def rows(self, log: str) -> list[dict[str, Any]]:
        return read_log(self.path / log, strict=True)[0]

    @_on_rank_zero
    def sync_logs(self) -> None:
        """Puts the logs on disk, so that they reach as far as the checkpoint that follows."""
        for path in filter(Path.exists, map(self.path.joinpath, LOGS)):
            with writing(path), path.open("ab") as file:
                os.fsync(file.fileno())

    @_on_rank_zero
    def _stored_start(self) -> datetime | None:
        if not self._marker.exists():
            return None
        if started := self._read_marker().started:
            return started
        # Release 0.1.0 stored no time. Its oldest file is the nearest to it.
        files = (self._marker, self._config, *self.path.glob("*/step-*"), *map(self.path.joinpath, LOGS))
        return datetime.fromtimestamp(min(file.stat().st_mtime for file in files if file.exists())).astimezone()

    @_on_rank_zero
    def _stored_plan(self) -> tuple[Any, ...]:
        stored: dict[str, Any] = {}
        with suppress(UserError):
            stored = self._trained_with()
        return tuple(map(stored.get, ("passes", "rollout.prompts", "steps")))

    def _store_config(self, config: Config, changes: list[Change]) -> None:
        self._update_marker(config=(text := format_config(config)), code=code_digests(config), changes=changes)
        with replacing(self._config) as file:
            file.write_text(text, encoding="utf-8")

    def _read_marker(self) -> _Marker:
        if not self._marker.exists():
            return _Marker(format=FORMAT, finished=0)
        try:
            return _Marker.model_validate(json.loads(self._marker.read_bytes()))
        except (ValueError, RecursionError):
            raise UserError(
                f"out: {self._marker} is not rollgrad's, or is damaged. Set another out. {_MEND_MARKER}"
            ) from None

    def _trained_with(self) -> dict[str, Any]:
        """The settings of the latest steps, whatever has happened to config.yaml since."""
        text = self._read_marker().config
        return (text and _settings_in(text)) or self.settings()

    def _update_marker(self, **fields: Any) -> None:
        marker = self._read_marker().model_copy(update=fields)
        with replacing(self._marker) as file:
            file.write_text(json.dumps(marker.model_dump(), default=datetime.isoformat) + "\n", encoding="utf-8")


def _check_writable(folder: Path, inside: Iterable[Path]) -> None:
    """Tries a write that leaves nothing behind. Permissions say little about root, a full disk or a network mount."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        if not nearest.is_dir():
            what = "a file" if nearest.exists() else "a broken link"
            raise UserError(f"out: cannot write to {folder}: {nearest} is {what}. Name a folder.")
        for name in folder.absolute().relative_to(nearest.absolute()).parts:
            with suppress(FileNotFoundError):
                (nearest / name).lstat()  # it raises if the name is impossible
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"\n")
    except UserError:
        raise
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"out: cannot write to {folder}: {reason}. Put that right, or set another out.") from None
    for path in filter(Path.exists, inside):
        if not os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids):
            raise UserError(f"out: cannot write to {path}: it is read-only. Put that right, or set another out.")


@lru_cache(maxsize=2)
def _settings_in(text: str) -> dict[str, Any]:
    """A stored config by dotted key, or nothing if the text is not one. A resume asks for the same text many times."""
    stored = parse_yaml(text, "")
    return settings_of(stored) if isinstance(stored, dict) and "model" in stored else {}
