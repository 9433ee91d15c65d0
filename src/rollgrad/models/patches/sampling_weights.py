"""The linear layers' forwards for sampling. They read the model's own weights where and as those are stored.

A weight is copied only to round it, for one call of the engine: to `rollout.precision`, or from float32 to the
arithmetic's bfloat16, which would otherwise be done again for every token. The gradients' memory is free by then.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rollgrad.hardware import has_bfloat16
from rollgrad.models import LanguageModel, Prediction
from rollgrad.models.lora import is_linear, is_mergeable, merged_weight
from rollgrad.models.patches.forwards import has_hooks, patch_forwards
from rollgrad.models.quantization import is_4bit_layer, streaming_4bit
from rollgrad.native.linear import StreamingLinear

LogitsFn = Callable[[Prediction], Tensor]  # to fresh [tokens, vocabulary] float32 logits
Forward = Callable[[Tensor], Tensor]

# Below this many weights a layer fits the cache, and a special kernel's fixed cost is more than it saves.
_MIN_WEIGHTS = 2**16


@contextmanager
def sampling_weights(model: LanguageModel, precision: str | None, batch_size: int) -> Iterator[LogitsFn]:
    """Patches the model's linear layers, and yields its LM head. `batch_size` is the usual one."""
    lm_head = model.hf_model.get_output_embeddings()
    forwards: dict[nn.Module, Forward | None] = {}

    def visit(module: nn.Module) -> None:
        if precision and (is_linear(module) or is_mergeable(module)):
            forwards[module] = _rounded_linear(module, model.dtype, precision, batch_size)
        elif is_mergeable(module) and not any(map(has_hooks, list(module.modules())[1:])):
            visit(base := module.get_submodule("base_layer"))
            forwards[module] = _lora(module, model.dtype, forwards.get(base))
        elif is_linear(module) or is_4bit_layer(module):
            forwards[module] = _stored_linear(module, model.dtype, batch_size)
        else:
            for child in module.children():
                if child is not lm_head:
                    visit(child)

    visit(model.hf_model)
    head = _lm_head(model, precision, batch_size)
    with model.widened(), model.widening.cast_experts(), patch_forwards({m: f for m, f in forwards.items() if f}):
        yield head


def _stored_linear(layer: Any, dtype: torch.dtype, batch_size: int) -> Forward | None:
    """None if the forward of training does as well."""
    if is_4bit_layer(layer):
        kernel = streaming_4bit(layer.weight)
        return _with_bias(kernel, layer.bias, dtype) if kernel else None
    return _linear(merged_weight(layer), layer.bias, dtype, batch_size)


def _lora(layer: Any, dtype: torch.dtype, base_forward: Forward | None) -> Forward:
    """As peft's forward, in a third of the operations. A merged weight would be a copy of the base's."""
    names = [] if layer.disable_adapters else [name for name in layer.active_adapters if name in layer.lora_A]
    base = layer.base_layer
    adapters = [
        (layer.lora_A[name].weight.to(dtype), layer.lora_B[name].weight.to(dtype).T, layer.scaling[name])
        for name in names
    ]
    if isinstance(base_forward, StreamingLinear) and len(adapters) == 1:
        down, up, scaling = adapters[0]
        if kernel := base_forward.with_adapter(down, scaling * up.T):
            return kernel

    def forward(x: Tensor) -> Tensor:
        out = base(x)
        for down, up, scaling in adapters:
            out.view(-1, out.shape[-1]).addmm_(F.linear(x, down).reshape(-1, len(down)), up, alpha=scaling)
        return out

    return forward


def _rounded_linear(layer: Any, dtype: torch.dtype, precision: str, batch_size: int) -> Forward:
    weight, bias = merged_weight(layer), layer.bias
    weight = (_fake_int8(weight.float()).to(dtype) if precision == "int8" else weight.bfloat16()).contiguous()
    if dtype == torch.bfloat16 or precision == "int8":
        return _linear(weight, bias, dtype, batch_size)
    # The rest of the model runs in float32, so each matmul rounds its own input and output. Where bfloat16 is not
    # native, a float32 matmul of the rounded numbers gives the same result, many times faster.
    matmul = _linear(weight, bias, torch.bfloat16 if has_bfloat16(weight.device) else torch.float32, batch_size)
    return lambda x: matmul(x.bfloat16()).bfloat16().float()


def _fake_int8(weight: Tensor) -> Tensor:
    """Symmetric per-channel int8 fake quantization."""
    scales = (weight.abs().amax(1) / 127).clamp_(min=torch.finfo(torch.float32).tiny)
    return torch.fake_quantize_per_channel_affine(
        weight, scales, torch.zeros_like(scales, dtype=torch.int32), 0, -127, 127
    )


def _linear(weight: Tensor, bias: Tensor | None, dtype: torch.dtype, batch_size: int) -> Forward:
    """A linear layer that computes in `dtype`."""
    bias, is_large = None if bias is None else bias.to(dtype), weight.numel() >= _MIN_WEIGHTS
    if dtype == torch.float32 and is_large and (kernel := StreamingLinear.of(weight)):
        return _with_bias(kernel, bias, dtype)
    if weight.itemsize > dtype.itemsize:
        weight = weight.to(dtype)
        if is_large and weight.is_cpu and has_bfloat16(weight.device) and torch.backends.mkldnn.is_available():
            # A plain matmul repacks the whole weight on every call, which takes as long as a few dozen tokens.
            packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), batch_size)
            pointwise = torch.ops.mkldnn._linear_pointwise.default
            return lambda x: pointwise(x.to(dtype), packed, bias, "none", [], "")
    return lambda x: F.linear(x.to(dtype), weight.to(dtype), bias)


def _with_bias(kernel: StreamingLinear, bias: Tensor | None, dtype: torch.dtype) -> Forward:
    if bias is None and dtype == torch.float32:
        return kernel
    return lambda x: kernel(x.to(dtype)).add_(0 if bias is None else bias).to(dtype)


def _lm_head(model: LanguageModel, precision: str | None, batch_size: int) -> LogitsFn:
    everything = slice(None)
    if model.head is None:
        return lambda prediction: model.logits(prediction).tile(everything, everything)
    # As in production samplers, int8 leaves the head alone.
    rounding = torch.bfloat16 if precision == "bfloat16" else model.dtype
    logits = replace(model, dtype=rounding).logits(Prediction(torch.empty(0, model.profile.hidden_size)))
    assert logits.weight is not None
    if logits.weight.numel() >= _MIN_WEIGHTS and (kernel := StreamingLinear.of(logits.weight)):
        return lambda prediction: logits.finish(kernel(prediction.hidden.to(rounding)))
    return lambda prediction: replace(logits, hidden=prediction.hidden.to(rounding)).tile(everything, everything)
