"""The two parts of a multimodal model: the text model, and the towers with their projectors.

Each function takes a transformers model, with or without peft's wrapper. A text-only model has no towers.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from rollgrad.models.adapters import uncompiled, unwrapped

_TOWER_CONFIGS = ("vision_config", "audio_config")


def is_multimodal(config: Any) -> bool:
    has_tower = any(getattr(config, name, None) for name in _TOWER_CONFIGS)
    return has_tower or getattr(config, "model_type", None) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def text_decoder(model: Any) -> Any:
    """The module that holds the text layers. For a text-only model that is the model itself."""
    hf_model = uncompiled(unwrapped(model))
    return hf_model.get_decoder() if is_multimodal(hf_model.config) else hf_model


def text_modules(model: Any) -> set[nn.Module]:
    """The text decoder, the input embeddings and the LM head, with all that is in them."""
    hf_model, decoder = uncompiled(unwrapped(model)), text_decoder(model)
    if decoder is hf_model and not is_multimodal(hf_model.config):
        return set(hf_model.modules())
    parts = decoder, hf_model.get_input_embeddings(), hf_model.get_output_embeddings()
    # A few models, such as Phi-4 and GIT, keep their towers inside the decoder.
    configs = [config for name in _TOWER_CONFIGS if (config := getattr(hf_model.config, name, None))]
    inside = [module for module in decoder.modules() if any(vars(module).get("config") is each for each in configs)]
    text = {module for part in parts if part is not None for module in part.modules()}
    return text - {module for tower in inside for module in tower.modules()}


def tower_weights(model: Any) -> set[Tensor]:
    """The weights outside the text model, with those of any adapters there."""
    text = {weight for module in text_modules(model) for weight in module.parameters(recurse=False)}
    return set(unwrapped(model).parameters()) - text


def freeze_towers(model: Any) -> None:
    for weight in tower_weights(model):
        weight.requires_grad_(False)


def tower_names(model: Any) -> list[str]:
    """The outermost modules and weights that have nothing of the text model in them, by name."""
    text = text_modules(model)

    def visit(module: nn.Module, prefix: str) -> Iterator[str]:
        if module not in text:
            yield from (prefix + name for name, _ in module.named_parameters(recurse=False))
        for name, child in module.named_children():
            yield from [prefix + name] if text.isdisjoint(child.modules()) else visit(child, f"{prefix}{name}.")

    return list(visit(uncompiled(unwrapped(model)), ""))


class TextOnlyNames:
    """Translates between the names in a multimodal model, and those in the text-only class of the same checkpoint."""

    def __init__(self, model: Any) -> None:
        hf_model = uncompiled(unwrapped(model))
        self._prefixes: dict[str, str] = {}
        if text_decoder(model) is not hf_model:
            names = {module: name for name, module in hf_model.named_modules()}
            self._prefixes["model"] = names[hf_model.get_input_embeddings()].rpartition(".")[0]
            self._prefixes["lm_head"] = names.get(hf_model.get_output_embeddings(), "lm_head")

    def whole(self, name: str) -> str:
        return _with_prefix(name, self._prefixes)

    def text_only(self, name: str) -> str:
        return _with_prefix(name, {whole: own for own, whole in self._prefixes.items()})


def _with_prefix(name: str, replacements: dict[str, str]) -> str:
    found = (new + name.removeprefix(old) for old, new in replacements.items() if f"{name}.".startswith(f"{old}."))
    return next(found, name)
