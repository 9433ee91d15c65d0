"""The device, the compute dtype, free memory and timing."""

import ctypes
import os
import platform
import re
import time
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from rollgrad.errors import UserError


def choose_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise UserError("model.device=cuda, but torch finds no CUDA device. Use cpu, or install a CUDA build of torch.")
    if name != "cpu" and torch.cuda.is_available():
        if (rank := int(os.environ.get("LOCAL_RANK", "-1"))) >= torch.cuda.device_count():
            raise UserError(
                "There are more ranks than GPUs on this node. Lower --nproc-per-node, or set model.device=cpu."
            )
        torch.cuda.set_device(rank)  # a negative number leaves it as it is
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    return torch.bfloat16 if name == "bfloat16" or (name == "auto" and has_bfloat16(device)) else torch.float32


def has_bfloat16(device: torch.device) -> bool:
    """Whether it multiplies bfloat16 matrices natively. Emulated, they are many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def matmul_error(device: torch.device) -> float:
    """The relative error of a float32 matmul here and now: about 2e-7, or 4e-4 where torch is set to use TF32."""
    left, right = torch.randn(2, 128, 128, generator=torch.Generator().manual_seed(0), device="cpu")
    exact = left.double() @ right.double()
    with torch.autocast(device.type, enabled=False):
        return float(((left.to(device) @ right.to(device)).cpu() - exact).norm() / exact.norm())


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    # In a container psutil reports the host's memory.
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            free = min(free, int(Path(limit).read_text()) - psutil.Process().memory_info().rss)
    return max(free, 0) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error or its cause is an OOM. On a CPU, torch raises a plain RuntimeError for one."""
    refused = isinstance(error, RuntimeError) and re.search("allocate memory|not enough memory|bad_alloc", str(error))
    if refused or isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


@cache
def reuse_freed_memory(*, sharded: bool) -> None:
    """Makes glibc keep freed blocks. By default it unmaps each large one, and the next tensor page-faults again.

    A rank of a `sharded` model keeps only small ones: FSDP frees and allocates whole layers between the activations,
    which would fragment the heap to twice the size of what it holds.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**26 if sharded else 2**31 - 1)
        libc.mallopt(mmap_threshold, 2**20 if sharded else 2**30)


def release_freed_memory() -> None:
    """Gives the heap's free pages back to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def timed(seconds: MutableMapping[str, float], key: str, device: torch.device) -> Iterator[None]:
    """Adds the block's duration, with the device's queued work, to `seconds[key]`."""
    start = time.perf_counter()
    yield
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    seconds[key] = seconds.get(key, 0.0) + time.perf_counter() - start
