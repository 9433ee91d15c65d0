"""Calls the user's code, sync or async: seeded, within a time limit, and in a thread if that is wanted."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

from rollgrad.event_loop import WorkerThread, to_daemon_thread
from rollgrad.usercode.deadline import RETRY_SECONDS, Deadline, TimedOut, can_interrupt
from rollgrad.usercode.processes import without_forks
from rollgrad.usercode.seeding import RandomStream, Seed, seeded

CLEAN_UP_SECONDS = 2  # for a cancelled coroutine, before it is forced
_MAX_ATTEMPTS = 20  # at ending a coroutine, which is then abandoned

Outcome = tuple[Any, BaseException | None]


@dataclass(frozen=True)
class Call:
    """One call of a user's function. Awaited under `Tasks`, it gives what the function returns or raises."""

    function: Callable[[], Any]
    seed: Seed | None
    timeout: float | None = None  # seconds
    thread: WorkerThread | None = None  # for a sync function, which is not seeded there
    cleans_up: bool = False  # it is made even after its caller has been aborted

    def __await__(self) -> Generator["Call", Outcome, Any]:
        result, error = yield self
        if error is not None:
            raise error
        return result

    def start(self) -> Outcome | Awaitable[Outcome]:
        # The generators are the whole process's, so a thread that runs beside the rewards must leave them alone.
        seed = self.seed if threading.current_thread() is threading.main_thread() else None
        deadline = None if self.timeout is None else Deadline(self.timeout)
        function = partial(without_forks, self.function)
        is_sync = not inspect.iscoroutinefunction(self.function)
        if is_sync and (self.thread or (deadline and not can_interrupt())):
            return _finish(_in_a_thread(function, self.thread, seed), None, deadline)
        try:
            with seeded(seed):
                result = deadline.run(function) if deadline and is_sync else function()
        except (Exception, SystemExit, TimedOut) as error:
            return _outcome(None, error, deadline)
        if inspect.isawaitable(result) and not (deadline and deadline.attempts):
            return _finish(result, seed, deadline)
        if inspect.iscoroutine(result):
            result.close()
        return _outcome(result, None, deadline)


async def supervised(awaitable: Awaitable[Any], seed: Seed | None, deadline: Deadline | None = None) -> Any:
    """Awaits the user's code. It and each task that it starts draw from their own streams, however they interleave."""
    asyncio.get_running_loop().set_task_factory(_create_task)
    coroutine = awaitable if inspect.iscoroutine(awaitable) else _awaited(awaitable)
    return await _Supervised(coroutine, None if seed is None else RandomStream(seed), deadline)


async def _finish(awaitable: Awaitable[Any], seed: Seed | None, deadline: Deadline | None) -> Outcome:
    async def outcome() -> Outcome:
        try:
            return await supervised(awaitable, seed, deadline), None
        except (Exception, SystemExit, TimedOut, asyncio.CancelledError) as error:
            return None, error

    if deadline is None:
        return await outcome()
    task = asyncio.ensure_future(outcome())
    try:
        while not task.done() and not deadline.attempts and deadline.seconds_left > 0:
            await asyncio.wait([task], timeout=deadline.seconds_left)
        for attempt in range(_MAX_ATTEMPTS):
            if task.cancel():
                deadline.attempts += 1
                await asyncio.wait([task], timeout=RETRY_SECONDS if attempt else CLEAN_UP_SECONDS)
    finally:
        task.cancel()
        deadline.lifted = True
    return (None, TimedOut()) if deadline.attempts else task.result()


def _outcome(result: Any, error: BaseException | None, deadline: Deadline | None) -> Outcome:
    """What a call returns after it has caught its timeout is no answer."""
    return (None, TimedOut()) if deadline and deadline.attempts else (result, error)


class _Supervised(Coroutine[Any, Any, Any]):
    """A coroutine that has its own random stream and time limit in force each time that it is resumed."""

    current: ContextVar["_Supervised | None"] = ContextVar("supervised", default=None)

    def __init__(self, coroutine: Any, stream: RandomStream | None, deadline: Deadline | None) -> None:
        self._coroutine, self._stream, self._deadline = coroutine, stream, deadline

    def child(self, coroutine: Any) -> "_Supervised":
        return _Supervised(coroutine, self._stream and self._stream.child(), self._deadline)

    def send(self, value: Any) -> Any:
        return self._resume(partial(without_forks, self._coroutine.send, value))

    def throw(self, *error: Any) -> Any:
        return self._resume(partial(without_forks, self._coroutine.throw, *error))

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Any:
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def __getattr__(self, name: str) -> Any:  # anyio and debuggers look at a task's `cr_frame` and the like
        return getattr(self._coroutine, name)

    def _resume(self, piece: Callable[[], Any]) -> Any:
        token = self.current.set(self)
        try:
            with self._stream.active() if self._stream else nullcontext():
                return self._deadline.run(piece, self._frames()) if self._deadline else piece()
        finally:
            self.current.reset(token)

    def _frames(self) -> Iterator[FrameType]:
        awaited = self._coroutine
        while (frame := getattr(awaited, "cr_frame", None)) is not None:
            yield frame
            awaited = awaited.cr_await


def _create_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    parent = _Supervised.current.get()
    return asyncio.Task(parent.child(coroutine) if parent else coroutine, loop=loop, **options)


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


async def _in_a_thread(function: Callable[[], Any], thread: WorkerThread | None, seed: Seed | None) -> Any:
    result = await (thread.run(function) if thread else to_daemon_thread(function))
    return await supervised(result, seed) if inspect.isawaitable(result) else result
