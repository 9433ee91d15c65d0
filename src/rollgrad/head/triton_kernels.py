"""The functions of `torch_kernels`, each as one Triton kernel that reads a tile once.

The matmuls stay with cuBLAS. One program owns one row, so there are no atomics and results repeat exactly.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollgrad.head.softmax import ANCHOR_FLOOR, MAX_FLOOR, SHIFTED_FLOOR, GradCoefs, Reduction, Tile

MAX_COLUMNS = 8192  # a row of a tile is held in registers

_MAX_FLOOR = tl.constexpr(MAX_FLOOR)
_SHIFTED_FLOOR = tl.constexpr(SHIFTED_FLOOR)
_ANCHOR_FLOOR = tl.constexpr(ANCHOR_FLOOR)


def reduce_tile(tile: Tile, reduction: Reduction) -> Tensor:
    rows = len(tile.logits)
    out = tile.logits.new_zeros(6, rows)
    _reduce_tile[(rows,)](out, rows, *_operands(tile, reduction), **_options(tile, reduction))
    return out


def add_gradient(total: Tensor | None, tile: Tile, reduction: Reduction, coefs: GradCoefs) -> Tensor:
    out, rows = tile.workspace("gradient", *tile.logits.shape) if total is None else total, len(tile.logits)
    per_row = torch.stack([torch.zeros_like(coefs.row_max) if coef is None else coef for coef in coefs])
    options = _options(tile, reduction)
    _gradient[(rows,)](out, per_row, rows, *_operands(tile, reduction), ADD=total is not None, **options)
    return out


def topk(tile: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, indices = tile.new_empty(len(tile), k), tile.new_empty(len(tile), k, dtype=torch.int64)
    _topk[(len(tile),)](values, indices, tile, tile.shape[1], k, **_block(tile))
    return values, indices


def _operands(tile: Tile, reduction: Reduction) -> tuple[object, ...]:
    # A pointer that the flags leave unread still has to be some tensor of the right type.
    bitmap_bytes = (tile.logits if tile.bitmap is None else tile.bitmap).view(torch.uint8)
    anchor = tile.logits if tile.anchor is None else tile.anchor
    inv_temperatures = 1 / reduction.softmax.temperature, 1 / (reduction.anchor or reduction.softmax).temperature
    columns = tile.logits.shape[1]
    return tile.logits, anchor, bitmap_bytes, bitmap_bytes.stride(0), tile.first_id, columns, *inv_temperatures


def _options(tile: Tile, reduction: Reduction) -> dict[str, int]:
    supports = tile.bitmap is not None
    return {
        "RESTRICTED": supports and reduction.softmax.restricted,
        "ANCHOR": tile.anchor is not None,
        "ANCHOR_RESTRICTED": supports and reduction.anchor is not None and reduction.anchor.restricted,
        **_block(tile.logits),
    }


def _block(tile: Tensor) -> dict[str, int]:
    block = triton.next_power_of_2(tile.shape[1])
    return {"BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}


@triton.jit
def _load_row(
    tile: tl.tensor,
    bitmap_bytes: tl.tensor,
    bitmap_stride: tl.tensor,
    first_id: tl.tensor,
    columns: tl.tensor,
    RESTRICTED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """This program's row, with -inf past its end and outside its support."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    kept = column < columns
    if RESTRICTED:
        byte = tl.load(bitmap_bytes + row * bitmap_stride + ((first_id + column) >> 3), mask=kept, other=0).to(tl.int32)
        kept = ((byte >> ((first_id + column) & 7)) & 1) != 0
    return tl.load(tile + row * columns + column, mask=kept, other=float("-inf"))


