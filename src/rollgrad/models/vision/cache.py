"""Keeps what a frozen vision tower made of recent prompts."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

# A guess: a rollout of 64 prompts fits, at 1,000 image tokens each and the 32 kB a token of Qwen3-VL-8B.
MAX_BYTES = 2 * 2**30
_ENTRY_BYTES = 4096  # for an entry's Python objects


class ImageCache:
    """Tensors on the host, in any containers. When it is full, the least recently used go."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self.max_bytes, self.bytes = max_bytes, 0
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()

    def get(self, key: Hashable) -> Any:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: Hashable, value: Any) -> None:
        """`key` is not in it yet."""
        size = _ENTRY_BYTES + sum(leaf.nbytes for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
        self._entries[key] = value, size
        self.bytes += size
        while self.bytes > self.max_bytes:
            self.bytes -= self._entries.popitem(last=False)[1][1]
