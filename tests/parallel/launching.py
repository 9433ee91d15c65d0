"""Starts ranks under torchrun, on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def torchrun(ranks, *arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        ranks,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        port,
    ]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    with subprocess.Popen(
        [sys.executable, *map(str, (*launcher, *arguments))],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            output = process.communicate(timeout=600)
        except subprocess.TimeoutExpired:
            process.terminate()  # torchrun then ends its ranks
            output = process.communicate()
    return subprocess.CompletedProcess(process.args, process.returncode, *output)


def run_checks(ranks, module, folder, checks):
    """The failures, by check. A failure leaves the ranks out of step, so the checks after it get a new launch."""
    failures, left = {}, list(checks)
    while left:
        done = torchrun(ranks, "-m", module, folder, *left)
        left = [check for check in left if f"passed {check}" not in done.stdout.splitlines()]
        if left or done.returncode:
            failures[left.pop(0) if left else checks[-1]] = done.stdout + done.stderr
    return failures
