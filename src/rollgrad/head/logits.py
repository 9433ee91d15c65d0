"""The [tokens, vocabulary] logits of an LM head, computed a tile at a time and never held whole."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rollgrad.native.matmul import addmm_, mm
from rollgrad.parallel import RankGroup


@dataclass(frozen=True)
class Logits:
    """Lazy logits: softcap * tanh(scale * (hidden @ weight.T + bias) / softcap)."""

    hidden: Tensor  # [tokens, hidden]
    weight: Tensor | None  # [vocabulary, hidden]; None when `hidden` already holds logits
    bias: Tensor | None = None  # [vocabulary]
    scale: float = 1.0
    softcap: float | None = None

    @property
    def vocabulary(self) -> int:
        return self.hidden.shape[1] if self.weight is None else self.weight.shape[0]

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the tiles, and of every sum over them."""
        return torch.promote_types(self.hidden.dtype, torch.float32)

    def first(self, count: int) -> "Logits":
        """The logits of the first `count` ids alone."""
        if self.weight is None:
            return replace(self, hidden=self.hidden[:, :count])
        return replace(self, weight=self.weight[:count], bias=None if self.bias is None else self.bias[:count])

    def tile(self, rows: slice, columns: slice, out: Tensor | None = None) -> Tensor:
        """Computes one [rows, columns] tile, which the caller may overwrite. `out` is a buffer that it may use."""
        if self.weight is None:
            source = self.hidden[rows, columns]
            tile = (source.new_empty(source.shape, dtype=self.dtype) if out is None else out).copy_(source)
        else:
            tile = _matmul(self.hidden[rows], self.weight_of(columns).T, self.dtype if out is None else out.dtype, out)
        return self.finish(tile, columns)

    def weight_of(self, columns: slice) -> Tensor:
        """The weight's rows for these ids. One that is narrower than `hidden` is widened, a tile at a time."""
        assert self.weight is not None
        if self.weight.is_cpu:  # `mm` and `addmm_` widen it, where they can without a copy
            return self.weight[columns]
        return self.weight[columns].to(torch.promote_types(self.weight.dtype, self.hidden.dtype))

    def finish(self, product: Tensor, columns: slice = slice(None)) -> Tensor:
        """Turns hidden @ weight[columns].T into logits, in place."""
        if self.bias is not None:
            product += self.bias[columns]
        if self.softcap is not None:
            return product.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap)
        return product if self.scale == 1 else product.mul_(self.scale)


@dataclass(frozen=True)
class Shard:
    """One rank's part of a vocab-parallel head: its `weight` holds the ids from `start` on.

    Ids ascend with the rank. All ranks pass the same hidden states and targets.
    """

    start: int
    vocabulary: int  # the full size
    group: RankGroup  # `Group.of` makes one from torch's process group


def _matmul(left: Tensor, right: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """left @ right, accumulated and returned in `dtype`: a logit of 20 rounded to bfloat16 is off by up to 0.06."""
    if _on_tensor_cores(right):
        return torch.mm(left.to(right.dtype), right, out_dtype=dtype)
    return mm(left.to(dtype), right, out)


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, in the precision of `total`."""
    if _on_tensor_cores(right):
        total += _matmul(left, right, total.dtype)
    else:
        addmm_(total, left.to(total.dtype), right)


def _on_tensor_cores(operand: Tensor) -> bool:
    # Not float16: a gradient tile would underflow in it.
    return operand.is_cuda and operand.dtype == torch.bfloat16


def spans(size: int, step: int) -> list[slice]:
    """Consecutive slices of at most `step` that cover `size`, evenly, so that none is left tiny and slow."""
    if size == 0:
        return []
    count = -(-size // step)
    even = min(step, -(-size // (64 * count)) * 64)
    return [slice(start, min(start + even, size)) for start in range(0, size, even)]
