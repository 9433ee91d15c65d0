"""Merges a peft adapter into its base, a layer at a time, so that the whole model is never in float32."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from rollgrad.errors import UserError, first_line
from rollgrad.models.adapters import adapter_layers
from rollgrad.models.patches.attention_interface import all_configs
from rollgrad.models.quantization import dequantize

_AS_ADAPTER = "Export it with --adapter."


@torch.no_grad()
def merge_adapter(model: Any, dtype: torch.dtype, quantized: Mapping[str, Any]) -> Any:
    """The transformers model inside `model`, which is spent. Each sum is taken in float32, and then rounded to `dtype`.

    `quantized` has, by name, the 4-bit weights that the adapter was trained on. They take the place of the base's.
    """
    if getattr(model, "is_quantized", False):
        raise UserError(f"The base's own files are quantized, so nothing can be merged into them. {_AS_ADAPTER}")
    by_base: dict[nn.Module, list[Any]] = {}  # experts have an adapter for each of their weights
    for layer in adapter_layers(model):
        by_base.setdefault(layer.get_base_layer(), []).append(layer)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of tied weights, and of layers that are merged already
        try:
            for prefix, module in list(model.named_modules()):
                own = dict(module.named_parameters(prefix, recurse=False))
                if module in by_base or own.keys() & quantized.keys():
                    _merge_into(module, by_base.get(module, []), prefix, dtype, quantized)
            merged = model.merge_and_unload()
        except (NotImplementedError, ValueError) as error:
            raise UserError(f"peft cannot merge this adapter: {first_line(error)} {_AS_ADAPTER}") from None
    head, embeddings = merged.get_output_embeddings(), merged.get_input_embeddings()
    for config in all_configs(merged.config) if head.weight is not embeddings.weight else ():
        config.tie_word_embeddings = False
    return merged


def _merge_into(
    module: nn.Module, layers: list[Any], prefix: str, dtype: torch.dtype, quantized: Mapping[str, Any]
) -> None:
    before = dict(module.named_parameters(recurse=False))
    for name, weight in before.items():
        packed = quantized.get(f"{prefix}.{name}")
        wide = weight.to(torch.float32, copy=True) if packed is None else dequantize(packed, torch.float32).clone()
        setattr(module, name, nn.Parameter(wide, requires_grad=False))  # a new one, as the old may be tied
    for layer in layers:
        layer.merge()
    for name, weight in before.items():
        if weight.dtype != torch.float32:  # a checkpoint may keep some in float32 on purpose
            getattr(module, name).data = getattr(module, name).data.to(dtype)
