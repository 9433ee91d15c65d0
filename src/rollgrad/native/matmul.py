"""CPU matmuls for AMD processors, where torch's large ones are slow.

There MKL leaves AVX-512 unused, and with AVX2 reaches about 80% of the peak. oneDNN keeps about a megabyte for each
shape that it has met, and every micro-batch has another number of tokens.

The kernel is one level of Strassen's algorithm. An element's rounding error is relative to the largest numbers in its
own row and column of the operands, but its last bits depend on the neighbouring rows and columns too.
"""

from functools import cache

import torch
from torch import Tensor

from rollgrad.native.buffers import converted
from rollgrad.native.library import accepts, call, library

_MIN_SIZE = 64  # of any dimension: below it, packing the operands costs more than is gained


@cache
def beats_torch() -> bool:
    """Decided by the processor and not by a timing, so that a resumed run rounds as its first part did."""
    is_candidate = torch.backends.mkl.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_candidate and library() is not None and bool(call("is_amd_with_fma", ()))


def mm(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """As `torch.mm`, but `right` may be narrower than `left`."""
    if _can_run(left, right, out):
        return _matmul(left, right, left.new_empty(len(left), right.shape[1]) if out is None else out, add=False)
    return torch.mm(left, converted(right, left.dtype), out=out)


def addmm_(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """As `total.addmm_`, but `right` may be narrower than `left`."""
    if _can_run(left, right, total):
        return _matmul(left, right, total, add=True)
    return total.addmm_(left, converted(right, left.dtype))


def _can_run(left: Tensor, right: Tensor, out: Tensor | None) -> bool:
    tensors = (left, right) if out is None else (left, right, out)
    if not left.is_cpu or min(*left.shape, *right.shape) < _MIN_SIZE or not beats_torch():
        return False
    if not accepts(left, left if out is None else out) or not accepts(right, dtypes=(torch.float32, torch.bfloat16)):
        return False
    needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    (rows, depth), columns = left.shape, right.shape[1]
    fits = out is None or (out.shape == (rows, columns) and out.stride(1) == 1 and out.stride(0) >= columns)
    return fits and depth == len(right) and not needs_grad and not torch.is_autocast_enabled("cpu")


def _matmul(left: Tensor, right: Tensor, out: Tensor, *, add: bool) -> Tensor:
    sizes = (*out.shape, len(right), *left.stride(), *right.stride(), out.stride(0))
    call("matmul", (left, right, out), *sizes, int(add), int(right.dtype == torch.bfloat16))
    return out
