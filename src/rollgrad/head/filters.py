"""Top-k, top-p and min-p. As all three keep ties, together they come to one threshold for each row of logits."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rollgrad.head.summary import SHIFTED_FLOOR
from rollgrad.head.torch_kernels import top
from rollgrad.parallel import RankGroup


def lowest_kept(shifted: Tensor, top_k: int | None, top_p: float, min_p: float, ranks: RankGroup) -> Tensor:
    """[rows, 1], from this rank's columns of tempered logits whose largest is 0."""
    lowest = shifted.new_full((len(shifted), 1), torch.finfo(shifted.dtype).min)
    if top_k is not None:
        ranked = top(shifted, min(top_k, shifted.shape[1]))[0]
        if ranked.shape[1] < top_k:
            ranked = F.pad(ranked, (0, top_k - ranked.shape[1]), value=-math.inf)
        if ranks.size > 1:
            ranked = torch.cat(list(ranks.all_gather(ranked)), dim=1).topk(top_k).values
        lowest = lowest.maximum(ranked[:, -1:])
        if top_p < 1:
            running = ranked.exp().cumsum_(1)
            ties_left_out = ranks.all_reduce_((shifted >= lowest).sum(1, keepdim=True)) - top_k
            lowest = lowest.maximum(
                _reaching(ranked, running, top_p * (running[:, -1:] + ties_left_out * lowest.exp()))
            )
    elif top_p < 1:
        ranked = _descending(shifted)
        running = ranked.clamp(min=SHIFTED_FLOOR).exp_().cumsum_(1)
        wanted = top_p * ranks.all_reduce_(running[:, -1:].clone())
        found = _reaching(ranked, running, wanted) if ranks.size == 1 else _search(ranked, running, wanted, ranks)
        lowest = lowest.maximum(found)
    return lowest.clamp_(min=math.log(min_p)) if min_p > 0 else lowest


def _reaching(ranked: Tensor, running: Tensor, wanted: Tensor) -> Tensor:
    """The logit at which the running mass first reaches `wanted`."""
    return ranked.gather(1, torch.searchsorted(running, wanted).clamp_(max=ranked.shape[1] - 1))


def _search(ranked: Tensor, running: Tensor, wanted: Tensor, ranks: RankGroup) -> Tensor:
    """The same over all ranks' columns, by fixing that logit's 32 bits four at a time: no logit leaves its rank."""
    # Non-negative floats have the same order as their bits.
    depths = ranked.abs().float().view(torch.int32).long()
    running = F.pad(running, (1, 0))
    bits, digits = depths.new_zeros(len(depths), 1), torch.arange(1, 16, device=depths.device)
    for shift in range(28, -1, -4):
        mass_above = ranks.all_reduce_(running.gather(1, torch.searchsorted(depths, bits + (digits << shift))))
        bits += (mass_above < wanted).sum(1, keepdim=True) << shift
    return -bits.clamp_(max=0x7F800000).int().view(torch.float32)


def _descending(values: Tensor) -> Tensor:
    if values.device.type != "cpu":
        return values.sort(dim=1, descending=True).values
    # numpy sorts values with vector instructions, many times as fast as torch, which carries indices along.
    negated = values.neg()
    np.ndarray.sort(negated.numpy(), axis=1)
    return negated.neg_()
