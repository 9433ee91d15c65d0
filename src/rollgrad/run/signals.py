"""Turns Ctrl-C and SIGTERM into a request to stop after the current step."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from rollgrad.parallel import Mesh

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stopped(KeyboardInterrupt):
    """A run ended early because of a signal, with its checkpoint saved."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


@contextmanager
def stop_requests(mesh: Mesh) -> Iterator[list[int]]:
    """A list to which a signal adds its number. A second one interrupts at once."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def note(number: int, frame: FrameType | None) -> None:
        # One rank must not leave the others on its own. torchrun ends them all if they take too long.
        if received and mesh.world.size == 1:
            raise KeyboardInterrupt
        received.append(number)
        if mesh.is_rank_zero and len(received) == 1:
            # Not through Python's buffered streams, which the interrupted code may be in the middle of.
            os.write(
                2, b"\nStopping after this step." + b" Interrupt again to stop now." * (mesh.world.size == 1) + b"\n"
            )

    before = [signal.signal(number, note) for number in _SIGNALS]
    try:
        yield received
    finally:
        for number, handler in zip(_SIGNALS, before, strict=True):
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