@triton.jit
def _shift(logits: tl.tensor, row_max: tl.tensor, inv_temperature: tl.tensor, FLOOR: tl.constexpr) -> tl.tensor:
    # A NaN logit must stay NaN, so that the step is skipped.
    return tl.maximum((logits - row_max) * inv_temperature, FLOOR, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _reduce_tile(
    out: tl.tensor,
    rows: tl.tensor,
    tile: tl.tensor,
    anchor: tl.tensor,
    bitmap_bytes: tl.tensor,
    bitmap_stride: tl.tensor,
    first_id: tl.tensor,
    columns: tl.tensor,
    inv_temperature: tl.tensor,
    anchor_inv_temperature: tl.tensor,
    RESTRICTED: tl.constexpr,
    ANCHOR: tl.constexpr,
    ANCHOR_RESTRICTED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    out += tl.program_id(0)
    logits = _load_row(tile, bitmap_bytes, bitmap_stride, first_id, columns, RESTRICTED, BLOCK)
    row_max = tl.maximum(tl.max(logits, 0), _MAX_FLOOR)
    shifted = _shift(logits, row_max, inv_temperature, _SHIFTED_FLOOR)
    exp = tl.exp(shifted)
    tl.store(out, row_max)
    tl.store(out + rows, tl.sum(exp, 0))
    tl.store(out + 2 * rows, tl.sum(exp * shifted, 0))
    if ANCHOR:
        logits = _load_row(anchor, bitmap_bytes, bitmap_stride, first_id, columns, ANCHOR_RESTRICTED, BLOCK)
        row_max = tl.maximum(tl.max(logits, 0), _MAX_FLOOR)
        shifted = _shift(logits, row_max, anchor_inv_temperature, _ANCHOR_FLOOR)
        tl.store(out + 3 * rows, row_max)
        tl.store(out + 4 * rows, tl.sum(tl.exp(shifted), 0))
        tl.store(out + 5 * rows, tl.sum(exp * shifted, 0))


@triton.jit
def _gradient(
    out: tl.tensor,
    coefs: tl.tensor,
    rows: tl.tensor,
    tile: tl.tensor,
    anchor: tl.tensor,
    bitmap_bytes: tl.tensor,
    bitmap_stride: tl.tensor,
    first_id: tl.tensor,
    columns: tl.tensor,
    inv_temperature: tl.tensor,
    anchor_inv_temperature: tl.tensor,
    ADD: tl.constexpr,
    RESTRICTED: tl.constexpr,
    ANCHOR: tl.constexpr,
    ANCHOR_RESTRICTED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    coefs += row
    logits = _load_row(tile, bitmap_bytes, bitmap_stride, first_id, columns, RESTRICTED, BLOCK)
    shifted = _shift(logits, tl.load(coefs), inv_temperature, _SHIFTED_FLOOR)
    factor = tl.load(coefs + rows) + tl.load(coefs + 2 * rows) * shifted
    if ANCHOR:
        logits = _load_row(anchor, bitmap_bytes, bitmap_stride, first_id, columns, ANCHOR_RESTRICTED, BLOCK)
        anchor_shifted = _shift(logits, tl.load(coefs + 3 * rows), anchor_inv_temperature, _ANCHOR_FLOOR)
        factor += tl.load(coefs + 4 * rows) * anchor_shifted
    gradient = tl.exp(shifted) * factor
    out += row * columns + column
    if ADD:
        gradient += tl.load(out, mask=column < columns, other=0.0)
    tl.store(out, gradient, mask=column < columns)


@triton.jit
def _topk(
    values: tl.tensor, indices: tl.tensor, tile: tl.tensor, columns: tl.tensor, K: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    untaken = column < columns
    logits = tl.load(tile + row * columns + column, mask=untaken, other=float("-inf"))
    for rank in range(K):
        best = tl.max(tl.where(untaken, logits, float("-inf")), 0)
        # `untaken` tells a logit of -inf from one that is already taken. The bound holds for a row of NaN too.
        index = tl.min(tl.where(untaken & (logits == best), column, columns - 1), 0)
        tl.store(values + row * K + rank, best)
        tl.store(indices + row * K + rank, index.to(tl.int64))
        untaken = untaken & (column != index)
