"""What is done to one tile of logits, in plain torch. `triton_kernels` has the same three functions."""

from functools import cache

import torch
from torch import Tensor

from rollgrad.head.summary import ANCHOR_FLOOR, PEAK_FLOOR, SHIFTED_FLOOR, Reduction, Slopes, Softmax, Summary
from rollgrad.records.support import unpack_bits

_BLOCK = 32


def summarise(tile: Tensor, anchor: Tensor | None, bitmap: Tensor | None, first: int, reduction: Reduction) -> Tensor:
    """The [6, rows] summary of a [rows, columns] tile whose first column is the id `first`."""
    peak, shifted = _shift(tile, None, reduction.softmax, bitmap, first, SHIFTED_FLOOR)
    mass = shifted.exp() if reduction.entropy else shifted.exp_()
    anchor_peak = anchor_mass = anchor_moment = moment = torch.zeros_like(peak)
    if reduction.entropy:
        moment = shifted.mul_(mass).sum(1)
    if anchor is not None and reduction.anchor is not None:
        anchor_peak, shifted = _shift(anchor, None, reduction.anchor, bitmap, first, ANCHOR_FLOOR)
        anchor_mass = shifted.clamp(min=SHIFTED_FLOOR).exp_().sum(1)
        anchor_moment = shifted.mul_(mass).sum(1)
    return torch.stack(Summary(peak, mass.sum(1), moment, anchor_peak, anchor_mass, anchor_moment))


def add_gradient(
    total: Tensor | None,
    tile: Tensor,
    anchor: Tensor | None,
    bitmap: Tensor | None,
    first: int,
    reduction: Reduction,
    slopes: Slopes,
) -> Tensor:
    """`total`, changed in place, plus the gradient of one reduction with respect to the tile."""
    _, shifted = _shift(tile, slopes.peak, reduction.softmax, bitmap, first, SHIFTED_FLOOR)
    factor = slopes.constant[:, None]
    if slopes.by_own is not None:
        factor = torch.addcmul(factor, shifted, slopes.by_own[:, None])
    if slopes.by_anchor is not None and anchor is not None and reduction.anchor is not None:
        _, anchor_shifted = _shift(anchor, slopes.anchor_peak, reduction.anchor, bitmap, first, ANCHOR_FLOOR)
        factor = anchor_shifted.mul_(slopes.by_anchor[:, None]).add_(factor)
    mass = shifted.exp_()
    return mass.mul_(factor) if total is None else total.addcmul_(mass, factor)


def top(tile: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest values of each row, largest first, and their columns."""
    rows, columns = tile.shape
    if columns % _BLOCK or columns < 4 * k * _BLOCK:
        values, places = tile.topk(k, dim=1)
        return values, places
    # `topk` is several times slower than `amax`, and the k largest lie in the k blocks with the largest maxima.
    blocks = tile.view(rows, -1, _BLOCK)
    best = blocks.amax(2).topk(k, dim=1, sorted=False).indices
    values, places = blocks.gather(1, best[..., None].expand(-1, -1, _BLOCK)).flatten(1).topk(k, dim=1)
    return values, best.gather(1, places // _BLOCK) * _BLOCK + places % _BLOCK


def _shift(
    tile: Tensor, peak: Tensor | None, softmax: Softmax, bitmap: Tensor | None, first: int, floor: float
) -> tuple[Tensor, Tensor]:
    """The peak, which is the tile's own unless one is given, and a fresh (tile - peak) / temperature."""
    masked = None
    if softmax.restricted and bitmap is not None:
        tile = masked = _outside(bitmap, first, tile.shape[1], tile.dtype).add_(tile)
    if peak is None:
        peak = tile.amax(1).clamp_(min=PEAK_FLOOR)
    shifted = tile - peak[:, None] if masked is None else masked.sub_(peak[:, None])
    if softmax.temperature != 1:
        shifted *= 1 / softmax.temperature
    return peak, shifted.clamp_(min=floor)


def _outside(bitmap: Tensor, first: int, columns: int, dtype: torch.dtype) -> Tensor:
    """[rows, columns] of 0 inside each row's support and -inf outside it."""
    octets = bitmap.view(torch.uint8)[:, first // 8 : -(-(first + columns) // 8)]
    table = _octet_masks(dtype, bitmap.device)
    return torch.embedding(table, octets.int()).flatten(1)[:, first % 8 : first % 8 + columns]


@cache
def _octet_masks(dtype: torch.dtype, device: torch.device) -> Tensor:
    return unpack_bits(torch.arange(256, device=device)[:, None])[:, :8].to(dtype).log()
