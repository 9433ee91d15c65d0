"""Trains each run in a worker process of its own, so that a crash cannot end the sweep or affect the next run."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from rollgrad.config import Config
from rollgrad.errors import UserCodeError, UserError, first_line, format_error, printable
from rollgrad.run.signals import FORWARDED, sweep_worker_signals

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_MAX_REASON = 500  # characters, so that it fits in the pipe, which is read only after the worker has exited


def start_method() -> str:
    """Chooses fork or spawn. A fork saves each run the import of torch and transformers; call this before that import.

    A GPU's driver does not survive a fork, and an import may open it. Nor do torch's threads, once they have worked.
    """
    has_threads = "torch" in sys.modules and sys.modules["torch"].get_num_threads() > 1
    has_gpu = any(Path(driver).exists() for driver in _GPU_DRIVERS)
    return "fork" if sys.platform == "linux" and not has_gpu and not has_threads else "spawn"


def train_in_worker(config: Config, method: str, signals: list[int]) -> str:
    """Trains one run, forwarding the sweep's `signals` as they come. Returns why it ended, in case it is unfinished."""
    if method == "fork":
        import_module("rollgrad.run.loop")  # once, for all the forks
    if signals:
        return "stopped"
    context: Any = multiprocessing.get_context(method)
    receiver, sender = context.Pipe(duplex=False)
    with receiver, sender:
        process, forwarded = context.Process(target=_worker_main, args=(config, sender)), 0
        process.start()
        while process.exitcode is None:
            if FORWARDED and forwarded < len(signals):
                os.kill(process.pid, FORWARDED)
                forwarded += 1
            process.join(0.1)
        return receiver.recv() if receiver.poll() else _describe_exit(process.exitcode)


def _worker_main(config: Config, reasons: Connection) -> None:
    try:
        with sweep_worker_signals():
            threading.Thread(target=_stop_with_parent, daemon=True).start()
            gc.freeze()  # or a fork's first collection would copy every page that it shares with the sweep
            os.environ.setdefault("WANDB_RUN_GROUP", Path(config.out).parent.name)
            from rollgrad.run.loop import run

            run(config, show_progress=True)
    except KeyboardInterrupt as stop:
        reasons.send(f"stopped by {str(stop) or 'a signal'}")
    except (Exception, SystemExit) as error:
        expected = isinstance(error, UserError | UserCodeError | FloatingPointError | OSError)
        reason = str(error) if expected else f"{type(error).__name__}: {first_line(error)}"
        reasons.send(" ".join(reason.split())[:_MAX_REASON])
        print(printable(format_error(error)), file=sys.stderr, flush=True)


def _stop_with_parent() -> None:
    if sweep := multiprocessing.parent_process():
        sweep.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"its process exited early, with status {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"its process was killed by {name}" + ", which often means too little memory" * (name == "SIGKILL")
