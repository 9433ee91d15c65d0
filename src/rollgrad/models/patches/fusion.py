"""Fused kernels as a model's forwards: RMSNorm, SwiGLU and RoPE on a CPU."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rollgrad import native
from rollgrad.models.patches.forwards import has_hooks, is_unpatched, patch_forwards
from rollgrad.native.elementwise import rms_norm, rope, swiglu

_ROPE = "apply_rotary_pos_emb"  # what transformers' modeling files call it


@dataclass(frozen=True)
class Fusion:
    """What can be fused, by name, so that it holds for copies of the model too."""

    modules: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # each falls back on an unusual input
    rope_files: tuple[str, ...] = ()  # the modeling files whose RoPE is the rotate-half one


class FusedKernels:
    """Applies a `Fusion` to one model."""

    def __init__(self, model: nn.Module, fusion: Fusion) -> None:
        modules = {model.get_submodule(name): fused for name, fused in fusion.modules.items()}
        self._forwards = {module: partial(fused, module) for module, fused in modules.items()}
        self._rope_files = fusion.rope_files

    @contextmanager
    def applied(self) -> Iterator[None]:
        originals = {sys.modules[name]: getattr(sys.modules[name], _ROPE) for name in self._rope_files}
        for file, original in originals.items():
            setattr(file, _ROPE, partial(_rope_in_thread, threading.get_ident(), original))
        try:
            with patch_forwards(self._forwards):
                yield
        finally:
            for file, original in originals.items():
                setattr(file, _ROPE, original)


@torch.no_grad()
def find_fusion(model: nn.Module) -> Fusion:
    """Matches modules to the fused kernels by their outputs, never by class name."""
    if not native.accepts(*model.parameters()):
        return Fusion()
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        # Rows of very different sizes, which show an epsilon and any clamp.
        return torch.randn(shape, generator=generator) * torch.tensor([1e-3, 1.0, 1e3])[:, None]

    modules: dict[str, Callable[..., Any]] = {}
    for name, module in model.named_modules():
        # Anything that lacks an attribute or takes other arguments is simply not a match.
        with suppress(Exception):
            if not is_unpatched(module, type(module)):
                continue
            if [key for key, _ in module.named_parameters()] == ["weight"] and module.weight.ndim == 1:
                fused, x = _norm, noise(3, len(module.weight))
            elif _has_weights_in(module, "gate_proj", "up_proj", "down_proj") and not has_hooks(module.act_fn):
                fused, x = _mlp, noise(3, module.gate_proj.in_features)
            else:
                continue
            if _close(fused(module, x), module(x)):
                modules[name] = fused

    rope_files = []
    for name in sorted({type(module).__module__ for module in model.modules()}):
        with suppress(Exception):
            original = getattr(sys.modules[name], _ROPE)
            inputs = noise(1, 4, 3, 8), noise(1, 2, 3, 8), noise(1, 3, 8), noise(1, 3, 8)
            if all(map(_close, _rope(original, *inputs), original(*inputs))):
                rope_files.append(name)
    return Fusion(modules, tuple(rope_files))


def _has_weights_in(module: nn.Module, *children: str) -> bool:
    return {name.partition(".")[0] for name, _ in module.named_parameters()} == set(children)


def _close(fused: Tensor, original: Tensor) -> bool:
    tolerance = 1e-5 * original.norm(dim=-1)
    return fused.shape == original.shape and bool(((fused - original).norm(dim=-1) <= tolerance).all())


def _norm(module: Any, *inputs: Any, **options: Any) -> Tensor:
    if options or len(inputs) != 1 or not native.accepts(inputs[0], module.weight):
        return type(module).forward(module, *inputs, **options)
    eps = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
    return rms_norm(inputs[0], module.weight, eps)


def _mlp(module: Any, *inputs: Any, **options: Any) -> Tensor:
    if options or len(inputs) != 1:
        return type(module).forward(module, *inputs, **options)
    gate, up = module.gate_proj(inputs[0]), module.up_proj(inputs[0])
    return module.down_proj(swiglu(gate, up) if native.accepts(gate, up) else F.silu(gate) * up)


def _rope_in_thread(thread: int, original: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    """Fused RoPE in one thread only: the patch is global, and other threads' models must not round differently."""
    return _rope(original, *inputs, **options) if threading.get_ident() == thread else original(*inputs, **options)


def _rope(original: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    if options or len(inputs) != 4 or not native.accepts(*inputs):
        return original(*inputs, **options)
    query, key, cos, sin = inputs
    fits = query.ndim == 4 and cos.shape == sin.shape == (1, *query.shape[2:]) == (len(query), *key.shape[2:])
    if not fits or cos.requires_grad:
        return original(*inputs)
    return tuple(rope(x.squeeze(0).transpose(0, 1), cos[0], sin[0]).transpose(0, 1).unsqueeze(0) for x in (query, key))
