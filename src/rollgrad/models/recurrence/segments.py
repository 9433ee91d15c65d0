"""Runs of tokens that lie end to end, and the indices by which convolutions and scans in torch read them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from rollgrad.records.tensors import to_device


@dataclass(frozen=True)
class Chunks:
    """Segments cut into chunks: the first chunk of each, longest segment first, then the second of each, and so on."""

    tokens: Tensor  # [chunks, chunk size]: each place's token or, past a segment's end, the number of tokens
    places: Tensor  # [tokens]: the inverse, into the flattened chunks
    counts: list[int]  # how many segments have a first chunk, a second, and so on
    order: Tensor  # [segments]: longest first


class Segments:
    """None is empty. The indices are made once, for all the layers of a pass."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths, self.device = np.array(lengths, np.int64), device
        self.starts = np.concatenate([[0], self.lengths.cumsum()])  # [segments + 1]
        self.are_single = self.starts[-1] == len(lengths)  # as in a decode step, which must not copy from the host
        self.spaced, self.chunks = cache(self._spaced), cache(self._chunks)

    @cached_property
    def bounds(self) -> Tensor:
        """`starts` as int32."""
        return to_device(self.starts.astype(np.int32), self.device)

    @cached_property
    def cu_seqlens(self) -> tuple[Tensor, Tensor]:
        """`starts` on the device and on the host. Kernels cache what they derive from these very tensors."""
        return to_device(self.starts, self.device), torch.from_numpy(self.starts)

    def _spaced(self, gap: int) -> tuple[Tensor, Tensor, Tensor]:
        """For rows that hold `gap` earlier tokens of each segment, and then all the tokens.

        Returns the order that puts each segment behind its earlier tokens; where each token's window starts in that
        order; and [segments, gap]: the rows of each segment's last tokens.
        """
        count, tokens = len(self.lengths), np.arange(self.starts[-1])
        order = np.insert(tokens + count * gap, self.starts[:-1].repeat(gap), np.arange(count * gap))
        windows = tokens + gap * np.arange(count).repeat(self.lengths)
        tails = order[(self.starts[1:] + gap * np.arange(count))[:, None] + np.arange(gap)]
        return to_device(order, self.device), to_device(windows, self.device), to_device(tails, self.device)

    def _chunks(self, size: int) -> Chunks:
        order = np.argsort(-self.lengths, kind="stable")
        steps, ranks = np.nonzero(np.arange(0, self.lengths.max(), size)[:, None] < self.lengths[order])
        tokens = (self.starts[order[ranks]] + steps * size)[:, None] + np.arange(size)
        tokens = np.where(tokens < self.starts[order[ranks] + 1, None], tokens, self.starts[-1])
        places = np.argsort(tokens, axis=None)[: self.starts[-1]]
        indices = [to_device(each, self.device) for each in (tokens, places, order)]
        return Chunks(indices[0], indices[1], np.bincount(steps).tolist(), indices[2])
