"""The memory of the paged KV cache: one buffer, in which a page holds some tokens' keys and values for all layers."""

from typing import NamedTuple

import torch
from torch import Tensor

from rollgrad.native import paged_attention as native

# torch's paged flash kernel takes multiples of 256.
PAGE_SIZES = {"cpu": native.PAGE_SIZE, "cuda": 256}


class LayerCache(NamedTuple):
    keys: Tensor  # [pages, page size, kv heads, d]
    values: Tensor


class KVCache:
    """Layers are known by the order of their calls. `token_elements` counts the keys and values of all of them."""

    def __init__(self, token_elements: int, page_size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.page_size, self.page_bytes = page_size, page_size * token_elements * dtype.itemsize
        self.buffer = torch.empty(0, page_size * token_elements, dtype=dtype, device=device)  # [pages, elements]
        self.is_native = native.accepts(self.buffer, page_size)  # laid out for the C++ kernel
        self._layers: list[LayerCache] = []
        self._assigned = 0  # of a page's elements, to the layers so far
        self._zeroed = 0  # pages

    @property
    def pages(self) -> int:
        return len(self.buffer)

    def resize(self, pages: int) -> None:
        """Keeps the pages that it still has room for. With none, the memory goes back even if views of it live on."""
        storage = self.buffer.untyped_storage()
        storage.resize_(pages * self.page_bytes)
        self.buffer.set_(storage, 0, (pages, self.buffer.shape[1]))  # type: ignore[call-overload]
        self._layers, self._assigned, self._zeroed = [], 0, min(self._zeroed, pages)

    def zero_up_to(self, pages: int) -> None:
        """A masked position must hold no NaN. On a CPU, the pages that are never reached take no memory."""
        if pages > self._zeroed:
            self.buffer[self._zeroed : pages].zero_()
            self._zeroed = pages

    def copy(self, source: int, destination: int) -> None:
        self.buffer[destination].copy_(self.buffer[source])

    def layer(self, index: int, key: Tensor, value: Tensor) -> LayerCache:
        """The part for a layer whose key and value are [tokens, kv heads, d]."""
        if index == len(self._layers):
            orders = (native.KEY_ORDER, native.VALUE_ORDER) if self.is_native else ((0, 1, 2),) * 2
            self._layers.append(LayerCache(*map(self._assign, (key, value), orders)))
        return self._layers[index]

    def _assign(self, like: Tensor, order: tuple[int, ...]) -> Tensor:
        shape = torch.Size([self.page_size, *like.shape[1:]])
        part = self.buffer.narrow(1, self._assigned, shape.numel())
        self._assigned += shape.numel()
        return part.unflatten(1, [shape[axis] for axis in order]).movedim((1, 2, 3), tuple(1 + axis for axis in order))
