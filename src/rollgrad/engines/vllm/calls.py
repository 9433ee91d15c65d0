"""Blocking calls into asynchronous code, which another thread can cut short."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


class Calls:
    """An event loop in a thread of its own, so that it also works where the caller has a loop running."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="vllm-client", daemon=True)
        self._thread.start()
        self._lock = threading.Lock()
        self._closed = False

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        with self._lock:
            if self._closed:
                work.close()
                raise RuntimeError("The vLLM engine is closed.")
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise RuntimeError("The vLLM engine is closed.") from None
        finally:
            future.cancel()  # after Ctrl-C

    def close(self, last: Callable[[], Awaitable[None]]) -> None:
        """Cancels what is running, then runs `last`."""
        with self._lock:
            if self._closed:
                return
            self._closed = True

        async def wind_up() -> None:
            await _cancel(asyncio.all_tasks() - {asyncio.current_task()})
            await last()

        try:
            asyncio.run_coroutine_threadsafe(wind_up(), self._loop).result()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()


async def together(works: Iterable[Awaitable[T]]) -> list[T]:
    """The results in order. The first failure cancels the rest and is raised as it is, in no exception group."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await _cancel(tasks)


async def _cancel(tasks: Iterable[asyncio.Future[Any]]) -> None:
    pending = set(tasks)
    while pending:  # A cancellation that lands while a connection is being made can be swallowed.
        for task in pending:
            task.cancel()
        done, pending = await asyncio.wait(pending, timeout=0.2)
        for task in done:
            if not task.cancelled():
                task.exception()  # or asyncio logs it as never retrieved
