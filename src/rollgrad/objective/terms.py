"""The value loss and the entropy bonus."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rollgrad.objective.tokens import Tokens


@dataclass(frozen=True)
class ValueTerm:
    clip: float | None = 0.2

    def __call__(self, tokens: Tokens) -> Tensor:
        assert tokens.value is not None and tokens.old_value is not None and tokens.returns is not None
        scored, returns = tokens.returns.isfinite(), tokens.returns.nan_to_num()
        error = (tokens.value - returns).square()
        if self.clip is not None:
            # A clamp of the value itself: old + clamp(value - old) would differ from it by rounding.
            clipped = tokens.value.clamp(tokens.old_value - self.clip, tokens.old_value + self.clip)
            error = torch.maximum(error, (clipped - returns).square())
        return 0.5 * error * scored


def entropy_term(tokens: Tokens) -> Tensor:
    return -tokens.entropy
