"""The kernels for one tile of logits, in plain torch. The Triton and C++ ones are the same three functions."""

from functools import cache

import torch
from torch import Tensor

from rollgrad.head.softmax import ANCHOR_FLOOR, MAX_FLOOR, SHIFTED_FLOOR, GradCoefs, Reduction, SoftmaxState, Tile
from rollgrad.records.support import unpack_bits

_BLOCK = 32


def reduce_tile(tile: Tile, reduction: Reduction) -> Tensor:
    """The tile's `SoftmaxState`, stacked as [6, rows]."""
    row_max, shifted = _shift(tile, None, reduction, of_anchor=False)
    exp = torch.exp(shifted, out=tile.workspace("exp", *shifted.shape)) if reduction.entropy else shifted.exp_()
    anchor_max = anchor_sum_exp = sum_exp_a = sum_exp_x = torch.zeros_like(row_max)
    if reduction.entropy:
        sum_exp_x = shifted.mul_(exp).sum(1)
    if tile.anchor is not None and reduction.anchor is not None:
        anchor_max, anchor_shifted = _shift(tile, None, reduction, of_anchor=True)
        sum_exp_a = torch.mul(anchor_shifted, exp, out=shifted).sum(1)
        anchor_sum_exp = anchor_shifted.clamp_(min=SHIFTED_FLOOR).exp_().sum(1)
    return torch.stack(SoftmaxState(row_max, exp.sum(1), sum_exp_x, anchor_max, anchor_sum_exp, sum_exp_a))


def add_gradient(total: Tensor | None, tile: Tile, reduction: Reduction, coefs: GradCoefs) -> Tensor:
    """Adds to `total`, in place, the gradient of one reduction with respect to the tile's logits."""
    _, shifted = _shift(tile, coefs.row_max, reduction, of_anchor=False)
    factor = coefs.constant[:, None]
    if coefs.x_coef is not None:
        factor = torch.addcmul(factor, shifted, coefs.x_coef[:, None], out=tile.workspace("exp", *shifted.shape))
    if coefs.a_coef is not None and tile.anchor is not None and reduction.anchor is not None:
        _, anchor_shifted = _shift(tile, coefs.anchor_max, reduction, of_anchor=True)
        factor = anchor_shifted.mul_(coefs.a_coef[:, None]).add_(factor)
    if total is None:
        return torch.mul(shifted.exp_(), factor, out=tile.workspace("gradient", *shifted.shape))
    return total.addcmul_(shifted.exp_(), factor)


def topk(tile: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest values of each row, largest first, and their columns."""
    rows, columns = tile.shape
    if columns % _BLOCK or columns < 4 * k * _BLOCK:
        values, indices = tile.topk(k, dim=1)
        return values, indices
    # torch's `topk` is several times slower than `amax`, and the k largest lie in the k blocks with the largest maxima.
    blocks = tile.view(rows, -1, _BLOCK)
    best = blocks.amax(2).topk(k, dim=1, sorted=False).indices
    values, indices = blocks.gather(1, best[..., None].expand(-1, -1, _BLOCK)).flatten(1).topk(k, dim=1)
    return values, best.gather(1, indices // _BLOCK) * _BLOCK + indices % _BLOCK


def _shift(tile: Tile, row_max: Tensor | None, reduction: Reduction, *, of_anchor: bool) -> tuple[Tensor, Tensor]:
    """Each row's max, computed from the tile unless it is given, and (logits - max) / temperature."""
    softmax = reduction.anchor if of_anchor and reduction.anchor else reduction.softmax
    logits = tile.anchor if of_anchor and tile.anchor is not None else tile.logits
    shifted = tile.workspace("anchor shifted" if of_anchor else "shifted", *logits.shape)
    if softmax.restricted and tile.bitmap is not None:
        logits = torch.add(logits, _support_mask(tile, tile.bitmap), out=shifted)
    if row_max is None:
        row_max = logits.amax(1).clamp_(min=MAX_FLOOR)
    torch.sub(logits, row_max[:, None], out=shifted)
    if softmax.temperature != 1:
        shifted *= 1 / softmax.temperature
    return row_max, shifted.clamp_(min=ANCHOR_FLOOR if of_anchor else SHIFTED_FLOOR)


def _support_mask(tile: Tile, bitmap: Tensor) -> Tensor:
    """A [rows, columns] additive mask: 0 inside each row's support and -inf outside it."""
    first, (rows, columns) = tile.first_id, tile.logits.shape
    bitmap_bytes = bitmap.view(torch.uint8)[:, first // 8 : -(-(first + columns) // 8)]
    table, out = _byte_masks(tile.logits.dtype, bitmap.device), tile.workspace("mask", bitmap_bytes.numel(), 8)
    masks = torch.index_select(table, 0, bitmap_bytes.int().flatten(), out=out).view(rows, 8 * bitmap_bytes.shape[1])
    return masks[:, first % 8 : first % 8 + columns]


@cache
def _byte_masks(dtype: torch.dtype, device: torch.device) -> Tensor:
    return unpack_bits(torch.arange(256, device=device)[:, None])[:, :8].to(dtype).log()
