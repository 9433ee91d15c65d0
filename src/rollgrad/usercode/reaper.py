"""A script that ends the processes of the user's code once the trainer is gone, even by SIGKILL.

    python reaper.py MARK

It reads workers' process ids from standard input, which the trainer alone holds open. It imports nothing of rollgrad.
"""

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

import psutil

MARK_VARIABLE = "ROLLGRAD_OWNER"


def end_processes(workers: Sequence[psutil.Process], mark: str) -> None:
    """Kills workers, the processes whose environment has the mark, and all that they started.

    It takes all three: a child may leave its process group, clear its environment, or outlive its parent.
    """
    found = set(workers)
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(MARK_VARIABLE, "").startswith(mark):
                found.add(process)
    for process in list(found):
        with suppress(psutil.Error):
            found.update(process.children(recursive=True))
    for process in found:
        with suppress(psutil.Error):
            process.kill()
    for worker in workers if hasattr(os, "killpg") else ():
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(worker.pid, signal.SIGKILL)


if __name__ == "__main__":
    running: list[psutil.Process] = []
    for line in sys.stdin:
        with suppress(psutil.NoSuchProcess):
            running = [*filter(psutil.Process.is_running, running), psutil.Process(int(line))]
    end_processes([worker for worker in running if worker.is_running()], sys.argv[1])
