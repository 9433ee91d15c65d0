"""Fused kernels as a model's forwards: RMSNorm, SwiGLU and RoPE, in C++ on a CPU and compiled on CUDA."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rollgrad import native
from rollgrad.models.patches.compiled_layers import CompiledLayers, norm_epsilon, uneven_rows
from rollgrad.models.patches.forwards import has_hooks, is_unpatched, patch_forwards
from rollgrad.models.patches.functions import modeling_files, patch_functions
from rollgrad.native.elementwise import rms_norm, rope, swiglu

_ROPE = "apply_rotary_pos_emb"  # what transformers' modeling files call it


@dataclass(frozen=True)
class Fusion:
    """What can be fused, by name, so that it holds for copies of the model too."""

    modules: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # each falls back on an unusual input
    rope_files: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # modeling files, with their kernels

    @property
    def has_native_mlp(self) -> bool:
        return _mlp in self.modules.values()


class FusedKernels:
    """Applies a `Fusion` to one model."""

    def __init__(self, model: nn.Module, fusion: Fusion) -> None:
        modules = {model.get_submodule(name): fused for name, fused in fusion.modules.items()}
        self._forwards = {module: partial(fused, module) for module, fused in modules.items()}
        self._functions = {(file, _ROPE): partial(_rope, kernel) for file, kernel in fusion.rope_files.items()}

    @contextmanager
    def applied(self) -> Iterator[None]:
        with patch_functions(self._functions), patch_forwards(self._forwards):
            yield


@torch.no_grad()
def find_fusion(model: nn.Module, dtype: torch.dtype = torch.float32) -> Fusion:
    """Matches modules to the fused kernels by what they compute in arithmetic of `dtype`, never by class name."""
    device = next(model.parameters()).device
    layers = CompiledLayers(device, dtype) if device.type == "cuda" else _NativeLayers(model)
    if not layers.usable:
        return Fusion()

    modules: dict[str, Callable[..., Any]] = {}
    for name, module in model.named_modules():
        # Anything that lacks an attribute or takes other arguments is simply not a match.
        with suppress(Exception):
            if not is_unpatched(module, type(module)):
                continue
            if [key for key, _ in module.named_parameters()] == ["weight"] and module.weight.ndim == 1:
                fused = layers.norm(module)
            elif _has_weights_in(module, "gate_proj", "up_proj", "down_proj") and not has_hooks(module.act_fn):
                fused = layers.mlp(module)
            else:
                continue
            if fused:
                modules[name] = fused

    rope_files = {}
    for name in modeling_files(model):
        with suppress(Exception):
            if kernel := layers.rope(getattr(sys.modules[name], _ROPE)):
                rope_files[name] = kernel
    return Fusion(modules, rope_files) if layers.usable else Fusion()  # compiling may have failed by now


class _NativeLayers:
    """As `CompiledLayers`, for the C++ kernels. They take float32 alone, and their gradients have their own tests."""

    def __init__(self, model: nn.Module) -> None:
        self.usable = native.accepts() and all(weight.is_cpu for weight in model.parameters())
        self._generator = torch.Generator().manual_seed(0)

    def norm(self, module: Any) -> Callable[..., Any] | None:
        x, gate = self._noise(2, 3, len(module.weight))
        if len(signature(module.forward).parameters) == 2:
            with suppress(Exception):
                if _close(_gated_norm(module, x, gate := gate / gate.std(1, keepdim=True)), module(x, gate)):
                    return _gated_norm
        variants = (partial(_norm, offset) for offset in (0, 1))
        return next((fused for fused in variants if _close(fused(module, x), module(x))), None)

    def mlp(self, module: Any) -> Callable[..., Any] | None:
        x = self._noise(3, module.gate_proj.in_features)
        return _mlp if _close(_mlp(module, x), module(x)) else None

    def rope(self, original: Callable[..., Any]) -> Callable[..., Any] | None:
        inputs = self._noise(1, 4, 3, 8), self._noise(1, 2, 3, 8), *self._noise(2, 1, 3, 8)
        return _native_rope if all(map(_close, _rope(_native_rope, original, *inputs), original(*inputs))) else None

    def _noise(self, *shape: int) -> Tensor:
        return uneven_rows(shape, self._generator)


def _has_weights_in(module: nn.Module, *children: str) -> bool:
    return {name.partition(".")[0] for name, _ in module.named_parameters()} == set(children)


def _close(fused: Tensor, original: Tensor) -> bool:
    tolerance = 1e-5 * original.norm(dim=-1)
    return fused.shape == original.shape and bool(((fused - original).norm(dim=-1) <= tolerance).all())


def _norm(offset: int, module: Any, *inputs: Any, **options: Any) -> Tensor:
    """Gemma's kind adds an `offset` of 1 to its weight."""
    if options or len(inputs) != 1 or not native.accepts(inputs[0], module.weight):
        return type(module).forward(module, *inputs, **options)
    return rms_norm(inputs[0], module.weight + offset if offset else module.weight, norm_epsilon(module))


def _gated_norm(module: Any, *inputs: Any, **options: Any) -> Tensor:
    """The norm of its first input, times the SiLU of its second."""
    if (
        options
        or len(inputs) != 2
        or inputs[0].shape != getattr(inputs[1], "shape", None)
        or not native.accepts(*inputs, module.weight)
    ):
        return type(module).forward(module, *inputs, **options)
    return swiglu(inputs[1], rms_norm(inputs[0], module.weight, norm_epsilon(module)))


def _mlp(module: Any, *inputs: Any, **options: Any) -> Tensor:
    if options or len(inputs) != 1:
        return type(module).forward(module, *inputs, **options)
    gate, up = module.gate_proj(inputs[0]), module.up_proj(inputs[0])
    return module.down_proj(swiglu(gate, up) if native.accepts(gate, up) else F.silu(gate) * up)


def _native_rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor] | None:
    return (rope(query, cos, sin), rope(key, cos, sin)) if native.accepts(query, key, cos, sin) else None


def _rope(kernel: Callable[..., Any], original: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    """`kernel` takes [tokens, heads, d], and returns None for tensors that it cannot take."""
    if options or len(inputs) != 4:
        return original(*inputs, **options)
    query, key, cos, sin = inputs
    fits = query.ndim == 4 and cos.shape == sin.shape == (1, *query.shape[2:]) == (len(query), *key.shape[2:])
    if fits and not cos.requires_grad:
        rotated = kernel(query.squeeze(0).transpose(0, 1), key.squeeze(0).transpose(0, 1), cos[0], sin[0])
        if rotated:
            return tuple(x.transpose(0, 1).unsqueeze(0) for x in rotated)
    return original(*inputs)
