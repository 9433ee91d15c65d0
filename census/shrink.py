"""Makes a tiny random model of any type in transformers, with each kind of layer that the full-sized one has."""

import dataclasses
import re
from collections.abc import Iterator
from itertools import count
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.models.auto import modeling_auto

from census.sizes import BOS, DEPTHS, EOS, HEADS, HIDDEN, OVERRIDES, SIZES, VOCABULARY

CAUSAL = list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MULTIMODAL = list(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)  # some types are in both
MAX_PARAMETERS = 30_000_000  # a size that `SIZES` misses must not fill the memory
NOISE = 0.08

_SPECIAL_IDS = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS, "decoder_start_token_id": BOS}
_NEEDED = (  # some defaults leave these out, though the model cannot be built without them
    *("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts"),
    *("indexer_n_heads", "indexer_head_dim", "indexer_budget"),
)
_MAX_LAYER_KINDS = 6


def tiny_model(model_type: str, *, seed: int = 0, **changes: Any) -> Any:
    """In eval mode, and with its towers if the type is multimodal. `changes` are arguments of its config."""
    config = tiny_config(model_type, **changes)
    with torch.device("meta"):
        parameters = auto_class(model_type).from_config(config).num_parameters()
    if parameters > MAX_PARAMETERS:
        raise ValueError(f"it still has {parameters:,} parameters")
    torch.manual_seed(seed)
    model = auto_class(model_type).from_config(config, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # A fresh recurrence forgets its state within a token or barely writes to it, which would hide a wrong one.
            if name.endswith(("A_log", "dt_bias")):
                weight.fill_(-2.0 if name.endswith("A_log") else 0.0)
            # Fresh models attend almost evenly and have zero biases, which would hide most other mistakes.
            if weight.is_floating_point():
                weight += NOISE * torch.randn_like(weight)
    return model.eval()


def auto_class(model_type: str) -> Any:
    return transformers.AutoModelForImageTextToText if model_type in MULTIMODAL else transformers.AutoModelForCausalLM


def tiny_config(model_type: str, **changes: Any) -> Any:
    default = transformers.AutoConfig.for_model(model_type)
    return type(default)(**_settings(default, count(VOCABULARY - 1, -1)) | changes)


def tiny_tokenizer() -> Any:
    """Its words are the ids themselves: "5 17" is [5, 17]."""
    core = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, unk_token="0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    eos = transformers.AddedToken(str(EOS), single_word=True)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=eos, pad_token=eos)


def _settings(default: Any, free_ids: Iterator[int]) -> dict[str, Any]:
    """The arguments that make a tiny config of the class of `default`. Sizes that the class derives are left to it."""
    declared = {field.name: field.default for field in dataclasses.fields(default)}
    values = {name: vars(default).get(default.attribute_map.get(name, name)) for name in declared}
    settings: dict[str, Any] = {}
    for name, declared_value in declared.items():
        value = values[name]
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = type(value)(**_inherited(value) | _settings(value, free_ids))
        elif name in _SPECIAL_IDS:
            settings[name] = _SPECIAL_IDS[name]
        elif name == "is_decoder":
            settings[name] = True
        elif value is None and name in _NEEDED:
            settings[name] = SIZES[name]
        elif name == "vision_feature_layer" and isinstance(value, list):
            settings[name] = [layer % 2 for layer in value]
        elif not isinstance(value, int) or isinstance(value, bool):
            continue
        elif re.search(r"_id$|_token_index$", name) and value >= VOCABULARY:
            settings[name] = next(free_ids)
        elif name in SIZES:
            settings[name] = min(value, SIZES[name])
        elif declared_value == value and re.search(r"(_dim|hidden_size|intermediate_size)$", name):
            settings[name] = min(value, HIDDEN)
    if "kv_lora_rank" in declared:  # latent attention has no grouped heads, and derives its head size
        settings["num_key_value_heads"] = HEADS
        settings.pop("head_dim", None)
    return settings | _layers(values, declared) | OVERRIDES.get(default.model_type, {})


def _inherited(config: Any) -> dict[str, Any]:
    """The switches that a parent config has set on this sub-config."""
    return {
        field.name: value
        for field in dataclasses.fields(config)
        if isinstance(value := vars(config).get(field.name), bool | str) and value != field.default
    }


def _layers(values: dict[str, Any], declared: dict[str, Any]) -> dict[str, Any]:
    """The depth, and the lists that have an entry for each layer. A layer's kind is its entries in all of them."""
    depths = [name for name in DEPTHS if name in declared and isinstance(values.get(name), int)]
    if not depths:
        return {}
    lists = {
        name: [SIZES.get(name, entry) for entry in value]
        for name in declared
        if isinstance(value := values.get(name), list | tuple) and len(value) == values[depths[0]] > 3
        if len(set(map(str, value))) <= _MAX_LAYER_KINDS  # or it lists layers, and not their kinds
    }
    kinds = list(dict.fromkeys(zip(*lists.values(), strict=True))) or [()]
    layers = kinds * 2 if len(kinds) <= 2 else kinds
    shortened = {name: [layer[index] for layer in layers] for index, name in enumerate(lists)}
    return dict.fromkeys(depths, len(layers)) | shortened
