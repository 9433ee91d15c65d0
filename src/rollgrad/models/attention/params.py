"""What a layer asks of attention, and the form of a function that computes it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Window:
    """A layer that looks back `size` positions, or to the start of its chunk of `size`."""

    size: int
    chunked: bool

    def start(self, position: Any) -> Any:
        """The first position that `position`, an int or a tensor, can see. It may be negative."""
        return position - position % self.size if self.chunked else position - self.size + 1


@dataclass(frozen=True)
class AttentionParams:
    """How one layer turns queries and keys into weights."""

    scale: float
    window: Window | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: a further logit in each softmax, whose weight goes nowhere


# Query [rows, heads, d], key and value [rows, kv heads, d], to [rows, heads, d].
Attend = Callable[[Tensor, Tensor, Tensor, AttentionParams], Tensor]
