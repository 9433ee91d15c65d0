"""The two kernels of a decode step: skinny matmuls with prepacked weights, and attention over the KV cache."""

from torch import Tensor

from rollgrad.native.library import call, panel_width


class PackedLinear:
    """A linear layer with a prepacked weight and no gradient. A BLAS repacks on every call, at the cost of 30 rows."""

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
        call("packed_matmul", (x, self.packed, out), x.numel() // self.depth, padded, self.depth)
        if padded != self.columns:
            out = out[..., : self.columns].contiguous()
        return out if self.bias is None else out.add_(self.bias)


def attend_to_cache(
    query: Tensor, key: Tensor, value: Tensor, cache: tuple[Tensor, ...], state: Tensor, scale: float
) -> Tensor:
    """Appends one key and value for each sequence to the cache, and attends to its prompt and cached tokens.

    Args:
        query: [batch, heads, d], with d a multiple of `panel_width`. `key` and `value` are [batch, kv heads, d].
        cache: the completions' keys and values, then the prompts', each [any, kv heads, length, d] and contiguous.
        state: [4, batch] int64: each sequence's cached length, prompt length, prompt slot and first visible position.
    """
    (batch, kv_heads, head_dim), out = key.shape, query.new_empty(query.shape)
    sizes = (batch, kv_heads, query.shape[1] // kv_heads, head_dim, cache[0].shape[2], cache[2].shape[2])
    tensors = (query.contiguous(), key.contiguous(), value.contiguous(), *cache, state.contiguous(), out)
    call("decode_attention", tensors, *sizes, float(scale))
    return out
