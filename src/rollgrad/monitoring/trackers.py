"""Sends metrics and samples to the experiment trackers, W&B and TensorBoard. Their failures never stop training."""

import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from types import TracebackType
from typing import Any, Protocol, Self

from rollgrad.config import Config
from rollgrad.config.schema import LogConfig
from rollgrad.errors import UserError, first_line, printable
from rollgrad.monitoring.tensorboard import TensorBoard
from rollgrad.monitoring.wandb import Wandb, check_wandb

log = logging.getLogger(__name__)

# Guesses. W&B makes an artifact of each table.
_MIN_STEPS_PER_TABLE, _MAX_TABLES = 10, 100
_MAX_ROWS, _MAX_CHARACTERS = 16, 10_000


class Tracker(Protocol):
    def step(self, step: int, scalars: Mapping[str, float], table: Sequence[Mapping[str, Any]]) -> None: ...
    def evaluation(self, step: int, scalars: Mapping[str, float]) -> None: ...
    def close(self, *, failed: bool) -> None: ...


_TRACKERS: dict[str, Callable[[Config, Path, int], Tracker]] = {"tensorboard": TensorBoard, "wandb": Wandb}


def check_trackers(settings: LogConfig) -> None:
    for name in _TRACKERS:
        if getattr(settings, name) and not _is_installed(name):
            raise UserError(f"log.{name} needs a package that is not installed. Run: pip install {name}")
    if settings.wandb:
        check_wandb(settings.wandb)


def _is_installed(name: str) -> bool:
    spec = find_spec(name)
    return spec is not None and spec.origin is not None  # a folder of logs with that name has no origin


class Trackers:
    """The enabled trackers, on rank 0 only. `step` is the step that the run resumes from, or 0."""

    def __init__(self, config: Config, folder: Path, step: int) -> None:
        self._config, self._folder, self._start_step = config, folder, step
        self._every = max(_MIN_STEPS_PER_TABLE, math.ceil(config.steps / _MAX_TABLES))
        self._open: dict[str, Tracker] = {}

    def __enter__(self) -> Self:
        for name, start in _TRACKERS.items():
            if getattr(self._config.log, name):
                try:
                    self._open[name] = start(self._config, self._folder, self._start_step)
                except Exception as error:
                    self._close(failed=True)
                    offline = " set WANDB_MODE=offline," * (name == "wandb")
                    raise UserError(
                        f"log.{name} could not start: {first_line(error)}\n"
                        f"Put that right,{offline} or set log.{name}=false."
                    ) from None
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._close(failed=isinstance(error, Exception))

    def step(self, metrics: Mapping[str, float | None], samples: Sequence[Mapping[str, Any]]) -> None:
        step, scalars = int(metrics["step"] or 0), _scalars(metrics, "")
        shown = samples[:_MAX_ROWS] if step in (1, self._config.steps) or step % self._every == 0 else []
        self._each(lambda tracker: tracker.step(step, scalars, [*map(_table_row, shown)]))

    def evaluation(self, step: int, result: Mapping[str, Any]) -> None:
        self._each(lambda tracker: tracker.evaluation(step, _scalars(result, "eval/")))

    def _each(self, send: Callable[[Tracker], None]) -> None:
        for name, tracker in list(self._open.items()):
            try:
                send(tracker)
            except Exception as error:
                log.warning("log.%s failed, and training goes on without it: %s", name, first_line(error))
                del self._open[name]
                with suppress(Exception):
                    tracker.close(failed=True)

    def _close(self, *, failed: bool) -> None:
        while self._open:
            name, tracker = self._open.popitem()
            try:
                tracker.close(failed=failed)
            except Exception as error:
                log.warning("log.%s could not finish, and may lack the last steps: %s", name, first_line(error))


def _scalars(values: Mapping[str, Any], prefix: str) -> dict[str, float]:
    return {prefix + key: value for key, value in values.items() if key != "step" and isinstance(value, int | float)}


def _table_row(sample: Mapping[str, Any]) -> dict[str, Any]:
    """A line of samples.jsonl as a row of bounded size."""
    entropies = [entropy for entropy in sample["entropy"] if entropy is not None]
    return {
        **{key: sample[key] for key in ("step", "group", "reward", "finish")},
        "source": sample.get("source"),
        "row": sample.get("row"),
        "rewards": printable(json.dumps(sample.get("rewards", {}), ensure_ascii=False)),
        "tokens": len(sample["tokens"]),
        "entropy": fmean(entropies) if entropies else None,
        "forks": len(sample["forks"]),
        "prompt": _shortened(sample["prompt"]),
        "completion": _shortened("".join(sample["tokens"])),
    }


def _shortened(text: str) -> str:
    """Cuts out the middle, since the answer is at the end."""
    if (excess := len(text) - _MAX_CHARACTERS) > 0:
        half = _MAX_CHARACTERS // 2
        text = f"{text[:half]}\n[{excess:,} characters left out]\n{text[-half:]}"
    return printable(text)
