"""A script that runs a command, and ends it with all its children once the trainer is gone, even by SIGKILL.

    python watchdog.py TRAINER_PID COMMAND...

It must lead a process group of its own. It watches its parent's id: PR_SET_PDEATHSIG is for Linux alone, follows a
thread and misses grandchildren, and a pipe stays open in the trainer's forks.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

_GRACE_SECONDS = 3


def watch(trainer: int, command: list[str]) -> None:
    stops: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stops.append(number))
    try:
        server = subprocess.Popen(command)
        while server.poll() is None and not stops and os.getppid() == trainer:
            time.sleep(0.1)
        if server.returncode is not None:
            print(f"\nThe server ended with status {server.returncode}.", flush=True)
        os.killpg(os.getpid(), signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            server.wait(_GRACE_SECONDS)
    except OSError as error:
        print(error, flush=True)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    watch(int(sys.argv[1]), sys.argv[2:])
