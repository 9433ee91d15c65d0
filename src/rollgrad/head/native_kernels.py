"""The functions of `torch_kernels` for float32 on a CPU, in C++ kernels that read a tile from memory once."""

import torch
from torch import Tensor

from rollgrad.head.softmax import GradCoefs, Reduction, SoftmaxState, Tile
from rollgrad.head.torch_kernels import topk
from rollgrad.native.library import call

__all__ = ["add_gradient", "reduce_tile", "topk"]


def reduce_tile(tile: Tile, reduction: Reduction) -> Tensor:
    """The tile's `SoftmaxState`, stacked as [6, rows]."""
    state = tile.logits.new_zeros(len(SoftmaxState._fields), len(tile.logits))
    _call("reduce_tile", tile, reduction, (state,), reduction.entropy)
    return state


def add_gradient(total: Tensor | None, tile: Tile, reduction: Reduction, coefs: GradCoefs) -> Tensor:
    """Adds to `total`, in place, the gradient of one reduction with respect to the tile's logits."""
    stacked = torch.stack([torch.zeros_like(coefs.constant) if field is None else field for field in coefs])
    gradient = tile.workspace("gradient", *tile.logits.shape) if total is None else total
    tile = tile._replace(anchor=None) if coefs.a_coef is None else tile
    _call("tile_gradient", tile, reduction, (stacked, gradient), total is not None)
    return gradient


def _call(name: str, tile: Tile, reduction: Reduction, tensors: tuple[Tensor, ...], option: bool) -> None:
    null, policy, anchor = tile.logits.new_empty(0), reduction.softmax, reduction.anchor or reduction.softmax
    bitmap = null if tile.bitmap is None else tile.bitmap.contiguous()
    inputs = (
        tile.logits.contiguous(),
        bitmap if policy.restricted else null,
        null if tile.anchor is None or reduction.anchor is None else tile.anchor.contiguous(),
        bitmap if anchor.restricted else null,
    )
    sizes = (*tile.logits.shape, bitmap.shape[-1], int(tile.first_id))
    call(name, (*inputs, *tensors), *sizes, 1 / float(policy.temperature), 1 / float(anchor.temperature), int(option))
