"""Tile-sized buffers that one walk over the tiles uses again and again."""

import torch
from torch import Tensor


class Scratch:
    """With a new tensor for each tile, the small results in between would pin ever more gaps in the C heap."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._buffers: dict[str, Tensor] = {}
        self._empty = torch.empty(0, dtype=dtype, device=device)

    def __call__(self, use: str, rows: int, columns: int) -> Tensor:
        """A contiguous [rows, columns], valid until the next call for the same use."""
        if len(self._buffers.get(use, self._empty)) < rows * columns:
            self._buffers[use] = self._empty.new_empty(rows * columns)
        return self._buffers.get(use, self._empty)[: rows * columns].view(rows, columns)
