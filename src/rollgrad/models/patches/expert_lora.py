"""LoRA on fused experts, without ever forming their merged weights.

peft adapts a [experts, ..., ...] weight by adding its delta to all of it in every forward pass: for each decoded token,
and with a copy that autograd keeps. Here the model's own code gets a stand-in, whose matmuls stay low-rank.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from rollgrad import fast_paths
from rollgrad.models.adapters import is_parameter_adapter
from rollgrad.models.patches.forwards import patch_forwards
from rollgrad.models.patches.widening import cast, substituted

Factors = tuple[Tensor, Tensor]  # [..., rows, rank] and [..., rank, columns], whose product is a weight's delta

_RANK_MULTIPLE = 8  # grouped matmuls need rows of a multiple of 16 bytes
_MATMULS = ("matmul", "bmm", "mm", "_grouped_mm", "grouped_mm", "grouped_mm_fallback")
_METADATA = ("shape", "ndim", "dtype", "device", "is_cuda", "is_cpu", "size", "dim", "numel", "data_ptr")


@dataclass(frozen=True, eq=False)
class LowRankSum:
    """Stands for the tensor `base + left @ right`. An operation that it does not know gets that tensor."""

    base: Tensor
    left: Tensor
    right: Tensor

    def merged(self) -> Tensor:
        with torch.autocast(self.base.device.type, enabled=False):
            return self.base + self.left @ self.right

    def transpose(self, first: int, second: int) -> Any:
        if {first % self.base.ndim, second % self.base.ndim} != {self.base.ndim - 2, self.base.ndim - 1}:
            return self.merged().transpose(first, second)
        return LowRankSum(self.base.transpose(first, second), self.right.mT, self.left.mT)

    def __getitem__(self, index: Any) -> Any:
        if self.base.ndim < 3 or not isinstance(index, int | Tensor):
            return self.merged()[index]
        return LowRankSum(self.base[index], self.left[index], self.right[index])

    def __getattr__(self, name: str) -> Any:
        return getattr(self.base if name in _METADATA or name.startswith("_") else self.merged(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, stands_in = kwargs or {}, [isinstance(each, cls) for each in args[:2]]
        if func is F.linear and stands_in == [False, True]:
            x, weight, *bias = args
            return func(x, weight.base, *bias, **kwargs) + func(func(x, weight.right), weight.left)
        is_plain = all(value is None or name == "offs" for name, value in kwargs.items())
        if func.__name__ in _MATMULS and is_plain and len(args) == 2:
            matmul, (first, second) = partial(func, **kwargs), args
            if stands_in == [False, True]:
                return matmul(first, second.base) + matmul(matmul(first, second.left), second.right)
            if stands_in == [True, False] and not kwargs:
                return matmul(first.base, second) + matmul(first.left, matmul(first.right, second))
        args, kwargs = tree_map_only(cls, cls.merged, (args, kwargs))
        return func(*args, **kwargs)


class ExpertLora:
    """The forwards of a model's adapters on parameters, in the arithmetic's `dtype`."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self._dtype, self._merges = dtype, not fast_paths.is_enabled("fused_layers")
        self._layers = list(filter(is_parameter_adapter, model.modules()))

    def applied(self) -> AbstractContextManager[None]:
        """Not for the layers that are already patched, as with `fixed_forwards`."""
        layers = [layer for layer in self._layers if "forward" not in vars(layer) and _is_active(layer)]
        return patch_forwards({layer: partial(self._forward, layer, None) for layer in layers})

    def fixed_forwards(self, hold: Callable[[Tensor, torch.dtype], Tensor]) -> dict[nn.Module, Callable[..., Any]]:
        """For sampling: with the adapters as they are now, kept in `hold(factor, dtype)`."""
        forwards: dict[nn.Module, Callable[..., Any]] = {}
        for layer in filter(_is_active, self._layers):
            left, right = (hold(x, self._dtype if x.ndim == 3 else x.dtype) for x in _factors(layer))
            forwards[layer] = partial(self._forward, layer, (left, right))
        return forwards

    def _forward(self, layer: Any, factors: Factors | None, /, *inputs: Any, **options: Any) -> Any:
        base, (left, right) = layer.get_param(), factors or _factors(layer)
        if base.ndim == 3 and base.dtype != self._dtype:  # autocast does not cover grouped matmuls
            base = cast(base, self._dtype)
        lazy = LowRankSum(base, left.to(base.dtype), right.to(base.dtype))
        weight: Any = lazy.merged() if self._merges or base.ndim == 2 else lazy  # a router's is small
        with substituted({(layer.get_base_layer(), layer.parameter_name): weight}):
            return layer.base_layer(*inputs, **options)


def _is_active(layer: Any) -> bool:
    return not (layer.disable_adapters or layer.merged) and any(name in layer.lora_A for name in layer.active_adapters)


def _factors(layer: Any) -> Factors:
    """As in `get_delta_weight` of peft's `ParamWrapper`, for all the active adapters together."""
    experts, names = layer.num_experts, [name for name in layer.active_adapters if name in layer.lora_A]
    ups = [layer.scaling[name] * layer.lora_B[name].weight.unflatten(1, (-1, experts)) for name in names]
    downs = [layer.lora_A[name].weight.unflatten(0, (experts, -1)) for name in names]
    up, down = torch.cat(ups, 1).permute(2, 0, 1), torch.cat(downs, 1)  # [experts, out, rank], [experts, rank, in]
    if layer.get_param().ndim == 2:
        return up[0], down[0]
    padding = -down.shape[1] % _RANK_MULTIPLE
    up, down = F.pad(up, (0, padding)).contiguous(), F.pad(down, (0, 0, 0, padding))
    return (up, down) if getattr(layer, "_did_swap_in_out_features", False) else (down.mT, up.mT)
