"""Recycled CPU memory, for the large temporaries that a pass makes again for every layer.

glibc before 2.38 cannot reuse a freed block for an aligned one of the same size. Widening each weight of a 1.7B model
into memory from `malloc` grows the heap by 10 GB, and mapping it afresh takes as long as the matmul.
"""

import weakref
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

_MIN_BYTES = 2**20  # the holes that smaller ones leave are filled by activations
_free: dict[int, list[Any]] = defaultdict(list)  # arrays of bytes, by size


def recycled_like(like: Tensor, dtype: torch.dtype) -> Tensor:
    """As `torch.empty_like`, on the CPU. Its memory is used again once no tensor refers to it."""
    size = like.numel() * dtype.itemsize
    if size < _MIN_BYTES:
        return torch.empty_like(like, dtype=dtype, device="cpu")
    free = _free[size]
    try:
        buffer = free.pop()
    except IndexError:
        buffer = torch.empty(size, dtype=torch.uint8, device="cpu").numpy()
    lent = buffer[:]  # the tensor's storage holds the only reference to this view
    weakref.finalize(lent, free.append, buffer)
    return torch.from_numpy(lent).view(dtype).as_strided(like.shape, torch.empty_like(like, device="meta").stride())


def converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, for a copy that is soon dropped."""
    if tensor.dtype == dtype or not tensor.is_cpu or (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor.to(dtype)
    return recycled_like(tensor, dtype).copy_(tensor)


def release_buffers() -> None:
    _free.clear()
