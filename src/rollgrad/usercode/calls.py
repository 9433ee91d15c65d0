"""Calls the user's code for many episodes at once: sync or async, seeded, and within a time limit."""

import asyncio
import inspect
import signal
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from rollgrad.event_loop import EventLoop, to_daemon_thread
from rollgrad.usercode.seeding import reseed, seeded

_ALARM_INTERVAL = 0.1  # seconds; code with a bare `except` may swallow the first

Outcome = tuple[Any, BaseException | None]


class TimedOut(BaseException):
    """A call ran out of time. It is not an `Exception`, so that it passes through the user's own handlers."""


@dataclass(frozen=True)
class Call:
    """One call of a user's function. Awaited under `run_all`, it gives what the function returns or raises."""

    function: Callable[[], Any]
    seed: tuple[int, ...]
    timeout: float | None  # seconds

    def __await__(self) -> Generator["Call", Outcome, Any]:
        result, error = yield self
        if error is not None:
            raise error
        return result

    def start(self) -> Outcome | Awaitable[Outcome]:
        try:
            with _seeded_in_main_thread(self.seed):
                if self.timeout is None or inspect.iscoroutinefunction(self.function):
                    result = self.function()
                elif _in_main_thread() and hasattr(signal, "setitimer"):
                    with _alarm(self.timeout):
                        result = self.function()
                else:
                    result = _in_a_thread(self.function)
        except (Exception, SystemExit, TimedOut) as error:
            return None, error
        return self._finish(result, _in_main_thread()) if inspect.isawaitable(result) else (result, None)

    async def _finish(self, result: Awaitable[Any], seeds: bool) -> Outcome:
        if seeds:
            reseed(self.seed)
        limit = asyncio.timeout(self.timeout)
        try:
            async with limit:
                return await result, None
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return None, TimedOut() if limit.expired() else error


def run_all(coroutines: Iterable[Coroutine[Any, Any, None]], loop: EventLoop) -> None:
    """Runs coroutines that await nothing but `Call`s. The async functions of one round overlap.

    They are not tasks of the loop, so that a sync function runs outside it, where it may call `asyncio.run` itself.
    """
    outcomes: dict[Coroutine[Any, Any, None], Outcome | None] = dict.fromkeys(coroutines)
    try:
        while outcomes:
            calls = {}
            for coroutine, outcome in outcomes.items():
                with suppress(StopIteration):
                    calls[coroutine] = coroutine.send(outcome)
            with _seeded_in_main_thread((0,)):  # puts the generators back after the async functions
                outcomes = dict(zip(calls, loop.gather([call.start() for call in calls.values()]), strict=True))
    finally:
        for coroutine in outcomes:
            coroutine.close()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _seeded_in_main_thread(seed: tuple[int, ...]) -> AbstractContextManager[None]:
    # The generators are the whole process's, so a thread that runs beside the rewards must leave them alone.
    return seeded(seed) if _in_main_thread() else nullcontext()


@contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise TimedOut

    before = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds, _ALARM_INTERVAL)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL if before is None else before)


async def _in_a_thread(function: Callable[[], Any]) -> Any:
    result = await to_daemon_thread(function)
    return await result if inspect.isawaitable(result) else result
