"""A run's folder: its config, logs, checkpoints and final model, and the check that it can be resumed."""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from filelock import FileLock, Timeout

from rollgrad.config import Config
from rollgrad.config.saving import config_to_dict, flatten
from rollgrad.config.yaml_text import format_yaml, parse_yaml
from rollgrad.errors import UserError, brief
from rollgrad.parallel import Mesh
from rollgrad.storage.atomic import replacing
from rollgrad.storage.checkpoints import Checkpoints
from rollgrad.storage.logs import CONFIG_FILE, EVALUATIONS, LOGS, METRICS, RUN_FILE, SWEEP_SUMMARY, read_log

FORMAT = 1

# Keys that a resume may change. They set a run's length, its logging or its use of the machine, not what it learns.
_MAY_CHANGE = (
    "steps",
    "out",
    "checkpoint",
    "eval",
    "log",
    "parallel",
    "data.eval",
    "environment.timeout",
    "model.device",
    "model.activation_checkpointing",
    "model.trust_remote_code",
    "rollout.save",
    "rollout.cache_gb",
    "rollout.vllm",
    "update.micro_batch_tokens",
)

P = ParamSpec("P")
T = TypeVar("T")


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

    @_on_rank_zero
    def check(self, config: Config) -> None:
        """Raises unless the folder holds no run's files, or an earlier part of this same experiment."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"out: {self.path} is a file. Name a folder.")
        if not self._marker.exists():
            if (self.path / SWEEP_SUMMARY).exists() and any(self.path.glob(f"*/{RUN_FILE}")):
                raise UserError(f"out: {self.path} holds a sweep. Set another out, such as a new folder inside it.")
            ours = (self._config, self.model, self.checkpoints.folder, *(self.path / log for log in LOGS))
            if found := next((path for path in ours if path.exists()), None):
                raise UserError(
                    f"out: {self.path} holds no run, and one would write over its {found.name}. Set another out."
                )
            return
        if self._read_marker()["format"] > FORMAT:
            raise UserError(f"out: {self.path} was written by a newer rollgrad. Upgrade rollgrad, or set another out.")
        if not (self.rows(METRICS) or self.checkpoints.steps()):
            return
        now, stored = flatten(config_to_dict(config)), parse_yaml(self._config.read_text("utf-8"), str(self._config))
        # A key that is newer than the run counts as having had its default.
        defaults = flatten(config_to_dict(Config.model_validate({"model": {"name": "any"}})))
        before = {key: value for key, value in defaults.items() if key in now} | flatten(stored)
        for key in (*now, *before):
            if before.get(key) != now.get(key) and not any(f"{key}.".startswith(f"{free}.") for free in _MAY_CHANGE):
                raise UserError(
                    f"{self.path} holds a run with {key}={brief(before.get(key))}, and this one has "
                    f"{brief(now.get(key))}. That is another experiment: set another out, or change {key} back."
                )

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
    def finished_step(self) -> int:
        """The step whose weights are in model/, or 0."""
        return self._read_marker()["finished"] if self._marker.exists() and self.model.is_dir() else 0

    @_on_rank_zero
    def mark_finished(self, finished_step: int) -> None:
        with replacing(self._marker) as file:
            file.write_text(json.dumps({"format": FORMAT, "finished": finished_step}) + "\n", encoding="utf-8")

    @_on_rank_zero
    def write_config(self, config: Config) -> None:
        with replacing(self._config) as file:
            file.write_text(format_yaml(config_to_dict(config)), encoding="utf-8")

    @_on_rank_zero
    def append(self, log: str, lines: Iterable[str]) -> None:
        with (self.path / log).open("a", encoding="utf-8", newline="\n") as file:
            file.writelines(f"{line}\n" for line in lines)

    @_on_rank_zero
    def append_row(self, log: str, row: Mapping[str, Any]) -> None:
        """Appends one JSON line. NaN and infinity, which JSON lacks, are written as null."""
        finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in row.items()}
        self.append(log, [json.dumps(finite)])

    def evaluation_samples(self, step: int) -> Path:
        return self.path / "eval_samples" / f"step-{step:06}.jsonl"

    @_on_rank_zero
    def rows(self, log: str) -> list[dict[str, Any]]:
        return read_log(self.path / log, strict=True)[0]

    @_on_rank_zero
    def log_sizes(self) -> dict[str, int]:
        """Syncs the logs to disk, and returns their sizes in bytes."""
        sizes = {}
        for log in LOGS:
            if (self.path / log).exists():
                with (self.path / log).open("ab") as file:
                    os.fsync(file.fileno())
                    sizes[log] = file.tell()
        return sizes

    @_on_rank_zero
    def truncate_logs(self, step: int, sizes: Mapping[str, int]) -> None:
        """Drops what was logged after a checkpoint, as those steps are about to run again."""
        if step and (self.path / EVALUATIONS).exists():  # a run's last evaluation comes after its last checkpoint
            lines = (self.path / EVALUATIONS).read_bytes().splitlines(keepends=True)
            kept = [
                line
                for line in lines
                if not line.strip() or (line.endswith(b"\n") and json.loads(line)["step"] <= step)
            ]
            sizes = {**sizes, EVALUATIONS: sum(map(len, kept))}
        for log in LOGS:
            if (path := self.path / log).exists():
                os.truncate(path, min(sizes.get(log, 0), path.stat().st_size))

    def _read_marker(self) -> dict[str, int]:
        try:
            marker = json.loads(self._marker.read_text(encoding="utf-8"))
            return {key: int(marker[key]) for key in ("format", "finished")}
        except (ValueError, KeyError, TypeError):
            raise UserError(f"out: {self._marker} is not rollgrad's, or is damaged. Set another out.") from None
