"""The functions of `torch_kernels`, each as one Triton kernel that reads a tile once.

The matrix products stay with cuBLAS. One program owns one row, so there are no atomics and results repeat exactly.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollgrad.head import summary
from rollgrad.head.summary import Reduction, Slopes, Tile

MAX_COLUMNS = 8192  # a row of a tile is held in registers

_PEAK_FLOOR = tl.constexpr(summary.PEAK_FLOOR)
_SHIFTED_FLOOR = tl.constexpr(summary.SHIFTED_FLOOR)
_ANCHOR_FLOOR = tl.constexpr(summary.ANCHOR_FLOOR)


def summarise(tile: Tile, reduction: Reduction) -> Tensor:
    rows = len(tile.logits)
    out = tile.logits.new_zeros(6, rows)
    _summarise[(rows,)](out, rows, *_operands(tile, reduction), **_launch(tile, reduction))
    return out


def add_gradient(total: Tensor | None, tile: Tile, reduction: Reduction, slopes: Slopes) -> Tensor:
    out, rows = tile.scratch("gradient", *tile.logits.shape) if total is None else total, len(tile.logits)
    per_row = torch.stack([torch.zeros_like(slopes.peak) if slope is None else slope for slope in slopes])
    _gradient[(rows,)](
        out, per_row, rows, *_operands(tile, reduction), ADD=total is not None, **_launch(tile, reduction)
    )
    return out


def top(tile: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, places = tile.new_empty(len(tile), k), tile.new_empty(len(tile), k, dtype=torch.int64)
    _top[(len(tile),)](values, places, tile, tile.shape[1], k, **_block(tile))
    return values, places


def _operands(tile: Tile, reduction: Reduction) -> tuple[object, ...]:
    # A pointer that the switches leave unread still has to be some tensor of the right type.
    octets = (tile.logits if tile.bitmap is None else tile.bitmap).view(torch.uint8)
    anchor = tile.logits if tile.anchor is None else tile.anchor
    cooling = [1 / softmax.temperature for softmax in (reduction.softmax, reduction.anchor or reduction.softmax)]
    return tile.logits, anchor, octets, octets.stride(0), tile.first, tile.logits.shape[1], *cooling


def _launch(tile: Tile, reduction: Reduction) -> dict[str, int]:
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
    octets: tl.tensor,
    octets_stride: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    RESTRICTED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """This program's row, with -inf past its end and outside its support."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    kept = column < columns
    if RESTRICTED:
        octet = tl.load(octets + row * octets_stride + ((first + column) >> 3), mask=kept, other=0).to(tl.int32)
        kept = ((octet >> ((first + column) & 7)) & 1) != 0
    return tl.load(tile + row * columns + column, mask=kept, other=float("-inf"))


@triton.jit
def _shift(logits: tl.tensor, peak: tl.tensor, cooling: tl.tensor, FLOOR: tl.constexpr) -> tl.tensor:
    # A NaN logit must stay NaN, so that the step is skipped.
    return tl.maximum((logits - peak) * cooling, FLOOR, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _summarise(
    out: tl.tensor,
    rows: tl.tensor,
    tile: tl.tensor,
    anchor: tl.tensor,
    octets: tl.tensor,
    octets_stride: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    cooling: tl.tensor,
    anchor_cooling: tl.tensor,
    RESTRICTED: tl.constexpr,
    ANCHOR: tl.constexpr,
    ANCHOR_RESTRICTED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    out += tl.program_id(0)
    logits = _load_row(tile, octets, octets_stride, first, columns, RESTRICTED, BLOCK)
    peak = tl.maximum(tl.max(logits, 0), _PEAK_FLOOR)
    shifted = _shift(logits, peak, cooling, _SHIFTED_FLOOR)
    mass = tl.exp(shifted)
    tl.store(out, peak)
    tl.store(out + rows, tl.sum(mass, 0))
    tl.store(out + 2 * rows, tl.sum(mass * shifted, 0))
    if ANCHOR:
        logits = _load_row(anchor, octets, octets_stride, first, columns, ANCHOR_RESTRICTED, BLOCK)
        peak = tl.maximum(tl.max(logits, 0), _PEAK_FLOOR)
        shifted = _shift(logits, peak, anchor_cooling, _ANCHOR_FLOOR)
        tl.store(out + 3 * rows, peak)
        tl.store(out + 4 * rows, tl.sum(tl.exp(shifted), 0))
        tl.store(out + 5 * rows, tl.sum(mass * shifted, 0))


@triton.jit
def _gradient(
    out: tl.tensor,
    slopes: tl.tensor,
    rows: tl.tensor,
    tile: tl.tensor,
    anchor: tl.tensor,
    octets: tl.tensor,
    octets_stride: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    cooling: tl.tensor,
    anchor_cooling: tl.tensor,
    ADD: tl.constexpr,
    RESTRICTED: tl.constexpr,
    ANCHOR: tl.constexpr,
    ANCHOR_RESTRICTED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    slopes += row
    logits = _load_row(tile, octets, octets_stride, first, columns, RESTRICTED, BLOCK)
    shifted = _shift(logits, tl.load(slopes), cooling, _SHIFTED_FLOOR)
    factor = tl.load(slopes + rows) + tl.load(slopes + 2 * rows) * shifted
    if ANCHOR:
        logits = _load_row(anchor, octets, octets_stride, first, columns, ANCHOR_RESTRICTED, BLOCK)
        anchor_shifted = _shift(logits, tl.load(slopes + 3 * rows), anchor_cooling, _ANCHOR_FLOOR)
        factor += tl.load(slopes + 4 * rows) * anchor_shifted
    gradient = tl.exp(shifted) * factor
    out += row * columns + column
    if ADD:
        gradient += tl.load(out, mask=column < columns, other=0.0)
    tl.store(out, gradient, mask=column < columns)


@triton.jit
def _top(
    values: tl.tensor, places: tl.tensor, tile: tl.tensor, columns: tl.tensor, K: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    free = column < columns
    logits = tl.load(tile + row * columns + column, mask=free, other=float("-inf"))
    for rank in range(K):
        best = tl.max(tl.where(free, logits, float("-inf")), 0)
        # `free` tells a logit of -inf from one that is already taken. The bound holds for a row of NaN too.
        place = tl.min(tl.where(free & (logits == best), column, columns - 1), 0)
        tl.store(values + row * K + rank, best)
        tl.store(places + row * K + rank, place.to(tl.int64))
        free = free & (column != place)
