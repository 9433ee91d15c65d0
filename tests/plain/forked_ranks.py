"""Ranks without torchrun."""

import multiprocessing
import os
import sys
from importlib import import_module

import pytest
import torch


def on_two_ranks(work, folder):
    on_ranks(2, work, folder)


def on_ranks(count, work, folder):
    """Forks, which saves each rank the seconds that importing takes. A rank that fails prints its traceback."""
    if sys.platform != "linux":
        pytest.skip("needs fork")

    def rank(number):
        os.environ |= {"WORLD_SIZE": str(count), "RANK": str(number), "GLOO_SOCKET_IFNAME": "lo"}
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=number, world_size=count)
        import_module("rollgrad.parallel").init_mesh.cache_clear()  # the fork has the mesh of one process
        work()

    processes = [multiprocessing.get_context("fork").Process(target=rank, args=(number,)) for number in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(300)
        process.kill()
    assert [process.exitcode for process in processes] == [0] * count
