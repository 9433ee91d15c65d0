"""Gives each run a process of its own, so that nothing that it does can end the sweep or reach the next run."""

import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from rollgrad.config import Config
from rollgrad.sweep.worker import SIGNALS, work

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_SIGNAL_ARRIVES_WITHIN = 0.5  # seconds


def start_method() -> str:
    """A fork spares each run the seconds of importing torch and transformers. Ask before importing them.

    A GPU's driver does not survive a fork, and an import may open it. Nor do torch's threads, once they have worked.
    """
    has_threads = "torch" in sys.modules and sys.modules["torch"].get_num_threads() > 1
    has_gpu = any(Path(driver).exists() for driver in _GPU_DRIVERS)
    return "fork" if sys.platform == "linux" and not has_gpu and not has_threads else "spawn"


@contextmanager
def noted_signals() -> Iterator[list[int]]:
    """A list to which Ctrl-C and SIGTERM add their numbers."""
    received: list[int] = []
    numbers = SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def train_apart(config: Config, method: str, signals: list[int]) -> str:
    """Waits for the run's process to end, and returns why it did, for use if the run is then unfinished."""
    if method == "fork":
        import_module("rollgrad.run.loop")  # once, for all the forks
    if signals:
        return "stopped"
    context: Any = multiprocessing.get_context(method)
    reasons, their_reasons = context.Pipe(duplex=False)
    echoes, their_echoes = socket.socketpair()
    with reasons, their_reasons, echoes, their_echoes:
        process = context.Process(target=work, args=(config, their_reasons, their_echoes))
        process.start()
        echoes.setblocking(False)
        _watch(process, signals, echoes)
        return reasons.recv() if reasons.poll() else _describe_exit(process.exitcode)


def _watch(process: Any, signals: list[int], echoes: socket.socket) -> None:
    """Passes on only the signals that the run did not get itself, since a second one stops it without saving.

    A terminal or a scheduler signals both of us, and `kill` only the sweep. The run echoes each one that it gets.
    """
    handled = echoed = 0
    while process.exitcode is None:
        wait([process.sentinel], 0.1)
        if handled < len(signals):
            wait([process.sentinel], _SIGNAL_ARRIVES_WITHIN)
            with suppress(BlockingIOError):
                echoed += sum(number in SIGNALS for number in echoes.recv(2**16))
            if echoed <= handled and process.exitcode is None:
                os.kill(process.pid, signals[handled])
            handled += 1


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"its process exited early, with status {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"its process was killed by {name}" + ", which often means too little memory" * (name == "SIGKILL")
