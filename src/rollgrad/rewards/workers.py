"""Runs a reward function in processes, since only a process can be stopped whatever it is doing."""

import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from rollgrad.config.data import RewardConfig
from rollgrad.errors import UserError
from rollgrad.rewards.functions import RewardFunction
from rollgrad.rewards.samples import Sample
from rollgrad.usercode.event_loop import EventLoop

# As in torch's DataLoader. A fork starts at once and takes any closure; elsewhere than Linux it is not safe.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_PR_SET_PDEATHSIG = 1


class Workers:
    """Scores each sample with a call of its own, which has `spec.timeout` seconds."""

    def __init__(self, function: RewardFunction, spec: RewardConfig, key: str) -> None:
        assert spec.timeout is not None
        self._function, self._spec, self._key, self._timeout = function, spec, key, spec.timeout
        self._lasting = [_Worker(spec, key) for _ in range(spec.workers)]

    def score(self, samples: Sequence[Sample]) -> tuple[list[float | None], set[int]]:
        """The values, and the places of the samples that ran out of time."""
        values: list[float | None] = [None] * len(samples)
        late: set[int] = set()
        waiting = deque(range(len(samples)))
        idle = [worker for worker in self._lasting if worker.alive()]
        used = list(idle)
        busy: dict[_Worker, tuple[int, float]] = {}  # its sample and its deadline
        try:
            while waiting or busy:
                while waiting and len(busy) < self._spec.workers:
                    if not idle:
                        idle.append(_Worker(self._spec, self._key))
                        used.append(idle[-1])
                    worker, place = idle.pop(), waiting.popleft()
                    busy[worker] = place, worker.submit(samples[place]) + self._timeout
                soonest = min(deadline for _, deadline in busy.values())
                wait([worker.pipe for worker in busy], max(0.0, soonest - time.monotonic()))
                for worker, (place, deadline) in list(busy.items()):
                    if worker.pipe.poll():
                        values[place] = self._value(worker, samples[place])
                        idle.append(worker)
                    elif time.monotonic() >= deadline:
                        worker.stop()
                        late.add(place)
                    else:
                        continue
                    del busy[worker]
        finally:
            # A fork made during training would hold on to a copy of the weights, so it serves this batch only.
            self._lasting = [w for w in idle if w in self._lasting or START_METHOD != "fork"]
            for worker in used:
                if worker not in self._lasting:
                    worker.stop()
        return values, late

    def _value(self, worker: "_Worker", sample: Sample) -> float | None:
        kind, outcome = worker.result()
        if kind == "raised":
            raise self._function.failure(outcome, sample) from outcome
        if kind == "refused":
            raise UserError(outcome)
        return outcome

    def close(self) -> None:
        while self._lasting:
            self._lasting.pop().stop()


class _Worker:
    def __init__(self, spec: RewardConfig, key: str) -> None:
        context: Any = multiprocessing.get_context(START_METHOD)
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, spec, key), daemon=True)
        self._key, self._ready = key, False
        try:
            self._process.start()
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UserError(
                f"{key}: with a timeout the function goes to another process, and it cannot ({error}). "
                "Put it in a file, and name it as file.py:function."
            ) from None
        finally:
            theirs.close()

    def alive(self) -> bool:
        return self._process.is_alive()

    def submit(self, sample: Sample) -> float:
        """Starts on a sample, and returns when that was. The worker's own start is not the sample's time."""
        try:
            with suppress(EOFError, ConnectionError):  # it has died, which `result` reports
                self._ready = self._ready or self.pipe.recv()
                self.pipe.send(sample)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UserError(
                f"{self._key}: with a timeout each row goes to another process, and row {sample.prompt.row} cannot "
                f"({error}). Keep only plain data in its columns."
            ) from None
        return time.monotonic()

    def result(self) -> tuple[str, Any]:
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(1)
            return "raised", ChildProcessError(f"its process died with exit code {self._process.exitcode}")

    def stop(self) -> None:
        if self.pipe.closed:
            return
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with whatever the function started
        self._process.kill()
        self._process.join()
        self.pipe.close()


def _serve(pipe: Connection, spec: RewardConfig, key: str) -> None:
    _detach()
    function, loop = RewardFunction(spec, key), EventLoop()
    with suppress(EOFError, ConnectionError):
        pipe.send(True)
        while True:
            outcome = _score(function, loop, pipe.recv())
            sys.stdout.flush()  # a worker ends by being killed, which would lose what the function printed
            pipe.send(outcome)


def _detach() -> None:
    """Makes this process safe to run the function in, and to kill."""
    if sys.platform != "win32":
        os.setsid()  # its children can be killed with it, and Ctrl-C reaches the trainer alone
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # a hung function must not outlive the trainer
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # not the trainer's handler
    multiprocessing.current_process().daemon = False  # or the function could start no process of its own
    torch.set_num_threads(1)  # the thread pool does not survive a fork
    if START_METHOD == "fork":
        # A progress display may have replaced these with streams whose lock another thread held at the fork.
        sys.stdout, sys.stderr = (os.fdopen(fd, "w", 1, errors="replace", closefd=False) for fd in (1, 2))


def _score(function: RewardFunction, loop: EventLoop, sample: Sample) -> tuple[str, Any]:
    try:
        (returned,) = loop.settle([function.call([sample])])
        if isinstance(returned, BaseException):
            return "raised", _portable(returned)
        return "value", function.values(returned, [sample])[0]
    except UserError as error:
        return "refused", str(error)


def _portable(error: BaseException) -> BaseException:
    """`error` in a form that reaches the trainer, with its traceback as a note."""
    note = "In the reward's process:\n" + "".join(traceback.format_exception(error)).rstrip()
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(note)
    return error
