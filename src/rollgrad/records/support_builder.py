"""Accumulates the supports of sequences while they are sampled."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rollgrad.records.support import Support

# A bitmap of at most this many words is copied to the host whole, which saves a sync. The host scans as many at a time.
_BLOCK_WORDS = 2**18


class SupportBuilder:
    """The supports of one sequence so far, in three buffers on the host that grow in place.

    A tensor for each step would fragment the heap: each would outlive the logits on either side of it.
    """

    __slots__ = ("_offsets", "_places", "_words")

    def __init__(self) -> None:
        self._offsets, self._places, self._words = array("q", [0]), array("i"), array("q")

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def append(self, places: memoryview, words: memoryview) -> None:
        """Adds a token, from the bytes of its int32 word indices and of its int64 words."""
        self._places.frombytes(places)
        self._words.frombytes(words)
        self._offsets.append(len(self._words))

    def extend(self, support: Support) -> None:
        """Adds the tokens of a support that is on the host."""
        arrays = support.offsets[1:].numpy() + len(self._words), support.places.numpy(), support.words.numpy()
        for buffer, values in zip((self._offsets, self._places, self._words), arrays, strict=True):
            buffer.frombytes(np.ascontiguousarray(values, buffer.typecode).view(np.uint8).data)

    def build(self) -> Support:
        """The result shares the builder's memory, so nothing can be appended while it lives."""
        buffers = self._offsets, self._places, self._words
        return Support(*(torch.from_numpy(np.asarray(buffer)) for buffer in buffers))


def append_supports(builders: Sequence[SupportBuilder | None], bitmap: Tensor) -> None:
    """Appends row i of a [rows, words] bitmap from `pack_bits` to `builders[i]`, unless that is None.

    A builder may appear several times, in token order. On a GPU it takes one host sync, or two for a large bitmap.
    """
    rows, width = bitmap.shape
    assert len(builders) == rows
    if not bitmap.is_cpu and bitmap.numel() > _BLOCK_WORDS:
        flat = bitmap.flatten()
        nonzero = flat.nonzero()[:, 0]
        indices, words = torch.stack([nonzero, flat[nonzero]]).cpu().numpy()
        _append_entries(builders, width, indices, words)
        return
    host, step = bitmap.cpu().numpy(), max(1, _BLOCK_WORDS // max(1, width))
    for start in range(0, rows, step):
        block = host[start : start + step].ravel()
        indices = np.flatnonzero(block != 0)
        _append_entries(builders[start : start + step], width, indices, block[indices])


def _append_entries(
    builders: Sequence[SupportBuilder | None], width: int, indices: np.ndarray, words: np.ndarray
) -> None:
    """`words` are the non-zero words of a bitmap, and `indices` are their ascending indices when it is flattened."""
    starts = np.arange(len(builders) + 1) * width
    bounds = indices.searchsorted(starts)
    places = (indices - starts[:-1].repeat(np.diff(bounds))).astype(np.int32)
    place_bytes, word_bytes, ends = places.view(np.uint8).data, words.view(np.uint8).data, bounds.tolist()
    for builder, start, stop in zip(builders, ends, ends[1:], strict=False):
        if builder is not None:
            builder.append(place_bytes[4 * start : 4 * stop], word_bytes[8 * start : 8 * stop])
