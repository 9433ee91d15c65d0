"""Runs many coroutines that call the user's code, each going on as soon as what it awaits is there.

They are not tasks of the event loop, so that a sync function runs outside it, where it may call `asyncio.run` itself.
"""

import asyncio
import inspect
import threading
import time
from collections import deque
from collections.abc import Coroutine, Generator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from rollgrad.event_loop import EventLoop
from rollgrad.usercode.calls import CLEAN_UP_SECONDS, Call, Outcome

T = TypeVar("T")

_ITERATIONS = 16  # of the event loop at each visit: a result takes several to pass through the layers of an HTTP client


class Aborted(BaseException):
    """Raised in a coroutine whose result is no longer wanted. It may still await calls that clean up."""


@dataclass(frozen=True)
class AwaitableFuture(Generic[T]):
    """Makes a future awaitable under `Tasks`. Any thread may give it its result."""

    future: Future[T] = field(default_factory=Future)

    def __await__(self) -> Generator["AwaitableFuture[T]", Outcome, T]:
        _, error = yield self
        if error is not None:
            raise error
        return self.future.result()


@dataclass(eq=False)
class _Task:
    coroutine: Coroutine[Any, Any, Any]
    result: Future[Any] = field(default_factory=Future)
    awaited: Call | AwaitableFuture[Any] | None = None
    running: asyncio.Future[Outcome] | None = None  # that call, if it is on the event loop or in a thread


class Tasks:
    """Its coroutines await only `Call`s and `AwaitableFuture`s, and run only inside `advance` and `close`."""

    def __init__(self, loop: EventLoop) -> None:
        self.waited = 0.0  # seconds spent in the user's code, or waiting for it
        self._loop, self._lock, self._closed = loop, threading.Lock(), False
        self._live: dict[_Task, None] = {}
        self._ready: deque[tuple[_Task, object, Outcome | None]] = deque()  # each with what it has awaited
        self._calls = 0  # that are running
        self._wake = asyncio.Event()

    def __bool__(self) -> bool:
        return bool(self._live)

    @property
    def has_calls(self) -> bool:
        return self._calls > 0

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """From any thread. The future is cancelled if the coroutine does not get to finish."""
        task = _Task(coroutine)
        with self._lock:
            if self._closed:
                coroutine.close()
                task.result.cancel()
            else:
                self._live[task] = None
                self._make_ready(task, None, None)
        return task.result

    def advance(self, *, wait: bool) -> None:
        """Runs all that can run now, and raises what a coroutine does. With `wait`, it first waits until one can."""
        if not self._ready and (wait or self._calls):
            self._visit_loop(None if wait else 0)
        while self._ready:
            started = self._calls
            while self._ready:
                self._resume(*self._ready.popleft())
            if self._calls > started:  # an async call does nothing until the loop runs
                self._visit_loop(0)

    def close(self) -> None:
        """Aborts the coroutines that are left, and lets them clean up. Their errors are dropped."""
        with self._lock:
            self._closed = True
        for task in self._live:
            if task.running and not _cleans_up(task.awaited):
                task.running.cancel()
        patience = time.monotonic() + CLEAN_UP_SECONDS
        while self._live:
            with suppress(Exception):
                self.advance(wait=False)
                is_late = time.monotonic() > patience
                for task in list(self._live):
                    if not task.running or (is_late and not _cleans_up(task.awaited)):
                        self._make_ready(task, task.awaited, (None, Aborted()))
                if self._live:
                    self._visit_loop(CLEAN_UP_SECONDS)

    def _make_ready(self, task: _Task, awaited: object, outcome: Outcome | None) -> None:
        self._ready.append((task, awaited, outcome))
        self._loop.call_soon(self._wake.set)

    def _resume(self, task: _Task, awaited: object, outcome: Outcome | None) -> None:
        if task not in self._live or awaited is not task.awaited:  # it was aborted meanwhile
            return
        task.running = None
        try:
            task.awaited = awaited = task.coroutine.send(outcome)
        except BaseException as end:
            del self._live[task]
            if isinstance(end, StopIteration):
                if task.result.set_running_or_notify_cancel():
                    task.result.set_result(end.value)
                return
            task.result.cancel()
            if isinstance(end, Aborted):
                return
            raise
        if self._closed and not _cleans_up(awaited):
            self._ready.append((task, awaited, (None, Aborted())))
        elif isinstance(awaited, AwaitableFuture):
            awaited.future.add_done_callback(lambda _: self._make_ready(task, awaited, (None, None)))
        else:
            self._start(task, awaited)

    def _start(self, task: _Task, call: Call) -> None:
        start = time.perf_counter()
        started = call.start()
        self.waited += time.perf_counter() - start
        if not inspect.isawaitable(started):
            self._ready.append((task, call, started))
            return

        def finish(done: asyncio.Future[Outcome]) -> None:
            self._calls -= 1
            is_lost = done.cancelled() or done.exception() or (self._closed and not call.cleans_up and done.result()[1])
            self._make_ready(task, call, (None, Aborted()) if is_lost else done.result())

        task.running, self._calls = self._loop.start(started), self._calls + 1
        task.running.add_done_callback(finish)

    def _visit_loop(self, timeout: float | None) -> None:
        """Runs the event loop until a coroutine is ready, or for `timeout`, and then until it has settled."""

        async def visit() -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    while timeout != 0 and not self._ready:
                        self._wake.clear()
                        await self._wake.wait()
            for _ in range(_ITERATIONS):
                await asyncio.sleep(0)

        start = time.perf_counter()
        self._loop.run(visit())
        self.waited += time.perf_counter() - start


def _cleans_up(awaited: object) -> bool:
    return isinstance(awaited, Call) and awaited.cleans_up
