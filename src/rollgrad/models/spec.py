"""A model's size and length limits, read from its configuration without loading a weight."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from rollgrad.config.schema import LoraConfig
from rollgrad.models.loading import load_on_meta
from rollgrad.models.lora import add_lora, has_adapters


@dataclass(frozen=True)
class ModelSpec:
    weights: int
    trained: int
    embeddings: int  # of the weights: the input's and the head's, which stay in float32
    loaded: bool  # whether the weights are in memory already
    context_length: int | None
    layers: int
    hidden: int
    intermediate: int  # that a token passes through, over all its experts
    kv_elements: int  # in one layer's keys and values, per token


def model_spec(
    source: Any, key: str, trust_remote_code: bool, lora: LoraConfig | None = None, *, classifier: bool = False
) -> ModelSpec:
    auto_class = transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModelForCausalLM
    loaded = not isinstance(source, str)
    model = source if loaded else load_on_meta(source, key, trust_remote_code, auto_class)
    if not hasattr(model, "get_input_embeddings"):  # loading it says why
        return ModelSpec(0, 0, 0, loaded, None, 0, 0, 0, 0)
    config = model.config.get_text_config()
    if lora is not None and not has_adapters(model):
        with torch.device("meta"):
            model = add_lora(_meta_copy(model), lora, 0)

    def size(*names: str, default: int = 0) -> int:
        values = (getattr(config, name, None) for name in names)
        found = next((value for value in values if value), default)
        return max(found) if isinstance(found, list | tuple) else int(found)

    hidden, heads = size("hidden_size"), size("num_attention_heads", default=1)
    intermediate = size("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
    embeddings = [
        layer.weight for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None
    ]
    return ModelSpec(
        weights=sum(weight.numel() for weight in model.parameters()),
        trained=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
        embeddings=sum({id(weight): weight.numel() for weight in embeddings}.values()),
        loaded=loaded,
        context_length=context_length(model.config),
        layers=size("num_hidden_layers", default=1),
        hidden=hidden,
        intermediate=intermediate * size("num_experts_per_tok", default=1),
        kv_elements=2 * size("num_key_value_heads", default=heads) * size("head_dim", default=hidden // heads),
    )


def _meta_copy(model: Any) -> Any:
    weights = {id(weight): torch.nn.Parameter(weight.to("meta"), weight.requires_grad) for weight in model.parameters()}
    return copy.deepcopy(model, weights)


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
