"""The memory of the paged KV cache: one buffer, in which a page holds some tokens' keys and values for all layers."""

from typing import NamedTuple

import torch
from torch import Tensor

from rollgrad.native import paged_attention as native

# torch's paged flash kernel takes multiples of 256.
PAGE_SIZES = {"cpu": native.PAGE_SIZE, "cuda": 256}


def resize_rows(buffer: Tensor, rows: int) -> None:
    """In place, keeping the rows that it still has room for. With none, the memory goes back even if views live on."""
    storage = buffer.untyped_storage()
    storage.resize_(rows * buffer.shape[1:].numel() * buffer.itemsize)
    buffer.set_(storage, 0, (rows, *buffer.shape[1:]))  # type: ignore[call-overload]


class LayerCache(NamedTuple):
    keys: Tensor  # [pages, page size, kv heads, d]
    values: Tensor


class KVCache:
    """Layers are known by the order of their calls. `token_elements` counts the keys and values of all of them."""

    def __init__(self, token_elements: int, page_size: int, dtype: torch.dtype, device: torch.device) -> None:
        token_elements = max(token_elements, 1)  # a model with no attention still has pages, which count its tokens
        # [pages, page size, routers, experts per token]: each token's experts, if they are recorded. They are as much
        # a part of a cached prefix as its keys.
        self.experts: Tensor | None = None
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
        resize_rows(self.buffer, pages)
        self._layers, self._assigned, self._zeroed = [], 0, min(self._zeroed, pages)
        if self.experts is not None:
            resize_rows(self.experts, pages)

    def record_experts(self, routers: int, top_k: int) -> None:
        if self.experts is None:
            self.experts = self.buffer.new_empty(self.pages, self.page_size, routers, top_k, dtype=torch.int16)

    def zero_up_to(self, pages: int) -> None:
        """A masked position must hold no NaN. On a CPU, the pages that are never reached take no memory."""
        if pages > self._zeroed:
            self.buffer[self._zeroed : pages].zero_()
            self._zeroed = pages

    def copy(self, source: int, destination: int) -> None:
        self.buffer[destination].copy_(self.buffer[source])
        if self.experts is not None:
            self.experts[destination].copy_(self.experts[source])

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
