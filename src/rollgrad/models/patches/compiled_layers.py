"""Matches a model's norms, gated MLPs and RoPE to the compiled kernels, by their values and gradients."""

import copy
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, get_args

import torch
from torch import Tensor

from rollgrad.models.patches.compiled import Activation, Compiler, activate

Forward = Callable[..., Any]

_EXACT = 1e-5
# Enough for the rounding of a few steps: in bfloat16, or in the TF32 that float32 matmuls may use.
_ROUNDED = {torch.bfloat16: 3e-2, torch.float32: 2e-3}


@cache
def shared_compiler() -> Compiler:
    """The policy, its anchors and the critic mostly need the same kernels."""
    return Compiler()


class CompiledLayers:
    """Each method returns the forward that computes what its argument does in arithmetic of `dtype`, or None."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._compiler, self._formulas = shared_compiler(), Compiler(enabled=False)
        self._generator = torch.Generator().manual_seed(0)

    @property
    def usable(self) -> bool:
        return self._compiler.enabled

    def norm(self, module: Any) -> Forward | None:
        def on_weight(forward: Forward) -> Forward:
            def call(x: Tensor, weight: Tensor) -> Tensor:
                twin = copy.copy(module)
                vars(twin)["weight"] = weight
                return forward(twin, x)

            return call

        # A weight of our own has a gradient even if the module's is frozen, and shows what is added to it.
        own, x = on_weight(type(module).forward), self._noise(3, len(module.weight))
        weight, stored = x[1].flip(0), module.weight.dtype
        promotes = own(x.bfloat16(), weight).dtype == torch.float32
        for offset in (0.0, 1.0):
            formula, fused = (partial(_norm, each, offset, promotes) for each in (self._formulas, self._compiler))
            if _agree(on_weight(formula), own, [x, weight], _EXACT):
                inputs = [x.to(stored), weight.to(stored)]
                return fused if self._agree_in_use(on_weight(fused), own, inputs) else None
        return None

    def mlp(self, module: Any) -> Forward | None:
        gates = self._noise(3, 64)
        for activation in get_args(Activation):
            if _agree(partial(activate, activation=activation), lambda x: module.act_fn(x.clone()), [gates], _EXACT):
                fused, x = partial(_mlp, self._compiler, activation), self._noise(3, module.gate_proj.in_features)
                return fused if self._agree_in_use(partial(fused, module), module.forward, [x]) else None
        return None

    def rope(self, original: Forward) -> Forward | None:
        cos, sin = self._noise(2, 1, 3, 8)

        def own(*pair: Tensor) -> Tensor:
            return torch.cat(original(*(x.transpose(0, 1)[None] for x in pair), cos, sin), dim=1)[0]

        def formula(query: Tensor, key: Tensor) -> Tensor:
            return torch.cat(self._formulas.rope(query, key, cos[0], sin[0]), dim=1).transpose(0, 1)

        # The model's head sizes are not known here. Their kernel is checked against this formula when it is compiled.
        inputs = [self._noise(heads, 3, 8).transpose(0, 1) for heads in (4, 2)]
        return self._compiler.rope if _agree(formula, own, inputs, _EXACT) else None

    def _noise(self, *shape: int) -> Tensor:
        return uneven_rows(shape, self._generator).to(self.device)

    def _agree_in_use(self, fused: Forward, own: Forward, inputs: Sequence[Tensor]) -> bool:
        autocast = torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False)
        return _agree(autocast(fused), autocast(own), inputs, _ROUNDED[self.dtype])


def uneven_rows(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Noise of shape [..., 3, width], in rows of very different sizes, which show an epsilon and any clamp."""
    return torch.randn(shape, generator=generator) * torch.tensor([1e-3, 1.0, 1e3])[:, None]


@torch.enable_grad()
def _agree(fused: Forward, own: Forward, inputs: Sequence[Tensor], tolerance: float) -> bool:
    """Whether each row of the output, and of each input's gradient, is the same."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    outputs = fused(*leaves), own(*leaves)
    if (outputs[0].shape, outputs[0].dtype) != (outputs[1].shape, outputs[1].dtype):
        return False
    grad = torch.randn(outputs[0].shape, generator=torch.Generator().manual_seed(1)).to(outputs[0])
    results = ([output, *torch.autograd.grad(output, leaves, grad)] for output in outputs)
    return all(
        ((got - expected).float().norm(dim=-1) <= tolerance * expected.float().norm(dim=-1)).all()
        for got, expected in zip(*results, strict=True)
    )


def norm_epsilon(norm: Any) -> float:
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps


def _norm(compiler: Compiler, offset: float, promotes: bool, module: Any, *inputs: Any, **options: Any) -> Tensor:
    """Llama's kind `promotes` its result to the weight's dtype. Gemma's keeps the input's, and adds 1 to the weight."""
    weight = module.weight
    if options or len(inputs) != 1 or inputs[0].shape[-1:] != weight.shape:
        return type(module).forward(module, *inputs, **options)
    dtype = torch.promote_types(inputs[0].dtype, weight.dtype) if promotes else inputs[0].dtype
    return compiler.rms_norm(inputs[0], weight, norm_epsilon(module), offset, dtype)


def _mlp(compiler: Compiler, activation: Activation, module: Any, *inputs: Any, **options: Any) -> Tensor:
    if options or len(inputs) != 1:
        return type(module).forward(module, *inputs, **options)
    return module.down_proj(compiler.gated(module.gate_proj(inputs[0]), module.up_proj(inputs[0]), activation))
