"""The layers of hybrid models that mix tokens outside attention: short convolutions and linear recurrences."""

from typing import Protocol

from torch import Tensor

from rollgrad.native.scan import ScanInputs


class Recurrence(Protocol):
    """Runs those layers for one forward pass. It knows which of the pass's tokens follow which."""

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
        """A causal depthwise convolution of [tokens, channels] with a weight of [channels, width]."""

    def scan(self, inputs: ScanInputs) -> Tensor:
        """[tokens, heads, value dim]."""
