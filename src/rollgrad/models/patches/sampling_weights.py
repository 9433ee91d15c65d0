"""The linear layers' forwards for sampling. They read the model's own weights where and as those are stored.

A weight is copied only to round it, while the engine is awake: to `rollout.precision`, or from float32 to the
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
from rollgrad.models.patches.widening import substituted
from rollgrad.models.quantization import is_4bit_layer, streaming_4bit
from rollgrad.models.text_model import text_modules
from rollgrad.native.linear import StreamingLinear

LogitsFn = Callable[[Prediction], Tensor]  # to fresh [tokens, vocabulary] float32 logits
Forward = Callable[[Tensor], Tensor]

# Below this many weights a layer fits the processor's cache, and packing it ahead saves nothing.
_MIN_PACKED = 2**16
_ALIGNMENT = 512  # bytes, as the CUDA allocator's own


class WeightCopies:
    """Memory for the sampler's copies of weights.

    On a GPU they share one buffer once their size is known, from the second rollout on. One large block tends to come
    back at the same address, where CUDA graphs expect it.
    """

    def __init__(self, device: torch.device) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8, device=device)
        self._size = self._used = 0

    def copy(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        size, start = weight.numel() * dtype.itemsize, self._used
        self._used += -(-size // _ALIGNMENT) * _ALIGNMENT
        if weight.is_cpu or self._used > self._size:
            return weight.to(dtype)
        if not start:
            self._buffer.untyped_storage().resize_(self._size)
        return self._buffer.as_strided([size], [1], start).view(dtype).view(weight.shape).copy_(weight)

    def release(self) -> None:
        self._size, self._used = self._used or self._size, 0
        self._buffer.untyped_storage().resize_(0)


class SamplingWeights:
    """One version of the weights, ready to sample with. The model is patched only inside `applied`."""

    def __init__(self, model: LanguageModel, precision: str | None, batch_size: int, copies: WeightCopies) -> None:
        """`batch_size` is the usual one."""
        self._model, self._precision, self._batch_size, self._copies = model, precision, batch_size, copies
        self.tensors = [*model.module.parameters(), *model.module.buffers()]  # all that a forward pass reads
        self._forwards: dict[nn.Module, Forward] = {}
        self._input = _LastCast()
        self._text = text_modules(model.hf_model)  # a tower's output is shared with the trainer, so it is left alone
        self._visit(model.hf_model)
        self._forwards |= model.expert_lora.fixed_forwards(self._held)
        self.head = self._lm_head()
        self._casts = model.widening.casts(self._held, self._text)

    @contextmanager
    def applied(self) -> Iterator[None]:
        with substituted(self._casts), self._model.widened(), patch_forwards(self._forwards):
            yield

    def _held(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        self.tensors.append(weight if weight.dtype == dtype else self._copies.copy(weight, dtype))
        return self.tensors[-1]

    def _visit(self, module: Any) -> None:
        forward, dtype = None, self._model.dtype
        is_text = module in self._text
        if is_text and self._precision and (is_linear(module) or is_mergeable(module)):
            forward = self._rounded_linear(module)
        elif is_text and is_mergeable(module) and not any(map(has_hooks, list(module.modules())[1:])):
            self._visit(module.base_layer)
            forward = self._lora(module)
        elif is_text and is_4bit_layer(module):  # without a kernel, the forward of training does as well
            kernel = streaming_4bit(module.weight)
            forward = kernel and _with_bias(kernel, module.bias, dtype)
        elif is_text and is_linear(module):
            forward = self._linear(merged_weight(module), module.bias, dtype)
        else:
            for child in module.children():
                if child is not self._model.hf_model.get_output_embeddings():
                    self._visit(child)
        if forward:
            self._forwards[module] = forward

    def _lora(self, layer: Any) -> Forward:
        """As peft's forward, in a third of the operations. A merged weight would be a copy of the base's."""
        names = [] if layer.disable_adapters else [name for name in layer.active_adapters if name in layer.lora_A]
        base, dtype, cast = layer.base_layer, self._model.dtype, self._input
        adapters = [
            (self._held(layer.lora_A[n].weight, dtype), self._held(layer.lora_B[n].weight, dtype).T, layer.scaling[n])
            for n in names
        ]
        if isinstance(base_forward := self._forwards.get(base), StreamingLinear) and len(adapters) == 1:
            down, up, scaling = adapters[0]
            if kernel := base_forward.with_adapter(down, scaling * up.T):
                return kernel

        def forward(x: Tensor) -> Tensor:
            out = base(x)
            for down, up, scaling in adapters:
                reduced = F.linear(cast(x, dtype), down).reshape(-1, len(down))
                out.view(-1, out.shape[-1]).addmm_(reduced, up, alpha=scaling)
            return out

        return forward

    def _rounded_linear(self, layer: Any) -> Forward:
        weight, bias, dtype = merged_weight(layer), layer.bias, self._model.dtype
        if self._precision == "int8":
            return self._linear(self._held(_fake_int8(weight.float()), dtype).contiguous(), bias, dtype)
        weight = self._held(weight, torch.bfloat16).contiguous()
        if dtype == torch.bfloat16:
            return self._linear(weight, bias, dtype)
        # The rest of the model runs in float32, so each matmul rounds its own input and output. Where bfloat16 is not
        # native, a float32 matmul of the rounded numbers gives the same result, many times faster.
        matmul = self._linear(weight, bias, torch.bfloat16 if has_bfloat16(weight.device) else torch.float32)
        return lambda x: matmul(x.bfloat16()).bfloat16().float()

    def _linear(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Forward:
        """A linear layer that computes in `dtype`."""
        bias, cast = None if bias is None else self._held(bias, dtype), self._input
        if dtype == torch.float32 and (kernel := StreamingLinear.of(weight)):
            return _with_bias(kernel, bias, dtype)
        is_wider = weight.itemsize > dtype.itemsize
        is_large_on_cpu = weight.is_cpu and weight.numel() >= _MIN_PACKED
        if is_wider and is_large_on_cpu and has_bfloat16(weight.device) and torch.backends.mkldnn.is_available():
            # A plain matmul repacks the whole weight on every call, which takes as long as a few dozen tokens.
            packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype).contiguous(), self._batch_size)
            pointwise = torch.ops.mkldnn._linear_pointwise.default
            return lambda x: pointwise(cast(x, dtype), packed, bias, "none", [], "")
        weight = self._held(weight, dtype if is_wider else weight.dtype)
        return lambda x: F.linear(cast(x, dtype), weight.to(dtype), bias)

    def _lm_head(self) -> LogitsFn:
        model, everything = self._model, slice(None)
        if model.head is None:
            return lambda prediction: model.logits(prediction).tile(everything, everything)
        # As in production samplers, int8 leaves the head alone.
        rounding = torch.bfloat16 if self._precision == "bfloat16" else model.dtype
        stored = replace(model, dtype=torch.float32).logits(Prediction(torch.empty(0, model.profile.hidden_size)))
        assert stored.weight is not None
        weight = self._held(stored.weight, stored.weight.dtype if rounding == torch.float32 else rounding)
        logits = replace(stored, weight=weight)
        if kernel := StreamingLinear.of(weight):
            return lambda prediction: logits.finish(kernel(prediction.hidden.to(rounding)))
        return lambda prediction: replace(logits, hidden=prediction.hidden.to(rounding)).tile(everything, everything)


class _LastCast:
    """`x.to(dtype)`, once for all the projections that take the same input."""

    def __init__(self) -> None:
        self._key: tuple[int, int, torch.dtype] | None = None
        self._tensors: tuple[Tensor, ...] = ()  # the input too, so that no other tensor gets its id

    def __call__(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if x.dtype == dtype:
            return x
        if (key := (id(x), x._version, dtype)) != self._key:
            self._key, self._tensors = key, (x, x.to(dtype))
        return self._tensors[1]


def _fake_int8(weight: Tensor) -> Tensor:
    """Symmetric per-channel int8 fake quantization."""
    scales = (weight.abs().amax(1) / 127).clamp_(min=torch.finfo(torch.float32).tiny)
    return torch.fake_quantize_per_channel_affine(
        weight, scales, torch.zeros_like(scales, dtype=torch.int32), 0, -127, 127
    )


def _with_bias(kernel: StreamingLinear, bias: Tensor | None, dtype: torch.dtype) -> Forward:
    if bias is None and dtype == torch.float32:
        return kernel
    return lambda x: kernel(x.to(dtype)).add_(0 if bias is None else bias).to(dtype)
