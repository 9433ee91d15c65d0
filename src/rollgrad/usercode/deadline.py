"""Ends a call that has run out of time, in the thread that makes it, even if the call catches every exception."""

import dis
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from types import FrameType
from typing import Any

RETRY_SECONDS = 0.1  # between attempts to end a call
_POLITE_ATTEMPTS = 10  # after these, exception handlers are cut short too
_ENTERS_HANDLER = dis.opmap["PUSH_EXC_INFO"]


class TimedOut(BaseException):
    """A call ran out of time. It is not an `Exception`, so that it passes through the user's own handlers."""


def can_interrupt() -> bool:
    return threading.current_thread() is threading.main_thread() and hasattr(signal, "setitimer")


class Deadline:
    """The time limit of one call, which may run in pieces. The time in which other calls block it is not counted.

    The first attempt to end the call only raises in it. A retry loop with a bare `except` swallows that, so later
    attempts also trace the call's frames, and raise again at any line that runs outside an exception handler.
    """

    _blocked = 0.0  # seconds that all calls together have run for

    def __init__(self, seconds: float) -> None:
        self.attempts = 0
        self.lifted = False  # tasks that a call has started may outlive it
        self._end = self._clock() + seconds
        self._running = False
        self._traced: list[FrameType] = []

    @property
    def seconds_left(self) -> float:
        return self._end - self._clock()

    @staticmethod
    def discount(seconds: float) -> None:
        """Tells all calls that something else has blocked them for this long."""
        Deadline._blocked += seconds

    def run(self, piece: Callable[[], Any], suspended: Iterable[FrameType] = ()) -> Any:
        """Runs a piece of the call. `suspended` are the frames of the coroutines that it resumes."""
        if self.lifted:
            return piece()
        start, tracer, alarms = time.monotonic(), sys.gettrace(), can_interrupt()
        handler = signal.signal(signal.SIGALRM, self._interrupt) if alarms else None
        try:
            try:
                self._running = True
                if alarms:
                    signal.setitimer(signal.ITIMER_REAL, max(self.seconds_left, RETRY_SECONDS), RETRY_SECONDS)
                self._trace(suspended)
                return piece()
            finally:  # on its own, so that an alarm that lands here cannot skip the clean-up below
                self._running = False
        finally:
            if self._traced:
                sys.settrace(tracer)
            while self._traced:
                self._traced.pop().f_trace = None
            if alarms:
                signal.setitimer(signal.ITIMER_REAL, 0)
                signal.signal(signal.SIGALRM, signal.SIG_DFL if handler is None else handler)
            Deadline._blocked += (took := time.monotonic() - start)
            self._end -= took

    def _clock(self) -> float:
        return time.monotonic() - Deadline._blocked

    def _interrupt(self, _: int, frame: FrameType | None) -> None:
        if self._running:
            self.attempts += 1
            frames = []
            while frame is not None and frame.f_code is not Deadline.run.__code__:
                frames.append(frame)
                frame = frame.f_back
            self._trace(frames)
            raise TimedOut

    def _trace(self, frames: Iterable[FrameType]) -> None:
        if self._running and self.attempts > 1:
            for frame in frames:
                # The standard library gives up by itself, and has locks and tasks to put in order first.
                package = frame.f_globals.get("__name__", "").partition(".")[0]
                if frame.f_trace is None and package != "rollgrad" and package not in sys.stdlib_module_names:
                    self._traced.append(frame)
                    frame.f_trace = _FrameTracer(Deadline._on_event, self, frame)
            sys.settrace(lambda *_: None)

    def _on_event(self, frame: FrameType, _: FrameType, event: str, __: Any) -> None:
        cleans_up = sys.exception() is not None or frame.f_code.co_code[frame.f_lasti] == _ENTERS_HANDLER
        if event == "line" and (not cleans_up or self.attempts > _POLITE_ATTEMPTS):
            raise TimedOut


class _FrameTracer(partial[None]):
    """Python stops tracing when a tracer raises, and drops that tracer. An outer retry loop needs another."""

    def __del__(self) -> None:
        deadline, frame = self.args
        deadline._trace([frame])
