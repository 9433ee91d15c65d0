"""A model's size and length limits, read from its configuration without loading a weight."""

import logging
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rollgrad.config.schema import LoraConfig, ModelConfig
from rollgrad.errors import UserError
from rollgrad.models.adapters import adapter_configs, belongs_to_adapter, has_adapters
from rollgrad.models.loading import DEQUANTIZED, load_on_meta
from rollgrad.models.lora import add_lora
from rollgrad.models.policy import alias
from rollgrad.models.quantization import is_4bit
from rollgrad.models.text_model import text_modules, tower_weights
from rollgrad.models.weight_files import stored_dtypes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSpec:
    """A size that could not be read is 0. Where layers differ, a size is their mean."""

    device: str | None  # the type of the device that holds the weights, if they are loaded already
    context_length: int | None = None
    weights: int = 0
    trained: int = 0
    adapters: int = 0  # of the weights
    towers: int = 0  # of the base's weights: those outside the text model
    frozen_towers: int = 0  # of those
    embeddings: int = 0  # of the base's weights: the input's and the head's
    linear: int = 0  # of the base's weights: those of the other linear layers, which can be quantized
    largest_weight: int = 0  # in a layer
    stored_bytes: int = 4  # for each weight, in its files or as it is loaded
    is_4bit: bool = False
    is_dense: bool = False  # known to have no experts
    vocabulary: int = 0
    layers: int = 1
    hidden: int = 0
    kv_layers: int = 1  # those that have keys and values of their own
    state_elements: int = 0  # in the convolutions' and scans' states of all layers, for one sequence
    # For one token in one layer:
    norms: int = 2  # over the hidden state
    query_elements: int = 0
    kv_elements: int = 0  # in the keys and the values
    head_norm_elements: int = 0  # in the inputs of any norms of queries and keys
    mlp_elements: int = 0  # that the MLP, or the experts that it passes through, save for the backward pass

    @property
    def loaded(self) -> bool:
        return self.device is not None

    @property
    def base(self) -> int:
        return self.weights - self.adapters

    @property
    def is_full(self) -> bool:
        """Whether all of the text model trains."""
        return self.trained + self.frozen_towers == self.weights


def policy_spec(settings: ModelConfig) -> ModelSpec:
    """The spec of the model to train."""
    spec = model_spec(settings.name, "model.name", settings.trust_remote_code, settings.lora, settings.train_vision)
    if settings.quantize and spec.weights and not spec.adapters:
        raise UserError("model.quantize: 4-bit weights cannot be trained. Set model.lora={}, or remove the key.")
    if settings.quantize and spec.linear < (spec.base - spec.embeddings) / 2:
        log.warning("model.quantize applies to linear layers only. This model's experts stay as they are.")
    return spec


