"""A tokens x vocabulary matrix of logits that is only ever computed a tile at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rollgrad.native.matmul import multiply, multiply_into


@dataclass(frozen=True)
class Logits:
    """softcap * tanh(scale * (hidden @ weight.T + bias) / softcap), described and not computed."""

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
        """Of the tiles, and of every sum over them."""
        return torch.promote_types(self.hidden.dtype, torch.float32)

    def tile(self, rows: slice, columns: slice, out: Tensor | None = None) -> Tensor:
        """A [rows, columns] tensor that the caller may overwrite. It is `out` where that saves making one."""
        if self.weight is None:
            given = self.hidden[rows, columns]
            tile = (given.new_empty(given.shape, dtype=self.dtype) if out is None else out).copy_(given)
        else:
            tile = product(self.hidden[rows], self.weight[columns].T, self.dtype if out is None else out.dtype, out)
        return self.finish(tile, columns)

    def finish(self, product: Tensor, columns: slice = slice(None)) -> Tensor:
        """Turns hidden @ weight[columns].T into logits, in place."""
        if self.bias is not None:
            product += self.bias[columns]
        if self.softcap is not None:
            return product.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap)
        return product if self.scale == 1 else product.mul_(self.scale)


def product(left: Tensor, right: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """left @ right, summed and returned in `dtype`: a logit of 20 rounded to bfloat16 is off by up to 0.06."""
    if _on_tensor_cores(right):
        return torch.mm(left.to(right.dtype), right, out_dtype=dtype)
    return multiply(left.to(dtype), right.to(dtype), out)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, in the precision of `total`."""
    if _on_tensor_cores(right):
        total += product(left, right, total.dtype)
    else:
        multiply_into(total, left.to(total.dtype), right.to(total.dtype))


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
