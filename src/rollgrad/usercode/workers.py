"""Runs a user's function in worker processes, since only a process can be stopped whatever it is doing."""

import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil
import torch

from rollgrad.errors import UserError
from rollgrad.usercode.deadline import TimedOut
from rollgrad.usercode.processes import get_reaper
from rollgrad.usercode.reaper import MARK_VARIABLE, end_processes

# As in torch's DataLoader. A fork starts at once and takes any closure; elsewhere than Linux it is not safe.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_POLL_SECONDS = 0.5  # for a worker's death, which its pipe does not show while a child of it holds that open

Load = Callable[[], Callable[[Any], Any]]  # gives the function, in the worker


@dataclass(frozen=True)
class Crashed:
    """The result of a call in which the worker died."""

    exit_code: int | None

    def __str__(self) -> str:
        number = -(self.exit_code or 0)
        return f"exit code {self.exit_code}" + (f" ({signal.strsignal(number)})" if number > 0 else "")


class WorkerPool:
    """Calls a function on one item at a time in each of `size` processes, with `timeout` seconds for each call."""

    def __init__(self, load: Load, size: int, timeout: float, key: str) -> None:
        self._load, self._size, self._timeout, self._key = load, size, timeout, key
        self._persistent = [_Worker(load, key) for _ in range(size)]

    def map(self, items: Sequence[Any], rows: Sequence[int]) -> Generator[tuple[int, Any], None, None]:
        """Yields each item's index and result as it finishes. `rows` are the items' data rows, for messages.

        The result is `TimedOut` if time ran out, and a `Crashed` if the worker died.
        """
        waiting = deque(range(len(items)))
        idle, used = list(self._persistent), list(self._persistent)
        busy: dict[_Worker, tuple[int, float]] = {}  # the index of its item, and its deadline
        try:
            while waiting or busy:
                while waiting and len(busy) < self._size:
                    idle = [worker for worker in idle if worker.alive()]
                    if not idle:
                        idle.append(_Worker(self._load, self._key))
                        used.append(idle[-1])
                    worker, index = idle.pop(), waiting.popleft()
                    busy[worker] = index, worker.submit(items[index], rows[index]) + self._timeout
                soonest = min(deadline for _, deadline in busy.values())
                wait([worker.pipe for worker in busy], min(max(0.0, soonest - time.monotonic()), _POLL_SECONDS))
                for worker, (index, deadline) in list(busy.items()):
                    if worker.pipe.poll() or not worker.alive():
                        yield index, (result := worker.result())
                        idle += [] if isinstance(result, Crashed) else [worker]
                    elif time.monotonic() >= deadline:
                        worker.stop()
                        yield index, TimedOut
                    else:
                        continue
                    del busy[worker]
        finally:
            # A fork made during training would hold on to a copy of the weights, so it serves this call only.
            self._persistent = [w for w in idle if w in self._persistent or START_METHOD != "fork"]
            for worker in used:
                if worker not in self._persistent:
                    worker.stop()

    def close(self) -> None:
        while self._persistent:
            self._persistent.pop().stop()


class _Worker:
    def __init__(self, load: Load, key: str) -> None:
        context: Any = multiprocessing.get_context(START_METHOD)
        self.pipe, child_end = context.Pipe()
        self._key, self._ready, self._mark = key, False, get_reaper().new_mark()
        self._process = context.Process(target=_serve, args=(child_end, load, self._mark), daemon=True)
        try:
            self._process.start()
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UserError(
                f"{key}: with a timeout the function goes to another process, but it cannot be pickled ({error}). "
                "Put it in a file, and name it as file.py:function."
            ) from None
        finally:
            child_end.close()
        self._handle = psutil.Process(self._process.pid)
        get_reaper().watch(self._process.pid)

    def alive(self) -> bool:
        return self._process.is_alive()

    def submit(self, item: Any, row: int) -> float:
        """Sends it an item, and returns when it was sent. The worker's own start-up does not count against it."""
        try:
            with suppress(EOFError, ConnectionError):  # it has died, which `result` reports
                self._ready = self._ready or self.pipe.recv()
                self.pipe.send(item)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UserError(
                f"{self._key}: with a timeout each row goes to another process, but row {row} cannot be "
                f"pickled ({error}). Keep only plain data in its columns."
            ) from None
        return time.monotonic()

    def result(self) -> Any:
        with suppress(EOFError, OSError):
            if self.pipe.poll():
                result, user_error = self.pipe.recv()
                if user_error:
                    raise UserError(user_error)
                return result
        self.stop()
        return Crashed(self._process.exitcode)

    def stop(self) -> None:
        if self.pipe.closed:
            return
        end_processes([self._handle], self._mark)
        self._process.join()
        self.pipe.close()


def _serve(pipe: Connection, load: Load, mark: str) -> None:
    os.environ[MARK_VARIABLE] = mark
    _detach()
    function = load()
    with suppress(EOFError, ConnectionError):
        pipe.send(True)
        while True:
            try:
                result, user_error = function(pipe.recv()), None
            except UserError as error:
                result, user_error = None, str(error)
            sys.stdout.flush()  # a worker ends by being killed, which would lose what the function printed
            pipe.send((_picklable(result) if isinstance(result, BaseException) else result, user_error))


def _detach() -> None:
    """Makes this process safe to run the function in, and to kill."""
    if sys.platform != "win32":
        os.setsid()  # its children can be killed with it, and Ctrl-C reaches the trainer alone
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # not the trainer's handler
    multiprocessing.current_process().daemon = False  # or the function could start no process of its own
    torch.set_num_threads(1)  # the thread pool does not survive a fork
    if START_METHOD == "fork":
        # A progress display may have replaced these with streams whose lock another thread held at the fork.
        sys.stdout, sys.stderr = (os.fdopen(fd, "w", 1, errors="replace", closefd=False) for fd in (1, 2))


def _picklable(error: BaseException) -> BaseException:
    """`error` in a form that reaches the trainer, with its traceback as a note."""
    note = "In the worker process:\n" + "".join(traceback.format_exception(error)).rstrip()
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(note)
    return error
