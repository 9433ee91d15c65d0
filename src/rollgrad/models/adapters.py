"""peft adapters of any method: finding them in a model, and refusing those that cannot be run or trained."""

import sys
from typing import Any

from torch import nn

from rollgrad.errors import UserError

PREFIX = "base_model.model."  # of every name in peft's wrapper, and in an adapter's file


def unwrapped(model: Any) -> Any:
    """The transformers model inside a `PeftModel`. Anything else is returned as it is."""
    # peft takes seconds to import, and no model has its adapters unless something has imported it.
    is_wrapped = "peft" in sys.modules and isinstance(uncompiled(model), sys.modules["peft"].PeftModel)
    return model.get_base_model() if is_wrapped else model


def uncompiled(model: Any) -> Any:
    """The model inside the wrapper that `torch.compile` returns. Anything else is returned as it is."""
    return getattr(model, "_modules", {}).get("_orig_mod", model)


def has_adapters(model: nn.Module) -> bool:
    """Whether it is a `PeftModel`, or a plain model into whose layers adapters were put."""
    return bool(adapter_configs(model))


def adapter_configs(model: Any) -> dict[str, Any]:
    """By adapter name. A model whose adapters were unloaded may still have their configs, which do not count."""
    return getattr(model, "peft_config", {}) if unwrapped(model) is not model or adapter_layers(model) else {}


def adapter_layers(model: nn.Module) -> list[Any]:
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    return [module for module in model.modules() if isinstance(module, tuners.BaseTunerLayer)] if tuners else []


def is_parameter_adapter(module: nn.Module) -> bool:
    """Whether it is peft's LoRA on one parameter of a module, such as the fused weight of its experts."""
    lora = sys.modules.get("peft.tuners.lora")
    return lora is not None and isinstance(module, lora.ParamWrapper)


def active_adapters(model: Any) -> list[str]:
    names = [name for layer in adapter_layers(model) for name in layer.active_adapters]
    return list(dict.fromkeys(names)) or model.active_adapters


def belongs_to_adapter(name: str, configs: dict[str, Any]) -> bool:
    """Whether a tensor is an adapter's own, and not the base's. peft keeps those under the adapter's name."""
    return not configs.keys().isdisjoint(name.split(".")[1:])


def rewrites_base(config: Any) -> bool:
    """Whether its initialisation moves a part of the base's weights into the adapter, as PiSSA does."""
    init = str(getattr(config, "init_lora_weights", "")).lower()
    return init.startswith(("pissa", "olora", "corda", "astra", "loftq", "lora_ga"))


def disable_adapters(model: Any) -> None:
    if unwrapped(model) is not model:
        model.base_model.disable_adapter_layers()
        return
    for module in list(model.modules())[1:]:
        if hasattr(module, "adapter_layer_names"):  # tuner layers, and the wrappers for modules_to_save
            module.enable_adapters(False)


def check_runnable(config: Any, key: str) -> None:
    """Refuses the methods that need peft's own forward pass, which knows nothing of packing or of the KV cache."""
    if config.is_prompt_learning:
        method = "prompt-tuning"
    elif getattr(config, "alora_invocation_tokens", None):
        method = "aLoRA"
    elif config.peft_type in ("XLORA", "POLY", "SHADOW"):
        method = config.peft_type.value
    else:
        return
    raise UserError(f"{key}: rollgrad cannot run {method} adapters. Use LoRA.")


def check_trainable(model: Any, key: str) -> None:
    """Refuses adapters that would get no gradient, or whose saved form would not be the model that was trained."""
    layers = adapter_layers(model)
    if isinstance(model, sys.modules["peft"].PeftMixedModel):
        raise UserError(f"{key}: peft cannot save a PeftMixedModel. Pass a PeftModel.")
    if any(layer.disable_adapters for layer in layers):
        raise UserError(f"{key}: its adapter is disabled. Call model.base_model.enable_adapter_layers() first.")
    if any(layer.merged for layer in layers):
        raise UserError(f"{key}: its adapter is merged, so it would get no gradient. Call model.unmerge_adapter().")
    if len(active := active_adapters(model)) > 1:
        raise UserError(
            f"{key}: the adapters {', '.join(active)} are active together, and a saved model has one. Choose it with "
            "model.set_adapter(name)."
        )
    if unwrapped(unwrapped(model)) is not unwrapped(model) or _has_stray_layers(model, active[0]):
        raise UserError(
            f"{key}: peft was applied to this model twice, so its saved adapter would not load as it was trained. "
            "Load the base again, and apply peft once."
        )


def _has_stray_layers(model: Any, adapter: str) -> bool:
    """Whether it has LoRA layers that the adapter's config does not name, which a reader would skip."""
    import peft

    hf_model, config = unwrapped(model), adapter_configs(model)[adapter]
    head = hf_model.get_output_embeddings()  # which peft adapts unasked, to keep it tied
    return any(
        isinstance(layer, peft.tuners.lora.Linear)
        and adapter in layer.lora_A
        and layer is not head
        and not peft.tuners.tuners_utils.check_target_module_exists(config, name)
        for name, layer in hf_model.named_modules()
    )
