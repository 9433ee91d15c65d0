"""What the tests of advice share: two ranks without torchrun, and a limit on memory."""

import multiprocessing
import os
import sys
import weakref
from contextlib import contextmanager

import pytest
import torch

from rollgrad.parallel import init_mesh


def on_two_ranks(work, folder):
    """Forks, which saves each rank the seconds that importing takes. A rank that fails prints its traceback."""
    if sys.platform != "linux":
        pytest.skip("needs fork")

    def rank(number):
        os.environ |= {"WORLD_SIZE": "2", "RANK": str(number), "GLOO_SOCKET_IFNAME": "lo"}
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=number, world_size=2)
        init_mesh.cache_clear()  # the fork has the mesh of one process
        work()

    processes = [multiprocessing.get_context("fork").Process(target=rank, args=(number,)) for number in (0, 1)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(300)
        process.kill()
    assert [process.exitcode for process in processes] == [0, 0]


@contextmanager
def memory_for(elements):
    """Runs out of memory once autograd holds more than this many elements of activations."""
    held = 0

    class Saved:
        def __init__(self, tensor):
            nonlocal held
            self.tensor = tensor.detach()
            size = (
                0 if isinstance(tensor._base if tensor._is_view() else tensor, torch.nn.Parameter) else tensor.numel()
            )
            if held + size > elements:
                raise torch.OutOfMemoryError("out of memory")
            held += size
            weakref.finalize(self, release, size)

    def release(size):
        nonlocal held
        held -= size

    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        yield
