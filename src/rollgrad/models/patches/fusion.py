"""Finds the parts of a model that a fused CPU kernel can stand in for, by trying them: no class is known by name."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rollgrad import native
from rollgrad.models.patches.forwards import has_hooks, is_stock
from rollgrad.native.elementwise import rms_norm, rope, swiglu

_ROTATION = "apply_rotary_pos_emb"  # what transformers' model files call it


@dataclass(frozen=True)
class Fusion:
    """By name, so that it serves copies of the model too. Each stand-in hands back any input that it cannot take."""

    modules: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    files: tuple[str, ...] = ()  # whose rotation is the usual one

    def forwards(self, model: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
        found = {model.get_submodule(name): stand_in for name, stand_in in self.modules.items()}
        return {module: partial(stand_in, module) for module, stand_in in found.items()}

    @contextmanager
    def rotating(self) -> Iterator[None]:
        before = {sys.modules[name]: getattr(sys.modules[name], _ROTATION) for name in self.files}
        for file, own in before.items():
            setattr(file, _ROTATION, partial(_in_thread, threading.get_ident(), own))
        try:
            yield
        finally:
            for file, own in before.items():
                setattr(file, _ROTATION, own)


@torch.no_grad()
def find_fusion(model: nn.Module) -> Fusion:
    if not native.serves(*model.parameters()):
        return Fusion()
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        # Rows of very different sizes, which show an epsilon and any clamp.
        return torch.randn(shape, generator=generator) * torch.tensor([1e-3, 1.0, 1e3])[:, None]

    modules: dict[str, Callable[..., Any]] = {}
    for name, module in model.named_modules():
        # Anything that lacks an attribute or takes other arguments is simply not a match.
        with suppress(Exception):
            if not is_stock(module, type(module)):
                continue
            if [own for own, _ in module.named_parameters()] == ["weight"] and module.weight.ndim == 1:
                stand_in, x = _norm, noise(3, len(module.weight))
            elif _trains_only(module, "gate_proj", "up_proj", "down_proj") and not has_hooks(module.act_fn):
                stand_in, x = _mlp, noise(3, module.gate_proj.in_features)
            else:
                continue
            if _same(stand_in(module, x), module(x)):
                modules[name] = stand_in

    files = []
    for name in sorted({type(module).__module__ for module in model.modules()}):
        with suppress(Exception):
            own, inputs = (
                getattr(sys.modules[name], _ROTATION),
                (noise(1, 4, 3, 8), noise(1, 2, 3, 8), noise(1, 3, 8), noise(1, 3, 8)),
            )
            if all(map(_same, _rotation(own, *inputs), own(*inputs))):
                files.append(name)
    return Fusion(modules, tuple(files))


def _trains_only(module: nn.Module, *children: str) -> bool:
    return {name.partition(".")[0] for name, _ in module.named_parameters()} == set(children)


def _same(fused: Tensor, own: Tensor) -> bool:
    return fused.shape == own.shape and bool(((fused - own).norm(dim=-1) <= 1e-5 * own.norm(dim=-1)).all())


def _norm(module: Any, *inputs: Any, **options: Any) -> Tensor:
    if options or len(inputs) != 1 or not native.serves(inputs[0], module.weight):
        return type(module).forward(module, *inputs, **options)
    eps = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
    return rms_norm(inputs[0], module.weight, eps)


def _mlp(module: Any, *inputs: Any, **options: Any) -> Tensor:
    if options or len(inputs) != 1:
        return type(module).forward(module, *inputs, **options)
    gate, up = module.gate_proj(inputs[0]), module.up_proj(inputs[0])
    return module.down_proj(swiglu(gate, up) if native.serves(gate, up) else nn.functional.silu(gate) * up)


def _in_thread(thread: int, own: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    """The file's function is global, and other threads' models must not round differently while ours runs."""
    return _rotation(own, *inputs, **options) if threading.get_ident() == thread else own(*inputs, **options)


def _rotation(own: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    if options or len(inputs) != 4 or not native.serves(*inputs):
        return own(*inputs, **options)
    query, key, cos, sin = inputs
    fits = query.ndim == 4 and cos.shape == sin.shape == (1, *query.shape[2:]) == (len(query), *key.shape[2:])
    if not fits or cos.requires_grad:
        return own(*inputs)
    return tuple(rope(x.squeeze(0).transpose(0, 1), cos[0], sin[0]).transpose(0, 1).unsqueeze(0) for x in (query, key))
