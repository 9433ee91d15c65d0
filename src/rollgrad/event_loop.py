"""The bridge between blocking and async code, for the user's async functions and for the vLLM client."""

import asyncio
import inspect
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class EventLoop:
    """Runs coroutines from blocking code, all on one loop: async clients and semaphores belong to their first loop."""

    def __init__(self, *, threaded: bool = False) -> None:
        """The loop runs in the caller's thread, where signal.alarm works. If `threaded`, Ctrl-C never lands in it."""
        self._threaded, self._running = threaded, threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._task: asyncio.Task[Any] | None = None

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if not (self._threaded or _inside_a_loop()):  # a notebook has a loop running, and a thread can run only one
            return self._run_here(coroutine)
        future = _start_daemon(lambda: self._run_here(coroutine))
        try:
            return future.result()
        finally:
            if not future.done():  # after Ctrl-C
                self.cancel()

    def start(self, awaitable: Awaitable[T]) -> asyncio.Future[T]:
        """Makes it a task, which goes on during later calls of `run`. Not while one is under way."""
        return asyncio.ensure_future(awaitable, loop=self._opened())

    def call_soon(self, callback: Callable[[], object]) -> None:
        """From any thread, has the call of `run` that is under way make this call. Without one it does nothing."""
        if (task := self._task) is not None:
            task.get_loop().call_soon_threadsafe(callback)

    def gather(self, results: Sequence[Any]) -> list[Any]:
        """`results`, with the awaitable ones awaited concurrently. An exception takes the place of its result."""
        return self.run(_gather(results)) if any(map(inspect.isawaitable, results)) else list(results)

    def cancel(self) -> None:
        """From another thread, cancels the call of `run` that is under way, if any, and waits for it to end."""
        while not self._running.acquire(timeout=0.1):
            if (task := self._task) is not None:
                task.get_loop().call_soon_threadsafe(task.cancel)
        self._running.release()

    def close(self) -> None:
        with self._running:
            if self._loop is not None:
                self._loop.close()
                self._loop = None

    def _run_here(self, coroutine: Coroutine[Any, Any, T]) -> T:
        with self._running:
            task = self._task = self._opened().create_task(coroutine)
            try:
                return task.get_loop().run_until_complete(task)
            finally:
                task.cancel()
                self._task = None

    def _opened(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            weakref.finalize(self, self._loop.close)
        return self._loop


class WorkerThread:
    """Makes calls one after another in one daemon thread, for objects that work only in the thread that made them."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Callable[[], None] | None] | None = None

    async def run(self, function: Callable[[], T]) -> T:
        """If it is cancelled, the call is left to its thread, and later ones get another."""
        if self._queue is None:
            self._queue = SimpleQueue()
            self._stop = weakref.finalize(self, self._queue.put, None)
            _start_daemon(partial(_serve, self._queue))
        future, work = _as_future(function)
        self._queue.put(work)
        try:
            return await asyncio.wrap_future(future)
        finally:
            if not future.done():
                self._stop()
                self._queue = None


async def to_daemon_thread(function: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but a function that never returns does not keep the process from exiting."""
    return await asyncio.wrap_future(_start_daemon(function))


async def gather_or_cancel(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """The results in order. The first failure cancels the rest and is raised as it is, in no exception group."""
    tasks = [asyncio.ensure_future(each) for each in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_tasks(tasks)


async def cancel_tasks(tasks: Iterable[asyncio.Future[Any]]) -> None:
    pending = set(tasks)
    while pending:  # A cancellation that lands while a connection is being made can be swallowed.
        for task in pending:
            task.cancel()
        done, pending = await asyncio.wait(pending, timeout=0.2)
        for task in done:
            if not task.cancelled():
                task.exception()  # or asyncio logs it as never retrieved


def _serve(queue: SimpleQueue[Callable[[], None] | None]) -> None:
    while work := queue.get():
        work()
        del work  # it would keep the user's object alive


def _start_daemon(function: Callable[[], T]) -> Future[T]:
    future, work = _as_future(function)
    threading.Thread(target=work, name="rollgrad-daemon", daemon=True).start()
    return future


def _as_future(function: Callable[[], T]) -> tuple[Future[T], Callable[[], None]]:
    """A future for the function's outcome, and the call that fills it."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function())
        except StopIteration as error:  # asyncio refuses it, and the caller would wait for ever
            future.set_exception(RuntimeError(f"it raised {error!r}").with_traceback(error.__traceback__))
        except BaseException as error:
            future.set_exception(error)

    return future, work


async def _gather(results: Sequence[Any]) -> list[Any]:
    async def awaited(result: Any) -> Any:
        try:
            return await result if inspect.isawaitable(result) else result
        except SystemExit as error:
            return error

    return await asyncio.gather(*map(awaited, results), return_exceptions=True)


def _inside_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
