"""Blockwise 8-bit tensors in bitsandbytes' layout: a code for each element, and the largest magnitude of each block."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rollgrad.parallel import TensorShard

BLOCK = 256  # elements, which bitsandbytes' optimizer kernels fix


class Codebook:
    """Quantizes flat float32 tensors on the CPU.

    bitsandbytes' own CPU quantizer takes three times as long, and rounds all that is under 3e-5 of a block's largest
    magnitude, 0 included, to about 2e-5 of it. This one uses the whole codebook, as the CUDA kernel does.
    """

    def __init__(self, values: Tensor) -> None:
        self.values = values  # [256], ascending, at most 1 in magnitude
        # The nearest code to a float32, by its upper 16 bits.
        middles = (torch.arange(2**16, dtype=torch.int32) << 16 | 2**15).view(torch.float32)
        self._nearest = torch.bucketize(middles, (values[1:] + values[:-1]) / 2).to(torch.uint8)

    def encode(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        """The codes, and each block's largest magnitude."""
        blocks = _blocks(flat)
        absmax = blocks.abs().amax(1)
        bits = (blocks / absmax[:, None]).view(torch.int32).view(-1)[: len(flat)]
        return self._nearest.index_select(0, bits.bitwise_right_shift_(16).bitwise_and_(0xFFFF)), absmax

    def decode(self, codes: Tensor, absmax: Tensor) -> Tensor:
        return _blocks(self.values.index_select(0, codes.int())).mul_(absmax[:, None]).view(-1)[: len(codes)]


@dataclass(frozen=True, kw_only=True)
class QuantizedShard(TensorShard):
    """A shard whose `local` holds codes. Its blocks run along the flattened shard, so they depend on the layout."""

    absmax: Tensor  # [blocks]
    codebook: Codebook


def _blocks(flat: Tensor) -> Tensor:
    return (F.pad(flat, (0, -len(flat) % BLOCK)) if len(flat) % BLOCK else flat).view(-1, BLOCK)
