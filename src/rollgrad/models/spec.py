"""A model's size and length limits, read from its configuration without loading a weight."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
import transformers

from rollgrad.config.schema import LoraConfig
from rollgrad.models.adapters import has_adapters
from rollgrad.models.loading import load_on_meta
from rollgrad.models.lora import add_lora
from rollgrad.models.policy import alias


@dataclass(frozen=True)
class ModelSpec:
    """A size that could not be read is 0. Where layers differ, a size is their mean."""

    loaded: bool  # whether the weights are in memory already
    context_length: int | None = None
    weights: int = 0
    trained: int = 0
    embeddings: int = 0  # of the weights: the input's and the head's, which stay in float32
    layers: int = 0
    hidden: int = 0
    intermediate: int = 0  # that a token passes through, over all its experts
    kv_elements: int = 0  # in one layer's keys and values, per token


def model_spec(
    source: Any, key: str, trust_remote_code: bool, lora: LoraConfig | None = None, *, classifier: bool = False
) -> ModelSpec:
    auto_class = transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModelForCausalLM
    loaded = not isinstance(source, str)
    if loaded and not (hasattr(source, "get_input_embeddings") and hasattr(source, "config")):  # loading it says why
        return ModelSpec(loaded)
    config, model = (source.config, source) if loaded else load_on_meta(source, key, trust_remote_code, auto_class)
    if model is None:
        return ModelSpec(loaded, context_length(config))
    if lora is not None and not has_adapters(model):
        with torch.device("meta"):
            model = add_lora(alias(model, "meta"), lora, 0)

    def size(*names: str) -> int:
        return round(fmean(layer_values(config, *names)))

    hidden, heads = size("hidden_size"), size("num_attention_heads") or 1
    intermediate = size("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim") or 4 * hidden
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    embeddings = {weight for layer in layers if layer is not None for weight in layer.parameters() if weight.ndim == 2}
    return ModelSpec(
        loaded,
        context_length(config),
        weights=sum(weight.numel() for weight in model.parameters()),
        trained=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
        embeddings=sum(weight.numel() for weight in embeddings),
        layers=size("num_hidden_layers") or 1,
        hidden=hidden,
        intermediate=intermediate * (size("num_experts_per_tok") or 1),
        kv_elements=2 * (size("num_key_value_heads") or heads) * (size("head_dim") or hidden // heads),
    )


def layer_values(config: Any, *names: str) -> list[int]:
    """The first of these settings that the config has, for each layer or once for all; 0 if it has none."""
    text = config.get_text_config()
    values: list[Any] = []
    for layer in text.per_layer_config if getattr(text, "is_heterogeneous", False) else [text]:
        found = next(filter(None, (getattr(layer, name, None) for name in names)), 0)
        values += found if isinstance(found, list | tuple) else [found]
    return [value if isinstance(value, int) else 0 for value in values]


def context_length(config: Any) -> int | None:
    """The most tokens that the model takes, or None when it states no limit."""
    text = config.get_text_config()
    length = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    if not length or length < 0:
        return None
    scaled = [
        int(rope.get("factor", 1) * (rope.get("original_max_position_embeddings") or length))
        for rope in _rope_parameters(text)
        if rope.get("rope_type") in ("dynamic", "linear", "yarn") and rope.get("factor")
    ]
    return max([length, *scaled])


def packable_length(config: Any) -> int | None:
    """The length past which position encoding depends on the input's total length, as in dynamic RoPE; or None.

    The probe's sequences are too short to show this. Longer sequences run alone, and no packed batch is longer.
    """
    text = config.get_text_config()
    limits = []
    for rope in _rope_parameters(text):
        if "dynamic" in rope.get("rope_type", ""):
            limits.append(text.max_position_embeddings - 1)
        elif rope.get("rope_type") == "longrope":
            limits.append(rope["original_max_position_embeddings"])
    if getattr(text, "attn_temperature_tuning", False):
        limits.append(text.floor_scale - 1)
    return min(limits, default=None)


def _rope_parameters(config: Any) -> list[dict[str, Any]]:
    """One set of parameters, or one for each type of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return [rope for rope in parameters.values() if isinstance(rope, dict)] or [parameters]
