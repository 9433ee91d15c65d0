"""Sampling with temperature, top-k, top-p and min-p, also from a vocab-parallel head."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rollgrad.head.logits import Logits, Shard, spans
from rollgrad.head.softmax import SHIFTED_FLOOR
from rollgrad.head.torch_kernels import topk
from rollgrad.parallel import RankGroup
from rollgrad.records.support import Support, pack_bits

_BLOCK = 128
# Filters need whole rows of logits, so memory is bounded by taking this many rows at a time.
MAX_ROWS = 64


@dataclass(frozen=True)
class Sampler:
    """Sampling parameters. Filters apply in this order, each to the renormalised result of the last, and keep ties."""

    temperature: float = 1.0  # 0: greedy
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0

    @property
    def filters(self) -> bool:
        return self.temperature > 0 and (self.top_k is not None or self.top_p < 1 or self.min_p > 0)

    def draw(self, logits: Tensor, uniform: Tensor, shard: Shard | None = None) -> tuple[Tensor, Tensor, Tensor | None]:
        """Samples from [rows, vocabulary] logits, overwriting them. Returns ids, log-probs and a bitmap of kept ids.

        A row's draw depends on its own float64 `uniform` alone, so not on the batch or the ranks. The bitmap has only
        the shard's own ids.
        """
        shard = shard or Shard(0, logits.shape[1], RankGroup())
        if self.temperature == 0:
            maxima, ids = (shard.group.all_gather(x) for x in (logits.amax(1), logits.argmax(1) + shard.start))
            return ids.gather(0, maxima.argmax(0)[None])[0], maxima.amax(0) * 0, None
        shifted, kept = self._filter(logits, shard)
        weights = shifted.clamp_(min=SHIFTED_FLOOR).exp_()
        ids, probabilities = _inverse_cdf(weights if kept is None else weights.mul_(kept), uniform, shard)
        return ids, probabilities.log().float(), None if kept is None else _bitmap(kept, shard)

    @torch.no_grad()
    def support(self, logits: Logits, shard: Shard | None = None) -> Support:
        """The ids that the filters keep, for samples whose engine did not report them."""
        shard, parts = shard or Shard(0, logits.vocabulary, RankGroup()), []
        for rows in spans(len(logits.hidden), MAX_ROWS):
            shifted, kept = self._filter(logits.tile(rows, slice(None)), shard)
            parts.append(Support.from_bitmap(_bitmap(shifted.isfinite() if kept is None else kept, shard).cpu()))
        return Support.union(shard.group.all_gather_object(Support.concat(parts)))

    def _filter(self, logits: Tensor, shard: Shard) -> tuple[Tensor, Tensor | None]:
        logits -= shard.group.all_gather(logits.amax(1, keepdim=True)).amax(0)
        shifted = logits if self.temperature == 1 else logits.div_(self.temperature)
        if not self.filters:
            return shifted, None
        top_k = self.top_k if self.top_k is not None and self.top_k < shard.vocabulary else None
        return shifted, shifted >= _threshold(shifted, top_k, self.top_p, self.min_p, shard.group)


def _bitmap(kept: Tensor, shard: Shard) -> Tensor:
    return pack_bits(F.pad(kept, (shard.start, 0)) if shard.start else kept)


def _inverse_cdf(weights: Tensor, uniform: Tensor, shard: Shard) -> tuple[Tensor, Tensor]:
    """Inverse-CDF sampling: ids and their probabilities. Finding a rank, a block, then an id keeps cumsums short."""
    (rows, columns), ranks = weights.shape, shard.group
    blocks = (F.pad(weights, (0, -columns % _BLOCK)) if columns % _BLOCK else weights).view(rows, -1, _BLOCK)
    by_block = blocks.sum(2).double()
    by_rank = ranks.all_gather(by_block.sum(1)).T.contiguous()
    rank, rest = _search_cdf(by_rank, uniform[:, None])
    block, rest = _search_cdf(by_block, rest)
    index, _ = _search_cdf(blocks.gather(1, block[..., None].expand(-1, -1, _BLOCK))[:, 0], rest)
    column = (block * _BLOCK + index).clamp_(max=columns - 1)
    found = torch.cat([(column + shard.start).double(), weights.gather(1, column).double()], dim=1)
    ids, chosen = ranks.all_reduce_(found.where(rank == ranks.rank, 0)).T
    return ids.long(), chosen / by_rank.sum(1)


def _search_cdf(weights: Tensor, quantile: Tensor) -> tuple[Tensor, Tensor]:
    """The index at which each row's CDF reaches `quantile`, and the quantile within that entry."""
    cumsum = weights.cumsum(1, dtype=torch.float64)
    point = quantile.clamp(0, 1 - 1e-12) * cumsum[:, -1:]
    # Strictly above, so that an entry with no probability is never chosen.
    index = torch.searchsorted(cumsum, point, right=True).clamp_(max=weights.shape[1] - 1)
    width = weights.gather(1, index)
    return index, (point - cumsum.gather(1, index) + width) / width


