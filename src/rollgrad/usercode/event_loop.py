"""Waits for async functions from code that is not async, and for blocking ones from code that is."""

import asyncio
import inspect
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class EventLoop:
    """One loop for a whole run, because a function's clients and semaphores belong to the loop that first used them."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None

    def settle(self, results: Sequence[Any]) -> list[Any]:
        """`results`, with those that are awaitable awaited together. An exception takes the place of its result."""
        if not any(map(inspect.isawaitable, results)):
            return list(results)
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            weakref.finalize(self, self._loop.close)
        task = self._loop.create_task(_gather(results))
        if not _inside_a_loop():
            try:
                return self._loop.run_until_complete(task)  # in this thread, so that signal.alarm works
            finally:
                task.cancel()
        # A notebook's loop is running here, and a thread can run only one.
        with ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(self._loop.run_until_complete, task).result()
            finally:
                self._loop.call_soon_threadsafe(task.cancel)

    def close(self) -> None:
        if self._loop is not None:
            self._loop.close()
            self._loop = None


async def detached(function: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but a function that never returns does not keep the process from exiting."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name="rollgrad-detached", daemon=True).start()
    return await asyncio.wrap_future(future)


async def _gather(results: Sequence[Any]) -> list[Any]:
    async def settle(result: Any) -> Any:
        try:
            return await result if inspect.isawaitable(result) else result
        except SystemExit as error:
            return error

    return await asyncio.gather(*map(settle, results), return_exceptions=True)


def _inside_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