def model_spec(
    source: Any,
    key: str,
    trust_remote_code: bool,
    lora: LoraConfig | None = None,
    train_vision: bool = False,
    *,
    classifier: bool = False,
) -> ModelSpec:
    loaded = not isinstance(source, str)
    if loaded and not (hasattr(source, "get_input_embeddings") and hasattr(source, "config")):  # loading it says why
        return ModelSpec("cpu")
    config, model = (
        (source.config, source) if loaded else load_on_meta(source, key, trust_remote_code, classifier=classifier)
    )
    device = next(source.parameters()).device.type if loaded else None
    if model is None:
        return ModelSpec(device, context_length(config))
    quantization = config.to_dict().get("quantization_config") or {}
    stored = max(model.parameters(), key=Tensor.numel).dtype if loaded else _stored_dtype(config)
    if lora is not None and not has_adapters(model):
        with torch.device("meta"):
            model = add_lora(alias(model, "meta"), lora, 0, towers=train_vision)

    def size(*names: str) -> int:
        return round(fmean(layer_values(config, *names)))

    hidden, heads, layers = size("hidden_size"), size("num_attention_heads") or 1, size("num_hidden_layers") or 1
    head_dim, kv_heads = size("head_dim") or hidden // heads, size("num_key_value_heads") or heads
    intermediate = size("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim") or 4 * hidden
    counts = {weight: _count(weight) for weight in model.parameters()}
    adapters = {w for name, w in model.named_parameters() if belongs_to_adapter(name, adapter_configs(model))}
    ends = [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]
    embeddings = {weight for layer in ends for weight in layer.parameters() if weight.ndim == 2} - adapters
    linear = {module.weight for module in model.modules() if isinstance(module, nn.Linear | Conv1D)}
    text, towers = text_modules(model), tower_weights(model)
    trained = {weight for weight in counts if weight.requires_grad and (train_vision or weight not in towers)}
    modules = {name: type(module).__name__ for name, module in model.named_modules() if module in text}
    states = sum(map(_state_elements, text))
    norms = [name for name, kind in modules.items() if kind.endswith("Norm")]
    head_norms = [name for name in norms if re.search(r"\.[qkv]_(layer)?norm$", name)]
    is_gated = any(
        re.search(r"gate_(up_)?proj|\.w3\.", name) for name, w in model.named_parameters() if w not in towers
    )
    # The tanh form of GELU that transformers writes out saves three tensors more.
    mlp_tensors = 2 + is_gated + 3 * ("NewGELUActivation" in modules.values())
    return ModelSpec(
        device,
        context_length(config),
        weights=sum(counts.values()),
        trained=sum(counts[weight] for weight in trained),
        adapters=sum(counts[weight] for weight in adapters),
        towers=sum(counts[weight] for weight in towers - adapters),
        frozen_towers=sum(counts[weight] for weight in towers - adapters - trained),
        embeddings=sum(counts[weight] for weight in embeddings),
        linear=sum(counts[weight] for weight in linear - embeddings - adapters),
        largest_weight=max((count for weight, count in counts.items() if weight not in embeddings), default=0),
        stored_bytes=max(stored.itemsize, 2) if quantization.get("quant_method") not in DEQUANTIZED or loaded else 4,
        is_4bit=bool(quantization.get("load_in_4bit")),
        is_dense=not any(re.search("(?i)expert|router|moe", name + kind) for name, kind in modules.items()),
        vocabulary=size("vocab_size"),
        layers=layers,
        hidden=hidden,
        kv_layers=min(sum(map(_has_keys, text)), layers) if states else layers - size("num_kv_shared_layers"),
        state_elements=states,
        norms=(len(norms) - len(head_norms)) // layers,
        query_elements=heads * head_dim,
        kv_elements=2 * kv_heads * head_dim,
        head_norm_elements=sum((heads if ".q_" in name else kv_heads) * head_dim for name in head_norms) // layers,
        mlp_elements=mlp_tensors * intermediate * (size("num_experts_per_tok") or 1),
    )


def _has_keys(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Attention") and not hasattr(module, "A_log")


def _state_elements(module: Any) -> int:
    """What a short convolution, a gated delta rule or a Mamba scan remembers of one sequence."""
    if isinstance(module, nn.Conv1d):
        return module.weight.numel() - len(module.weight)
    if (decays := module._parameters.get("A_log")) is None:
        return 0
    # One decay for each head, or in Mamba-1 for each element.
    sizes = [getattr(module, name, 1) for name in ("head_k_dim", "head_v_dim", "head_dim", "ssm_state_size")]
    return decays.numel() * (math.prod(sizes) if decays.ndim == 1 else 1)


def _stored_dtype(config: Any) -> torch.dtype:
    """That of the files if they are here, and else what the config says."""
    with suppress(OSError, ValueError, KeyError, SafetensorError):  # loading them will say what is wrong
        if dtypes := stored_dtypes(config.name_or_path, None, fetch=False):
            return dtypes.usual
    return config.dtype or torch.float32


def _count(weight: Any) -> int:
    return weight.quant_state.shape.numel() if is_4bit(weight) else weight.numel()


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
