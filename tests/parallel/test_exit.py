"""A rank that has done its work ends with status 0."""

import atexit
import ctypes
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from rollgrad.parallel.mesh import init_mesh
from tests.parallel.launching import torchrun


@pytest.mark.skipif(sys.platform != "linux", reason="it sets Linux's scheduling policy")
@pytest.mark.parametrize("starter", ["rollgrad", "user"])
def test_a_rank_exits_cleanly_while_gloo_still_holds_a_tensor(starter):
    done = torchrun(2, "-m", "tests.parallel.test_exit", starter)
    assert done.returncode == 0, done.stderr


def main():
    if sys.argv[1] == "user":
        dist.init_process_group("gloo")
        atexit.register(dist.destroy_process_group)
    mesh = init_mesh(torch.device("cpu"), 1, 1)
    # As on a busy machine: gloo's threads get neither the core nor the GIL unless this one blocks.
    cores = sorted(os.sched_getaffinity(0))
    for thread in (int(task.name) for task in Path("/proc/self/task").iterdir()):
        os.sched_setaffinity(thread, {cores[mesh.world.rank % len(cores)]})
        if thread != os.getpid():
            os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))
    sys.setswitchinterval(10)
    mesh.barrier()
    mesh.world.handle.allreduce([torch.ones(4)])
    ctypes.PyDLL(None).usleep(500_000)  # with the GIL held, so the thread that ran the collective waits to free it


if __name__ == "__main__":
    main()
