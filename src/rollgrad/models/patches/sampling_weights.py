"""The weights for sampling: LoRA merged, rounded to the rollout precision, and prepacked for small batches.

They are copies, made for one call of the engine and dropped after it. The trained and frozen weights are only read.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rollgrad import native
from rollgrad.hardware import has_bfloat16
from rollgrad.models import LanguageModel, Prediction
from rollgrad.models.lora import is_linear, is_mergeable, merged_weight
from rollgrad.models.patches.forwards import patch_forwards
from rollgrad.native.matmul import PackedLinear

LogitsFn = Callable[[Prediction], Tensor]  # to fresh [tokens, vocabulary] float32 logits

# Below this many weights a layer fits the cache, and a prepacked matmul's fixed cost is more than it saves.
_MIN_PREPACK = 2**16


@contextmanager
def sampling_weights(model: LanguageModel, precision: str | None, batch_size: int) -> Iterator[LogitsFn]:
    """Makes the model's linear layers use the copies, and yields its LM head. `batch_size` is the usual one."""
    lm_head = model.hf_model.get_output_embeddings()
    # In bfloat16 a small adapter would vanish in the rounding of the merged weight, so there it stays unmerged.
    merges = model.dtype == torch.float32 or precision is not None
    layers: list[Any] = []

    def find(module: nn.Module) -> None:
        if is_linear(module) or (merges and is_mergeable(module)):
            layers.append(module)
        else:
            for child in module.children():
                if child is not lm_head:
                    find(child)

    find(model.hf_model)
    with patch_forwards({layer: _rounded_linear(layer, model.dtype, precision, batch_size) for layer in layers}):
        yield _lm_head(model, precision, batch_size)


def _rounded_linear(layer: Any, dtype: torch.dtype, precision: str | None, batch_size: int) -> Callable[..., Tensor]:
    weight, bias = merged_weight(layer), layer.bias
    if precision == "int8":
        weight = _fake_int8(weight.float())
    if dtype == torch.bfloat16 or precision != "bfloat16":
        return _linear(weight.to(dtype), bias, batch_size)
    # The rest of the model runs in float32, so each matmul rounds its own input and output. Where bfloat16 is not
    # native, a float32 matmul of the rounded numbers gives the same result, many times faster.
    compute = torch.bfloat16 if has_bfloat16(weight.device) else torch.float32
    matmul = _linear(weight.bfloat16().to(compute), bias, batch_size)
    return lambda x: matmul(x.bfloat16()).bfloat16().float()


def _fake_int8(weight: Tensor) -> Tensor:
    """Symmetric per-channel int8 fake quantization."""
    scales = (weight.abs().amax(1) / 127).clamp_(min=torch.finfo(torch.float32).tiny)
    return torch.fake_quantize_per_channel_affine(
        weight, scales, torch.zeros_like(scales, dtype=torch.int32), 0, -127, 127
    )


def _linear(weight: Tensor, bias: Tensor | None, batch_size: int) -> Callable[[Tensor], Tensor]:
    dtype = weight.dtype
    bias = None if bias is None else bias.to(dtype)
    if weight.numel() >= _MIN_PREPACK and native.accepts(weight):
        return PackedLinear(weight, bias)
    if not _mkldnn_can_prepack(weight):
        return lambda x: F.linear(x.to(dtype), weight, bias)
    # A plain matmul repacks the whole weight on every call, which takes as long as multiplying a few dozen tokens.
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), batch_size)
    pointwise = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: pointwise(x.to(dtype), packed, bias, "none", [], "")


def _mkldnn_can_prepack(weight: Tensor) -> bool:
    x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX") and torch.backends.mkldnn.is_available()
    in_hardware = weight.dtype == torch.float32 or has_bfloat16(weight.device)
    return weight.is_cpu and x86 and in_hardware and weight.numel() >= _MIN_PREPACK


def _lm_head(model: LanguageModel, precision: str | None, batch_size: int) -> LogitsFn:
    everything = slice(None)
    if model.head is None:
        return lambda prediction: model.logits(prediction).tile(everything, everything)
    # As in production samplers, int8 leaves the head alone.
    rounding = torch.bfloat16 if precision == "bfloat16" else model.dtype
    logits = replace(model, dtype=rounding).logits(Prediction(torch.empty(0, model.profile.hidden_size)))
    assert logits.weight is not None
    if not logits.weight.is_cpu:
        return lambda prediction: replace(logits, hidden=prediction.hidden.to(rounding)).tile(everything, everything)
    matmul = _linear(logits.weight.float(), None, batch_size)
    return lambda prediction: logits.finish(matmul(prediction.hidden.to(rounding)))
