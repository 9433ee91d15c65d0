"""The bridge between blocking and async code, for the user's async functions and for the vLLM client."""

import asyncio
import inspect
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class EventLoop:
    """Runs coroutines from blocking code, all on one loop: async clients and semaphores belong to their first loop."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._task: asyncio.Task[Any] | None = None

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            weakref.finalize(self, self._loop.close)
        self._task = self._loop.create_task(coroutine)
        with ThreadPoolExecutor(1) as thread:
            try:
                if _inside_a_loop():  # a notebook's, and a thread can run only one
                    return thread.submit(self._loop.run_until_complete, self._task).result()
                return self._loop.run_until_complete(self._task)  # in this thread, so that signal.alarm works
            finally:
                self.cancel()  # after Ctrl-C
                self._task = None

    def gather(self, results: Sequence[Any]) -> list[Any]:
        """`results`, with the awaitable ones awaited concurrently. An exception takes the place of its result."""
        return self.run(_gather(results)) if any(map(inspect.isawaitable, results)) else list(results)

    def cancel(self) -> None:
        """Cancels the call of `run` that is under way, if there is one. Any thread may call this."""
        if (task := self._task) is not None and not task.done():
            task.get_loop().call_soon_threadsafe(task.cancel)

    def close(self) -> None:
        if self._loop is not None:
            self._loop.close()
            self._loop = None


async def to_daemon_thread(function: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but a function that never returns does not keep the process from exiting."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name="rollgrad-daemon", daemon=True).start()
    return await asyncio.wrap_future(future)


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
