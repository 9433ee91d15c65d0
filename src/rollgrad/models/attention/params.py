"""A layer's attention parameters, and the signature of an attention function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Window:
    """A sliding window of `size` positions or, if `chunked`, chunked attention with chunks of `size`."""

    size: int
    chunked: bool

    def start(self, position: Any) -> Any:
        """The first position that `position`, an int or a tensor, can see. It may be negative."""
        return position - position % self.size if self.chunked else position - self.size + 1


@dataclass(frozen=True)
class AttentionParams:
    scale: float
    window: Window | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: a further logit in each softmax, with no value


# Query [tokens, heads, d], key and value [tokens, kv heads, d], to [tokens, heads, d].
Attend = Callable[[Tensor, Tensor, Tensor, AttentionParams], Tensor]
