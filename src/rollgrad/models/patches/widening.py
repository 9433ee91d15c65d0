"""Frozen weights stay in their checkpoint's 16 bits, or in 4, and are widened where they are used.

For the length of a call, a model sees such a weight as a float32 tensor that has no memory of its own. So its code
computes just what it would with float32 weights, even where it casts its inputs to a weight's dtype.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from rollgrad.models.patches.forwards import patch_forwards
from rollgrad.models.quantization import dequantize, is_4bit, is_4bit_layer
from rollgrad.native.buffers import converted

_aten = torch.ops.aten
_LOOKUPS = (_aten.embedding.default, _aten.index.Tensor, _aten.index_select.default)


class Widened(Tensor):
    """A narrow weight, or a view of one. Each operation widens it anew, so autograd saves no float32 copy."""

    stored: Tensor | None  # the weight itself; None for a view
    _read: Callable[[torch.dtype], Tensor]  # its values: as they are stored, or from 4 bits in that dtype
    _is_param = True  # for `isinstance(weight, nn.Parameter)`
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, weight: Any) -> "Widened":
        if is_4bit(weight):
            meta = torch.empty(weight.quant_state.shape, device="meta")
            return cls._make(meta, weight.device, partial(dequantize, weight), weight)
        return cls._make(weight, weight.device, lambda _: weight, weight)

    @classmethod
    def _make(cls, like: Tensor, device: torch.device, read: Callable[..., Tensor], stored: Tensor | None) -> "Widened":
        made: Any = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=torch.float32, device=device)
        made._read, made.stored = read, stored
        return made

    def read(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """A plain tensor. If `dtype` is the stored one, it is no copy."""
        return converted(self._read(dtype), dtype)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if isinstance(first := args[0], cls):
            rest = tree_map_only(cls, cls.read, args[1:])
            if func is _aten._to_copy.default and kwargs.keys() == {"dtype"}:  # as by autocast
                return first.read(kwargs["dtype"]).detach()
            if func in _LOOKUPS:
                return func(first._read(torch.float32), *rest, **kwargs).float()
            if func._schema.is_mutable:  # as RWKV rescales its weights
                func(first._read(torch.float32), *rest, **kwargs)
                return first
            if func.is_view and not kwargs and not any(isinstance(x, Tensor | torch.dtype) for x in rest):
                meta = func(torch.empty_strided(first.shape, first.stride(), device="meta"), *rest)
                if isinstance(meta, Tensor):
                    return cls._make(meta, first.device, lambda dtype: func(first._read(dtype), *rest), None)
        args, kwargs = tree_map_only(cls, cls.read, (args, kwargs))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Widened({list(self.shape)})"


def stored(weight: Tensor) -> Tensor:
    """The weight that a `Widened` stands for. Any other is returned as it is."""
    return weight.stored if isinstance(weight, Widened) and weight.stored is not None else weight


def cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight.to(dtype)`, as a plain tensor."""
    return weight.read(dtype) if isinstance(weight, Widened) else converted(weight, dtype)


def is_experts(module: nn.Module) -> bool:
    """Whether it holds a layer's experts as [experts, ..., ...] weights, behind transformers' experts interface."""
    return hasattr(module, "is_transposed") and hasattr(module, "has_gate")


class Widening:
    """Gives one model's weights the dtypes that its arithmetic needs, for the length of a call.

    `units` are the modules that FSDP gathers, if it shards the model. Their weights exist only inside their forwards.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype, units: Iterable[nn.Module] = ()) -> None:
        self._dtype, self._is_applied = dtype, False
        self._slots = self._slots_in(model)
        self._units = {unit: self._slots_in(unit) for unit in units}
        self._quantized = [module for module in model.modules() if is_4bit_layer(module)]
        # Autocast does not cover grouped matmuls, which have no kernel on a GPU in float32.
        self._experts = [module for module in model.modules() if is_experts(module) and dtype != torch.float32]

    @contextmanager
    def applied(self) -> Iterator[None]:
        if self._is_applied:
            yield
            return
        forwards: dict[nn.Module, Callable[..., Any]] = {m: partial(nn.Linear.forward, m) for m in self._quantized}  # type: ignore[arg-type]
        forwards |= {module: partial(self._run, module.forward, _expert_slots(module)) for module in self._experts}
        forwards |= {unit: partial(self._run, unit.forward, slots) for unit, slots in self._units.items() if slots}
        self._is_applied = True
        try:
            with self._swapped([] if self._units else self._slots), patch_forwards(forwards):
                yield
        finally:
            self._is_applied = False

    def casts(
        self, to: Callable[[Tensor, torch.dtype], Tensor], among: Container[nn.Module]
    ) -> dict[tuple[nn.Module, str], Tensor]:
        """The weights that each pass would copy, from `to(weight, dtype)`. Under `substituted`, passes use these."""
        dtypes = {slot: torch.float32 for slot in self._slots if _is_copied(slot[0], getattr(*slot))}
        dtypes |= {slot: self._dtype for module in self._experts for slot in _expert_slots(module)}
        plain = [slot for slot in dtypes if type(slot[0]._parameters.get(slot[1])) is nn.Parameter]
        return {slot: to(getattr(*slot), dtypes[slot]) for slot in plain if slot[0] in among}

    def _slots_in(self, model: nn.Module) -> list[tuple[nn.Module, str]]:
        return [
            (module, name)
            for module in model.modules()
            for name, weight in module.named_parameters(recurse=False, remove_duplicate=False)
            if is_4bit(weight) or (weight.dtype in (torch.bfloat16, torch.float16) and not weight.requires_grad)
            if self._dtype == torch.float32 or (module, name) not in _expert_slots(module)
        ]

    def _run(
        self, forward: Callable[..., Any], slots: list[tuple[nn.Module, str]], /, *inputs: Any, **options: Any
    ) -> Any:
        with self._swapped(slots):
            return forward(*inputs, **options)

    def _swapped(self, slots: list[tuple[nn.Module, str]]) -> AbstractContextManager[None]:
        weights: dict[tuple[nn.Module, str], Any] = {slot: slot[0]._parameters.get(slot[1]) for slot in slots}
        # Not the shards of the layers inside FSDP's root, nor a weight that is swapped or parametrized already.
        return substituted(
            {slot: self._for_use(*slot, w) for slot, w in weights.items() if type(w) is nn.Parameter or is_4bit(w)}
        )

    def _for_use(self, module: nn.Module, name: str, weight: Tensor) -> Tensor:
        if self._experts and (module, name) in _expert_slots(module):
            return weight.to(self._dtype)
        return weight.float() if _is_copied(module, weight) else Widened.of(weight)


@contextmanager
def substituted(weights: Mapping[tuple[nn.Module, str], Tensor]) -> Iterator[None]:
    """Each module has the given tensor as its parameter of that name."""
    before = {(module, name): module._parameters[name] for module, name in weights}

    def assign(values: Mapping[tuple[nn.Module, str], Any]) -> None:
        for (module, name), value in values.items():
            module._parameters[name] = value

    assign(weights)
    try:
        yield
    finally:
        assign(before)


def _is_copied(module: nn.Module, weight: Tensor) -> bool:
    """Small weights are simply copied: they may go to a kernel that reads their memory."""
    return weight.ndim < 2 or isinstance(module, nn.Conv1d)


def _expert_slots(module: nn.Module) -> list[tuple[nn.Module, str]]:
    weights = module._parameters.items() if is_experts(module) else ()
    return [(module, name) for name, weight in weights if weight is not None and weight.ndim == 3]
