"""The device under test: its clock, its memory and how fast it multiplies matrices."""

import platform
import resource
import sys
import time

import psutil
import torch

from benchmarks.records import Machine
from rollgrad.native.matmul import mm

CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"
DTYPE_NAME = "bfloat16" if CUDA else "float32"
DTYPE = getattr(torch, DTYPE_NAME)


def now() -> float:
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def used_bytes() -> int:
    return torch.cuda.memory_allocated() if CUDA else psutil.Process().memory_info().rss


def peak_bytes() -> int:
    """Since the process began: the allocator's peak on CUDA, the peak resident size on CPU."""
    if CUDA:
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def describe() -> Machine:
    name = torch.cuda.get_device_name() if CUDA else f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    free_bytes = torch.cuda.mem_get_info()[0] if CUDA else psutil.virtual_memory().available
    return Machine(name, CUDA, DTYPE_NAME, str(torch.__version__), free_bytes, _matmul_rate(8192 if CUDA else 2048))


def _matmul_rate(size: int) -> float:
    """The best of many products, by torch and by rollgrad's own kernel, because a limit must not be lowered."""
    left, right, out = torch.randn(3, size, size, device=DEVICE, dtype=DTYPE)
    seconds = []
    for product in [torch.mm, mm] * 20:
        start = now()
        product(left, right, out=out)
        seconds.append(now() - start)
    return 2 * size**3 / min(seconds)
