"""What happens in one run's process."""

import gc
import multiprocessing
import os
import signal
import socket
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from types import FrameType

from rollgrad.config import Config
from rollgrad.errors import UserCodeError, UserError, first_line, printable

SIGNALS = (signal.SIGINT, signal.SIGTERM)
_LONGEST_REASON = 500  # so that it fits in the pipe, which is read only after this process has ended


def work(config: Config, reasons: Connection, echoes: socket.socket) -> None:
    try:
        _listen(echoes)
        gc.freeze()  # or a fork's first collection would copy every page that it shares with the sweep
        os.environ.setdefault("WANDB_RUN_GROUP", Path(config.out).parent.name)
        from rollgrad.run.loop import run

        run(config, show_progress=True)
    except KeyboardInterrupt as stop:
        reasons.send(f"stopped by {str(stop) or 'a signal'}")
    except (Exception, SystemExit) as error:
        reason, details = _explain(error)
        reasons.send(" ".join(reason.split())[:_LONGEST_REASON])
        print(printable(details), file=sys.stderr, flush=True)
    finally:
        for number in SIGNALS:  # it has saved what it can, and a late one would only print a traceback
            signal.signal(number, signal.SIG_IGN)


def _listen(echoes: socket.socket) -> None:
    def interrupt(number: int, frame: FrameType | None) -> None:
        raise KeyboardInterrupt(signal.Signals(number).name)

    def stop_with_the_sweep() -> None:
        if sweep := multiprocessing.parent_process():
            sweep.join()
            os.kill(os.getpid(), signal.SIGTERM)

    for number in SIGNALS:
        signal.signal(number, interrupt)
    echoes.setblocking(False)
    signal.set_wakeup_fd(echoes.fileno(), warn_on_full_buffer=False)
    if sys.platform != "win32":  # a reward's own forks must not echo their signals
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    threading.Thread(target=stop_with_the_sweep, daemon=True).start()


def _explain(error: BaseException) -> tuple[str, str]:
    """For the summary and for the terminal. Only the user's own code, and our bugs, get a traceback."""
    if isinstance(error, UserError | FloatingPointError | OSError):
        return str(error), f"Error: {error}"
    if isinstance(error, UserCodeError) and error.__cause__:
        return str(error), "".join(traceback.format_exception(error.__cause__)) + f"\nError: {error}"
    return f"{type(error).__name__}: {first_line(error)}", "".join(traceback.format_exception(error))