def _threshold(shifted: Tensor, top_k: int | None, top_p: float, min_p: float, ranks: RankGroup) -> Tensor:
    """The smallest logit that each row keeps, [rows, 1]. As all three filters keep ties, one threshold does for all.

    `shifted` is this rank's columns of (logits - max) / temperature.
    """
    threshold = shifted.new_full((len(shifted), 1), torch.finfo(shifted.dtype).min)
    if top_k is not None:
        descending = topk(shifted, min(top_k, shifted.shape[1]))[0]
        if descending.shape[1] < top_k:
            descending = F.pad(descending, (0, top_k - descending.shape[1]), value=-math.inf)
        if ranks.size > 1:
            descending = torch.cat(list(ranks.all_gather(descending)), dim=1).topk(top_k).values
        threshold = threshold.maximum(descending[:, -1:])
        if top_p < 1:
            cumsum = descending.exp().cumsum_(1)
            ties_left_out = ranks.all_reduce_((shifted >= threshold).sum(1, keepdim=True)) - top_k
            wanted = top_p * (cumsum[:, -1:] + ties_left_out * threshold.exp())
            threshold = threshold.maximum(_cutoff(descending, cumsum, wanted))
    elif top_p < 1:
        descending = _sort_descending(shifted)
        cumsum = descending.clamp(min=SHIFTED_FLOOR).exp_().cumsum_(1)
        wanted = top_p * ranks.all_reduce_(cumsum[:, -1:].clone())
        found = _cutoff(descending, cumsum, wanted) if ranks.size == 1 else _select(descending, cumsum, wanted, ranks)
        threshold = threshold.maximum(found)
    return threshold.clamp_(min=math.log(min_p)) if min_p > 0 else threshold


def _cutoff(descending: Tensor, cumsum: Tensor, wanted: Tensor) -> Tensor:
    """The logit at which the cumulative sum first reaches `wanted`."""
    return descending.gather(1, torch.searchsorted(cumsum, wanted).clamp_(max=descending.shape[1] - 1))


def _select(descending: Tensor, cumsum: Tensor, wanted: Tensor, ranks: RankGroup) -> Tensor:
    """`_cutoff` over all ranks' columns, by radix select on 32 bits, four at a time. No logit leaves its rank."""
    # Non-negative floats have the same order as their bits.
    keys = descending.abs().float().view(torch.int32).long()
    cumsum = F.pad(cumsum, (1, 0))
    bits, digits = keys.new_zeros(len(keys), 1), torch.arange(1, 16, device=keys.device)
    for shift in range(28, -1, -4):
        sum_above = ranks.all_reduce_(cumsum.gather(1, torch.searchsorted(keys, bits + (digits << shift))))
        bits += (sum_above < wanted).sum(1, keepdim=True) << shift
    return -bits.clamp_(max=0x7F800000).int().view(torch.float32)


def _sort_descending(values: Tensor) -> Tensor:
    if values.device.type != "cpu":
        return values.sort(dim=1, descending=True).values
    # numpy sorts values with vector instructions, many times as fast as torch, which carries indices along.
    negated = values.neg()
    np.ndarray.sort(negated.numpy(), axis=1)
    return negated.neg_()
