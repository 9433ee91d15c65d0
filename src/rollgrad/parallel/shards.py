"""A rank's part of a tensor that is spread over many."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor


@dataclass(frozen=True)
class TensorShard:
    local: Tensor
    offsets: tuple[int, ...]  # of `local` in the whole
    shape: tuple[int, ...]  # of the whole
    primary: bool = True  # of the ranks that hold these same numbers, one is: it counts and saves them

    @classmethod
    def whole(cls, tensor: Tensor, primary: bool = True) -> Self:
        return cls(tensor, (0,) * tensor.ndim, tuple(tensor.shape), primary)

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.local.shape, strict=True))

    def holding(self, tensor: Tensor) -> "TensorShard":
        """The same part of another tensor, such as the weight's momentum; or all of a scalar, such as its step."""
        return replace(self, local=tensor) if tensor.ndim else TensorShard.whole(tensor, self.primary)
