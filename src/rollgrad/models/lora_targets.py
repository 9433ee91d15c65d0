"""What `model.lora.targets` names in a model: its linear layers, and the weights of its fused experts."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from rollgrad.config.schema import LoraConfig
from rollgrad.errors import UserError
from rollgrad.models.adapters import adapter_layers, uncompiled
from rollgrad.models.text_model import TextOnlyNames, is_multimodal, text_modules

log = logging.getLogger(__name__)

ALL_LINEAR = "all-linear"


@dataclass(frozen=True)
class LoraTargets:
    """By their full names."""

    modules: list[str]
    experts: list[str]  # [experts, ..., ...] weights
    excluded: set[str]  # modules that a target may match, and that LoRA cannot wrap
    pattern: str | list[str]  # the user's own targets, without the names that only experts have
    choices: str  # for an error message


def find_targets(model: Any, lora: LoraConfig, *, towers: bool) -> LoraTargets:
    """In a multimodal model they mean the text model, unless `towers`. Its text-only class's names match too."""
    model = uncompiled(model)
    text, names = text_modules(model), TextOnlyNames(model)
    modules = {name: module for name, module in model.named_modules() if name and (towers or module in text)}
    linear = [name for name, module in modules.items() if isinstance(module, nn.Linear | Conv1D)]
    experts = [
        f"{name}.{leaf}"
        for name, module in modules.items()
        for leaf, weight in module.named_parameters(recurse=False)
        if name.endswith("experts") and weight.ndim == 3 and not leaf.endswith("bias")
    ]
    # Some subclasses of `nn.Linear` return a tuple or another shape, to which LoRA cannot add.
    unfit = {name for name in linear if type(modules[name]).__name__.endswith(("Router", "GroupedLinear"))}
    holders = {name.rpartition(".")[0] for name in experts}
    leaves = sorted({name.rpartition(".")[2] for name in (*linear, *experts)})
    offered = [leaf for leaf in leaves if not _peft_refuses(model, leaf)]
    choices = f"This model's linear layers are called: {', '.join(offered)}."
    if "gate_up_proj" in leaves:
        choices += " gate_proj and up_proj name gate_up_proj only together."

    given = _peft_defaults(model, choices) if lora.targets is None else lora.targets
    pattern = given if isinstance(given, str) else list(given)
    if isinstance(pattern, str) and (pattern in leaves or (experts and pattern == "experts")):
        pattern = [pattern]
    if isinstance(pattern, str) and pattern.lower() == ALL_LINEAR:
        head = model.get_output_embeddings()
        unfit |= {name for name in linear if _peft_refuses(model, name)}
        found = [name for name in linear if modules[name] is not head and name not in unfit]
        return LoraTargets(found, experts, unfit, pattern, choices)

    def matcher(targets: str | list[str]) -> Callable[[str], bool]:
        try:
            regex = re.compile(
                targets if isinstance(targets, str) else rf"(.*\.)?({'|'.join(map(re.escape, targets))})"
            )
        except re.error as error:
            raise UserError(f"model.lora.targets is no valid regex: {error}. Correct it, or give a list.") from None
        return lambda name: bool(regex.fullmatch(name) or regex.fullmatch(names.text_only(name)))

    matches = matcher(pattern)
    if any(any(map(matches, _halves(name))) and not _is_named(name, matches) for name in experts):
        log.warning("model.lora.targets: the experts fuse gate_proj and up_proj. Name both, or they get neither.")
    experts = [name for name in experts if _is_named(name, matches)]
    wrappable = [name for name in modules if name not in holders]
    if not isinstance(pattern, str):
        # peft ignores a name that matches nothing, as long as another one does.
        others = [target for target in pattern if not any(map(matcher([target]), wrappable))]
        aliases = [alias for name in experts for alias in (name, name.rpartition(".")[0], *_halves(name))]
        if unknown := [target for target in others if not any(map(matcher([target]), aliases))]:
            where = " in the text model" * (is_multimodal(model.config) and not towers)
            raise UserError(f"model.lora.targets: no module{where} is called {unknown[0]}. {choices}")
        pattern = [target for target in pattern if target not in others]
    found = [_inner_linear(name, modules[name]) for name in wrappable if matches(name) and name not in unfit]
    return LoraTargets(list(dict.fromkeys(found)), experts, unfit | set(filter(matches, holders)), pattern, choices)


def unadapted_experts(model: Any) -> list[str]:
    """The classes of the modules that hold experts' weights themselves, and are not wrapped by an adapter."""
    wrapped = {layer.get_base_layer() for layer in adapter_layers(model)}
    holders = [m for m in text_modules(model) - wrapped if any(w.ndim > 1 for w in m.parameters(recurse=False))]
    return sorted({kind for module in holders if "Expert" in (kind := type(module).__name__) and "Router" not in kind})


def _peft_defaults(model: Any, choices: str) -> list[str]:
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as DEFAULTS

    for config in (model.config, model.config.get_text_config()):
        if config.model_type in DEFAULTS:
            return DEFAULTS[config.model_type]
    raise UserError(f"model.lora.targets: peft has no default for {model.config.model_type}. Name them. {choices}")


def _peft_refuses(model: Any, name: str) -> bool:
    """As it does Mamba's output projection in some families, whose kernels read the weight and skip the layer."""
    from peft.tuners import tuners_utils

    try:
        tuners_utils._check_lora_target_modules_mamba(SimpleNamespace(peft_type="LORA"), model, name.rpartition(".")[2])
    except ValueError:
        return True
    return False


def _is_named(weight: str, matches: Callable[[str], bool]) -> bool:
    """By its own name, by its module's, or by those of both projections that are fused in it."""
    return matches(weight) or matches(weight.rpartition(".")[0]) or all(map(matches, _halves(weight)))


def _halves(weight: str) -> list[str]:
    return [weight.replace("gate_up_proj", half) for half in ("gate_proj", "up_proj")]


def _inner_linear(name: str, module: nn.Module) -> str:
    """Gemma 4's towers wrap each projection in a module that clips it."""
    children = dict(module.named_children())
    return f"{name}.linear" if children.keys() == {"linear"} and isinstance(children["linear"], nn.Linear) else name
