"""What is done to one tile of logits, in plain torch. `triton_kernels` has the same three functions."""

from functools import cache

import torch
from torch import Tensor

from rollgrad.head.summary import ANCHOR_FLOOR, PEAK_FLOOR, SHIFTED_FLOOR, Reduction, Slopes, Softmax, Summary, Tile
from rollgrad.records.support import unpack_bits

_BLOCK = 32


def summarise(tile: Tile, reduction: Reduction) -> Tensor:
    """Its [6, rows] summary."""
    peak, shifted = _shift(tile, None, reduction.softmax, of_anchor=False)
    mass = torch.exp(shifted, out=tile.scratch("mass", *shifted.shape)) if reduction.entropy else shifted.exp_()
    anchor_peak = anchor_mass = anchor_moment = moment = torch.zeros_like(peak)
    if reduction.entropy:
        moment = shifted.mul_(mass).sum(1)
    if tile.anchor is not None and reduction.anchor is not None:
        anchor_peak, anchor_shifted = _shift(tile, None, reduction.anchor, of_anchor=True)
        anchor_moment = torch.mul(anchor_shifted, mass, out=shifted).sum(1)
        anchor_mass = anchor_shifted.clamp_(min=SHIFTED_FLOOR).exp_().sum(1)
    return torch.stack(Summary(peak, mass.sum(1), moment, anchor_peak, anchor_mass, anchor_moment))


def add_gradient(total: Tensor | None, tile: Tile, reduction: Reduction, slopes: Slopes) -> Tensor:
    """`total`, changed in place, plus the gradient of one reduction with respect to the tile's logits."""
    _, shifted = _shift(tile, slopes.peak, reduction.softmax, of_anchor=False)
    factor = slopes.constant[:, None]
    if slopes.by_own is not None:
        factor = torch.addcmul(factor, shifted, slopes.by_own[:, None], out=tile.scratch("mass", *shifted.shape))
    if slopes.by_anchor is not None and tile.anchor is not None and reduction.anchor is not None:
        _, anchor_shifted = _shift(tile, slopes.anchor_peak, reduction.anchor, of_anchor=True)
        factor = anchor_shifted.mul_(slopes.by_anchor[:, None]).add_(factor)
    if total is None:
        return torch.mul(shifted.exp_(), factor, out=tile.scratch("gradient", *shifted.shape))
    return total.addcmul_(shifted.exp_(), factor)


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


def _shift(tile: Tile, peak: Tensor | None, softmax: Softmax, *, of_anchor: bool) -> tuple[Tensor, Tensor]:
    """The peak, which is the tile's own unless one is given, and (logits - peak) / temperature."""
    logits = tile.anchor if of_anchor and tile.anchor is not None else tile.logits
    shifted = tile.scratch("anchor shifted" if of_anchor else "shifted", *logits.shape)
    if softmax.restricted and tile.bitmap is not None:
        logits = torch.add(logits, _outside(tile, tile.bitmap), out=shifted)
    if peak is None:
        peak = logits.amax(1).clamp_(min=PEAK_FLOOR)
    torch.sub(logits, peak[:, None], out=shifted)
    if softmax.temperature != 1:
        shifted *= 1 / softmax.temperature
    return peak, shifted.clamp_(min=ANCHOR_FLOOR if of_anchor else SHIFTED_FLOOR)


def _outside(tile: Tile, bitmap: Tensor) -> Tensor:
    """[rows, columns] of 0 inside each row's support and -inf outside it."""
    first, (rows, columns) = tile.first, tile.logits.shape
    octets = bitmap.view(torch.uint8)[:, first // 8 : -(-(first + columns) // 8)]
    table, out = _octet_masks(tile.logits.dtype, bitmap.device), tile.scratch("outside", octets.numel(), 8)
    masks = torch.index_select(table, 0, octets.int().flatten(), out=out).view(rows, 8 * octets.shape[1])
    return masks[:, first % 8 : first % 8 + columns]


@cache
def _octet_masks(dtype: torch.dtype, device: torch.device) -> Tensor:
    return unpack_bits(torch.arange(256, device=device)[:, None])[:, :8].to(dtype).log()
