"""Runs a user's function in worker processes, since only a process can be stopped whatever it is doing."""

import ctypes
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
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from rollgrad.errors import UserError
from rollgrad.usercode.calls import TimedOut

# As in torch's DataLoader. A fork starts at once and takes any closure; elsewhere than Linux it is not safe.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_PR_SET_PDEATHSIG = 1

Load = Callable[[], Callable[[Any], Any]]  # gives the function, in the worker


class WorkerPool:
    """Calls a function on one item at a time in each of `size` processes, with `timeout` seconds for each call."""

    def __init__(self, load: Load, size: int, timeout: float, key: str) -> None:
        self._load, self._size, self._timeout, self._key = load, size, timeout, key
        self._persistent = [_Worker(load, key) for _ in range(size)]

    def map(self, items: Sequence[Any], rows: Sequence[int]) -> Generator[tuple[int, Any], None, None]:
        """Yields each item's index and result as it finishes. `rows` are the items' data rows, for messages.

        The result is `TimedOut` if time ran out, and an exception if the function returned one or its process died.
        """
        waiting = deque(range(len(items)))
        idle = [worker for worker in self._persistent if worker.alive()]
        used = list(idle)
        busy: dict[_Worker, tuple[int, float]] = {}  # the index of its item, and its deadline
        try:
            while waiting or busy:
                while waiting and len(busy) < self._size:
                    if not idle:
                        idle.append(_Worker(self._load, self._key))
                        used.append(idle[-1])
                    worker, index = idle.pop(), waiting.popleft()
                    busy[worker] = index, worker.submit(items[index], rows[index]) + self._timeout
                soonest = min(deadline for _, deadline in busy.values())
                wait([worker.pipe for worker in busy], max(0.0, soonest - time.monotonic()))
                for worker, (index, deadline) in list(busy.items()):
                    if worker.pipe.poll():
                        yield index, worker.result()
                        idle.append(worker)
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
        self._process = context.Process(target=_serve, args=(child_end, load), daemon=True)
        self._key, self._ready = key, False
        try:
            self._process.start()
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UserError(
                f"{key}: with a timeout the function goes to another process, but it cannot be pickled ({error}). "
                "Put it in a file, and name it as file.py:function."
            ) from None
        finally:
            child_end.close()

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
        try:
            result, user_error = self.pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(1)
            return ChildProcessError(f"its process died with exit code {self._process.exitcode}")
        if user_error:
            raise UserError(user_error)
        return result

    def stop(self) -> None:
        if self.pipe.closed:
            return
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with whatever the function started
        self._process.kill()
        self._process.join()
        self.pipe.close()


def _serve(pipe: Connection, load: Load) -> None:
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
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # a hung function must not outlive the trainer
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
