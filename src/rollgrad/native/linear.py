"""A linear layer for decoding on a CPU. It reads the weight where and as it is stored, so sampling needs no copy.

A BLAS would first repack the whole weight in float32, on every call, at the cost of multiplying some 30 rows.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from rollgrad.native.library import accepts, call

_FORMATS = (torch.float32, torch.bfloat16, torch.float16, torch.uint8)  # in the order of linear.cpp
_QUANT_BLOCK = 64
_NONE = torch.empty(0)


@dataclass(frozen=True)
class StreamingLinear:
    """x @ weight.T in float32, with no gradient. A row's result does not depend on the other rows."""

    weight: Tensor  # [outputs, inputs]; in 4 bits, two to a byte
    outputs: int
    inputs: int
    scales: Tensor = _NONE  # in 4 bits: one for each block of weights
    code: Tensor = _NONE  # in 4 bits: the 16 levels
    down: Tensor = _NONE  # of an adapter: [rank, inputs]
    up: Tensor = _NONE  # of an adapter: [outputs, rank]

    @classmethod
    def of(cls, weight: Tensor) -> Self | None:
        """None for a weight that the kernel cannot read."""
        is_plain = type(weight) in (Tensor, torch.nn.Parameter) and weight.dtype in _FORMATS[:3]
        return cls(weight, *weight.shape) if is_plain and _is_readable(weight) else None

    @classmethod
    def of_4bit(cls, packed: Tensor, shape: torch.Size, scales: Tensor, code: Tensor, block: int) -> Self | None:
        if block != _QUANT_BLOCK or shape[1] % block or not accepts(scales, code) or not _is_readable(packed):
            return None
        return cls(packed.view(torch.uint8), shape[0], shape[1], scales.contiguous(), code.contiguous())

    def with_adapter(self, down: Tensor, up: Tensor) -> Self | None:
        """The layer whose weight is greater by `up @ down`. None if the kernel cannot take those."""
        if not accepts(down, up) or (down.shape[1], *up.shape) != (self.inputs, self.outputs, len(down)):
            return None
        return replace(self, down=down.contiguous(), up=up.contiguous())

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.inputs:
            raise RuntimeError(f"rows of {x.shape[-1]} cannot be multiplied by a weight that takes {self.inputs}")
        x = x.float().contiguous()
        out = x.new_empty((*x.shape[:-1], self.outputs))
        if out.numel():
            sizes = (_FORMATS.index(self.weight.dtype), x.numel() // self.inputs, self.outputs, self.inputs)
            call("linear", (x, self.weight, self.scales, self.code, self.down, self.up, out), *sizes, len(self.down))
        return out


def _is_readable(weight: Tensor) -> bool:
    return weight.is_cpu and weight.is_contiguous() and weight.numel() > 0 and accepts()
