"""4-bit weights, as bitsandbytes stores them: the base of a QLoRA run."""

import copy
import sys
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from rollgrad.native.buffers import recycled_like
from rollgrad.native.linear import StreamingLinear

NF4_BYTES = 0.5 + 4 / 64  # for each weight: 4 bits, and a float32 scale for each block of 64
_CPU_CHUNK = 2**18


def nf4_options(device: torch.device) -> dict[str, Any]:
    """Makes `from_pretrained` quantize each linear layer on the device as it is read, except the LM head."""
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=False
    )
    return {"quantization_config": config, "device_map": {"": str(device)}}


def keep_exact(model: nn.Module) -> None:
    """Makes bitsandbytes' own functions give the weights that training uses, between the trainer's calls too."""
    layer: Any
    for layer in filter(is_4bit_layer, model.modules()):
        layer.weight.quant_state.dtype = torch.float32  # or it rounds each weight to the checkpoint's dtype
        layer.support_avx512bf16_for_cpu = False  # or its forward repacks the weight, with rounded scales


def is_4bit(weight: Any) -> bool:
    return "bitsandbytes" in sys.modules and isinstance(weight, sys.modules["bitsandbytes"].nn.Params4bit)


def is_4bit_layer(module: Any) -> bool:
    return "bitsandbytes" in sys.modules and isinstance(module, sys.modules["bitsandbytes"].nn.Linear4bit)


def dequantize(weight: Any, dtype: torch.dtype) -> Tensor:
    functional, packed, state = sys.modules["bitsandbytes"].functional, weight.data, copy.copy(weight.quant_state)
    if getattr(state, "packing_format_for_cpu", False):  # by the forward of a model that the user has run
        packed, state = functional._convert_weight_packed_for_cpu_inverse(packed, state)
    state.dtype = dtype
    if not packed.is_cpu or state.shape.numel() <= _CPU_CHUNK:
        return functional.dequantize_4bit(packed, state)
    # In pieces, as bitsandbytes allocates its result even when it is given an `out`.
    whole = recycled_like(torch.empty(state.shape, device="meta"), dtype)
    scales = (
        functional.dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    )
    codes = packed.reshape(-1).view(torch.uint8).split(_CPU_CHUNK // 2)
    pieces = zip(whole.view(-1).split(_CPU_CHUNK), codes, scales.split(_CPU_CHUNK // state.blocksize), strict=True)
    state.nested = False
    for out, code, state.absmax in pieces:
        state.shape = out.shape
        out.copy_(functional.dequantize_4bit(code[:, None], state).view(-1))
    return whole


def streaming_4bit(weight: Any) -> StreamingLinear | None:
    state = weight.quant_state
    if state.nested or state.quant_type != "nf4" or getattr(state, "packing_format_for_cpu", False):
        return None
    return StreamingLinear.of_4bit(weight.data, state.shape, state.absmax, state.code, state.blocksize)
