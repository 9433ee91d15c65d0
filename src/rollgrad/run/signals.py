"""Turns Ctrl-C, SIGTERM and SIGHUP into a request to stop as soon as that loses nothing."""

import os
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING

from rollgrad.monitoring.progress import discard_closed_output
from rollgrad.usercode.processes import after_user_code

if TYPE_CHECKING:  # it imports torch, which a sweep must not do before it has checked its arguments
    from rollgrad.parallel import Mesh

# A sweep forwards each stop signal to its run as this one. Windows lacks it, and sends Ctrl-C to both anyway.
FORWARDED = getattr(signal, "SIGUSR2", None)
_HANGUP = getattr(signal, "SIGHUP", None)

_handled = [signal.SIGINT, signal.SIGTERM, *filter(None, [_HANGUP])]
_counts = Counter[bool]()  # of the signals so far, by whether they were forwarded
_handlers: list[Callable[[int, FrameType | None], None]] = []  # those of `on_stop_signal` that are in force
_forking = threading.local()


class Stopped(KeyboardInterrupt):
    """A run ended early because of a signal."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


@contextmanager
def on_stop_signal(handler: Callable[[int], None]) -> Iterator[None]:
    """Calls `handler` with the number of each stop signal. Outside the main thread it does nothing."""

    def handle(number: int, frame: FrameType | None) -> None:
        if os.getpid() != process:  # a fork, such as a reward's pool, works on so that the step can finish
            return
        if number == _HANGUP:
            if hangups:  # a closing terminal sends one, and so does its shell
                return
            hangups.append(number)
            discard_closed_output()
        # A terminal or a scheduler signals both a sweep and its run. Such a signal arrives twice, and counts once.
        forwarded = number == FORWARDED
        _counts[forwarded] += 1
        if _counts[forwarded] > _counts[not forwarded]:
            handler(signal.SIGTERM if forwarded else number)

    process, hangups = os.getpid(), list[int]()
    in_main_thread = threading.current_thread() is threading.main_thread()
    under_nohup = _HANGUP and signal.getsignal(_HANGUP) == signal.SIG_IGN
    numbers = [number for number in _handled if in_main_thread and not (under_nohup and number == _HANGUP)]
    before = {number: signal.signal(number, handle) for number in numbers}
    _handlers.append(handle)
    try:
        yield
    finally:
        _handlers.remove(handle)
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


def _before_fork() -> None:
    """Holds SIGTERM back, as Python drops a signal that reaches a child in its first moments."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _after_fork(*, in_child: bool) -> None:
    """`Process.terminate` and the end of `with Pool()` send SIGTERM and wait, so a child must not keep our handler."""
    if in_child and signal.getsignal(signal.SIGTERM) in _handlers:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=partial(_after_fork, in_child=False),
        after_in_child=partial(_after_fork, in_child=True),
    )


class StopRequests:
    """Notes stop signals, for the run to act on between steps. A second one raises Stopped at once."""

    def __init__(self, mesh: "Mesh") -> None:
        self._mesh, self._interruptible, self._has_raised = mesh, False, False
        self._received: list[int] = []

    @contextmanager
    def listening(self) -> Iterator[None]:
        token = after_user_code.set(self._discard_disturbed_results)
        try:
            with on_stop_signal(self._note):
                yield
        finally:
            after_user_code.reset(token)

    def _discard_disturbed_results(self, subprocess_ended: bool) -> None:
        """A reward takes it for a wrong answer if its `except:` catches Stopped, or the signal ends its subprocess."""
        if self._has_raised or (subprocess_ended and self._received and self._mesh.world.size == 1):
            raise Stopped(self._received[0])

    def _note(self, number: int) -> None:
        self._received.append(number)
        # A hang-up is nobody's second thought: a logout sends it together with SIGTERM.
        is_first, is_repeated = len(self._received) == 1, sum(each != _HANGUP for each in self._received) > 1
        # One rank must not leave the others on its own. torchrun ends them all if they take too long.
        alone = self._mesh.world.size == 1
        if alone and ((is_first and self._interruptible) or (is_repeated and number != _HANGUP)):
            self._has_raised = True
            raise Stopped(number)
        if self._mesh.is_rank_zero and is_first:
            with suppress(OSError):  # not through Python's buffered streams, which the interrupted code may be in
                os.write(2, b"\nStopping after this step." + b" Interrupt again to stop now." * alone + b"\n")

    def raise_if_requested(self) -> None:
        """Raises Stopped on all ranks, if any has had a signal."""
        if received := max(self._mesh.world.all_gather_object(self._received)):
            raise Stopped(received[0])

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """For work that a resume can simply do again: in one process, the first signal ends it at once."""
        self._interruptible = True
        try:
            self.raise_if_requested()
            yield
        finally:
            self._interruptible = False


@contextmanager
def sweep_worker_signals() -> Iterator[None]:
    """For the whole life of a sweep's worker: forwarded signals count too, and outside the run's loop any raises."""

    def interrupt(number: int) -> None:
        raise Stopped(number)

    _counts.clear()  # a fork inherits them
    _handled.extend([FORWARDED] if FORWARDED else [])
    try:
        with on_stop_signal(interrupt):
            yield
    finally:
        for number in _handled:  # the run has saved what it can, and a late signal would only print a traceback
            signal.signal(number, signal.SIG_IGN)
