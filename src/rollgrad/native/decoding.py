"""The two costs of a decoding step: products of a few rows with large weights, and attention over a cache."""

from torch import Tensor

from rollgrad.native.library import call, panel_width


class PackedLinear:
    """x @ weight.T + bias with no gradient. A BLAS would repack the weight on every call, at the cost of 30 rows."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.columns, self.depth = weight.shape
        self.bias = bias
        self.packed = weight.new_empty(self.columns + -self.columns % panel_width(), self.depth)
        call("pack_weight", (weight.contiguous(), self.packed), self.columns, self.depth)

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.depth:
            raise ValueError(f"rows of {x.shape[-1]} cannot be multiplied by a weight that takes {self.depth}")
        x, padded = x.float().contiguous(), self.packed.shape[0]
        out = x.new_empty((*x.shape[:-1], padded))
        call("packed_product", (x, self.packed, out), x.numel() // self.depth, padded, self.depth)
        if padded != self.columns:
            out = out[..., : self.columns].contiguous()
        return out if self.bias is None else out.add_(self.bias)


def attend_to_cache(
    query: Tensor, key: Tensor, value: Tensor, cache: tuple[Tensor, ...], state: Tensor, scale: float
) -> Tensor:
    """Stores one key and value for each row and attends, reading only as far as each row's own lengths.

    Args:
        query: [rows, heads, d], with d a multiple of `panel_width`. `key` and `value` are [rows, kv heads, d].
        cache: the rows' keys and values, then the prompts', each [any, kv heads, length, d] and contiguous.
        state: [4, rows] int64: each row's age, prompt length, prompt slot and first visible position.
    """
    (rows, key_heads, width), out = key.shape, query.new_empty(query.shape)
    sizes = (rows, key_heads, query.shape[1] // key_heads, width, cache[0].shape[2], cache[2].shape[2])
    tensors = (query.contiguous(), key.contiguous(), value.contiguous(), *cache, state.contiguous(), out)
    call("decode_attention", tensors, *sizes, float(scale))
    return out
