"""Temperature, top-k, top-p and min-p: which ids they keep, and a draw from what is left."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rollgrad.head.logits import Logits, spans
from rollgrad.head.summary import SHIFTED_FLOOR
from rollgrad.head.torch_kernels import top
from rollgrad.records.support import Support, pack_bits

_BLOCK = 128
# Filters need whole rows of logits, so memory is bounded by taking this many rows at a time.
ROWS = 64


@dataclass(frozen=True)
class Sampler:
    """The filters apply in the order of the fields, each to the renormalised result of the last. All keep ties."""

    temperature: float = 1.0  # 0: greedy
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0

    @property
    def filters(self) -> bool:
        return self.temperature > 0 and (self.top_k is not None or self.top_p < 1 or self.min_p > 0)

    def draw(self, logits: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Ids, their log-probs and the bitmap of the kept ids, from [rows, vocabulary] logits, which it overwrites.

        A row's draw depends on its own float64 `uniform` alone, so not on which rows share the batch.
        """
        if self.temperature == 0:
            return logits.argmax(1), logits.amax(1) * 0, None
        shifted = self._shift(logits)
        kept = shifted >= self._lowest_kept(shifted) if self.filters else None
        mass = shifted.clamp_(min=SHIFTED_FLOOR).exp_()
        if kept is not None:
            mass *= kept
        ids, total = _invert_cdf(mass, uniform)
        logprobs = (mass.gather(1, ids)[:, 0] / total).log().float()
        return ids[:, 0], logprobs, None if kept is None else pack_bits(kept)

    @torch.no_grad()
    def support(self, logits: Logits) -> Support:
        """The ids that the filters keep, for samples whose engine did not report them."""
        parts = []
        for rows in spans(len(logits.hidden), ROWS):
            shifted = self._shift(logits.tile(rows, slice(None)))
            parts.append(Support.from_bitmap(pack_bits(shifted >= self._lowest_kept(shifted)).cpu()))
        return Support.concat(parts)

    def _shift(self, logits: Tensor) -> Tensor:
        logits -= logits.amax(1, keepdim=True)
        return logits if self.temperature == 1 else logits.div_(self.temperature)

    def _lowest_kept(self, shifted: Tensor) -> Tensor:
        """[rows, 1]: as all filters keep ties, together they come to one threshold for each row."""
        lowest = shifted.new_full((len(shifted), 1), torch.finfo(shifted.dtype).min)
        ranked = None
        if self.top_k is not None and self.top_k < shifted.shape[1]:
            ranked = top(shifted, self.top_k)[0]
            lowest = lowest.maximum(ranked[:, -1:])
        if self.top_p < 1:
            if ranked is None:
                ranked = _descending(shifted)
                running = ranked.clamp(min=SHIFTED_FLOOR).exp_().cumsum_(1)
                total = running[:, -1:]
            else:
                running = ranked.exp().cumsum_(1)
                ties_left_out = (shifted >= lowest).sum(1, keepdim=True) - ranked.shape[1]
                total = running[:, -1:] + ties_left_out * lowest.exp()
            last = torch.searchsorted(running, self.top_p * total).clamp_(max=ranked.shape[1] - 1)
            lowest = lowest.maximum(ranked.gather(1, last))
        return lowest.clamp_(min=math.log(self.min_p)) if self.min_p > 0 else lowest


def _descending(values: Tensor) -> Tensor:
    if values.device.type != "cpu":
        return values.sort(dim=1, descending=True).values
    # numpy sorts values with vector instructions, some twenty times as fast as torch, which carries indices along.
    negated = values.neg()
    np.ndarray.sort(negated.numpy(), axis=1)
    return negated.neg_()


def _invert_cdf(mass: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, 1] ids and each row's total mass. It finds a block first, so the float64 running sums stay short."""
    rows, vocabulary = mass.shape
    blocks = (F.pad(mass, (0, -vocabulary % _BLOCK)) if vocabulary % _BLOCK else mass).view(rows, -1, _BLOCK)
    block, rest, total = _locate(blocks.sum(2), uniform[:, None])
    place, _, _ = _locate(blocks.gather(1, block[..., None].expand(-1, -1, _BLOCK))[:, 0], rest)
    return (block * _BLOCK + place).clamp_(max=vocabulary - 1), total[:, 0]


def _locate(mass: Tensor, share: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The entry in which a share of a row's mass falls, how far into that entry, and the row's total."""
    running = mass.cumsum(1, dtype=torch.float64)
    total = running[:, -1:]
    point = share.clamp(0, 1 - 1e-12) * total
    # Strictly above, so that an entry with no mass is never chosen.
    place = torch.searchsorted(running, point, right=True).clamp_(max=mass.shape[1] - 1)
    width = mass.gather(1, place)
    return place, (point - running.gather(1, place) + width) / width, total
