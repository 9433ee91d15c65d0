"""Chooses the kernels and the tile size for a device."""

import logging
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch

from rollgrad import native
from rollgrad.errors import first_line
from rollgrad.fast_paths import is_enabled, used
from rollgrad.head import native_kernels, torch_kernels
from rollgrad.head.softmax import Reduction, Softmax, SoftmaxState, Tile, Workspace
from rollgrad.records.support import pack_bits

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backend:
    kernels: ModuleType  # with `reduce_tile`, `add_gradient` and `topk`
    rows: int
    columns: int


def backend_for(device: torch.device, dtype: torch.dtype) -> Backend:
    if device.type == "cpu":
        kernels: ModuleType = native_kernels if dtype == torch.float32 and native.accepts() else torch_kernels
        # Large enough for full-rate matmuls, small enough for a tile and its temporaries to stay in the cache.
        return Backend(kernels, rows=1024, columns=1024)
    usable = device.type == "cuda" and dtype == torch.float32 and is_enabled("triton") and find_spec("triton")
    kernels = probe_triton(device) if usable else torch_kernels
    if kernels is not torch_kernels:
        used.add("triton")
    # A guess: tiles of 64 MB keep a GPU busy for much longer than their launches take.
    return Backend(kernels, rows=2048, columns=8192)


@cache
def probe_triton(device: torch.device) -> ModuleType:
    """The Triton kernels if they run on this device and match torch's, and else the torch kernels."""
    try:
        kernels = import_module("rollgrad.head.triton_kernels")
        torch.testing.assert_close(
            _run_kernels(kernels, device), _run_kernels(torch_kernels, device), rtol=1e-4, atol=1e-4
        )
    except Exception as error:
        log.warning("The Triton kernels failed their check (%s). The head uses plain torch.", first_line(error))
        return torch_kernels
    return kernels


def _run_kernels(kernels: ModuleType, device: torch.device) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    logits, anchor, noise = (3 * torch.randn(3, 5, 200, generator=generator)).to(device)
    tile = Tile(logits, anchor, pack_bits(noise > 0), 0, Workspace(logits.dtype, device))
    reduction = Reduction(Softmax(0.7, True), entropy=True, anchor=Softmax(1.0, False))
    state = kernels.reduce_tile(tile, reduction)
    coefs = SoftmaxState(*state).grad_coefs(0.7, noise[:, 0], noise[:, 1], noise[:, 2])
    return [state, kernels.add_gradient(None, tile, reduction, coefs), *kernels.topk(logits, 3)]
