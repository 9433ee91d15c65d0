"""Turns Ctrl-C and SIGTERM into a request to stop after the current step."""

import os
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # it imports torch, which a sweep must not do before it has checked its arguments
    from rollgrad.parallel import Mesh

# A sweep forwards each stop signal to its run as this one. Windows lacks it, and sends Ctrl-C to both anyway.
FORWARDED = getattr(signal, "SIGUSR2", None)

_handled = [signal.SIGINT, signal.SIGTERM]
_counts = Counter[bool]()  # of the signals so far, by whether they were forwarded


class Stopped(KeyboardInterrupt):
    """A run ended early because of a signal."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


@contextmanager
def on_stop_signal(handler: Callable[[int], None]) -> Iterator[None]:
    """Calls `handler` with the number of each Ctrl-C or SIGTERM. Outside the main thread it does nothing."""

    def handle(number: int, frame: FrameType | None) -> None:
        # A terminal or a scheduler signals both a sweep and its run. Such a signal arrives twice, and counts once.
        forwarded = number == FORWARDED
        _counts[forwarded] += 1
        if _counts[forwarded] > _counts[not forwarded]:
            handler(signal.SIGTERM if forwarded else number)

    in_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handle) for number in _handled if in_main_thread}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


@contextmanager
def stop_requests(mesh: "Mesh") -> Iterator[list[int]]:
    """Yields a list to which a stop signal adds its number. A second signal interrupts at once."""
    received: list[int] = []

    def note(number: int) -> None:
        # One rank must not leave the others on its own. torchrun ends them all if they take too long.
        if received and mesh.world.size == 1:
            raise KeyboardInterrupt
        received.append(number)
        if mesh.is_rank_zero and len(received) == 1:
            # Not through Python's buffered streams, which the interrupted code may be in the middle of.
            again = b" Interrupt again to stop now." * (mesh.world.size == 1)
            os.write(2, b"\nStopping after this step." + again + b"\n")

    with on_stop_signal(note):
        yield received


@contextmanager
def sweep_worker_signals() -> Iterator[None]:
    """For the whole life of a sweep's worker: forwarded signals count too, and outside `stop_requests` any raises."""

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
