"""LoRA through peft: adding adapters, and merging them."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rollgrad.config.schema import LoraConfig
from rollgrad.errors import UserError, first_line
from rollgrad.models.adapters import rewrites_base, uncompiled
from rollgrad.models.lora_targets import find_targets
from rollgrad.models.patches.forwards import has_hooks, is_unpatched
from rollgrad.models.patches.widening import is_experts
from rollgrad.models.quantization import is_4bit
from rollgrad.models.text_model import is_multimodal, tower_weights


def add_lora(model: Any, lora: LoraConfig, seed: int, *, towers: bool = False) -> Any:
    """With `towers`, the targets also match in those of a multimodal model."""
    import peft

    targets = find_targets(model, lora, towers=towers)
    experts = targets.experts if lora.experts else []
    # peft would match a short name in the towers too, and in some families it reads one as that of the experts.
    by_full_names = is_multimodal(model.config) or experts != targets.experts
    if not targets.modules and not experts and (by_full_names or not targets.pattern):
        cure = "It names only experts, which are not adapted. " * bool(targets.experts)
        raise UserError(f"model.lora.targets matches nothing to adapt. {cure}{targets.choices}")
    options = {"target_parameters": experts or None} | lora.options
    by_full_names &= "layers_to_transform" not in options  # which peft does not apply to a full name
    try:
        modules = targets.modules if by_full_names else targets.pattern
        config = peft.LoraConfig(
            r=lora.rank, lora_alpha=lora.alpha, target_modules=modules, task_type="CAUSAL_LM", **options
        )
    except (TypeError, ValueError) as error:
        raise UserError(f"model.lora.options: {first_line(error)}. They are arguments of peft's LoraConfig.") from None
    if rewrites_base(config):
        raise UserError(
            f"model.lora.options: init_lora_weights={config.init_lora_weights} rewrites the base's weights. Apply it "
            "with peft.get_peft_model, and pass that model."
        )
    config.exclude_modules = config.exclude_modules or (None if by_full_names else targets.excluded or None)
    reads_base = options.keys() - {"target_parameters", "use_rslora", "lora_dropout", "rank_pattern", "alpha_pattern"}
    with torch.random.fork_rng(), warnings.catch_warnings(), nullcontext() if reads_base else _seen_as_float32(model):
        # peft sets `fan_in_fan_out` for GPT-2's transposed layers by itself, and a regex may name only experts.
        warnings.filterwarnings("ignore", message=".*(fan_in_fan_out|no module was matched|no modules were excluded).*")
        torch.manual_seed(seed)
        try:
            adapted = peft.get_peft_model(uncompiled(model), config)
        except ValueError as error:
            raise UserError(f"model.lora.targets: {first_line(error)} {targets.choices}") from None
    if by_full_names:  # peft has shortened them
        adapted.peft_config["default"].target_modules = set(adapted.targeted_module_names)
    return adapted


@contextmanager
def _seen_as_float32(model: nn.Module) -> Iterator[None]:
    """peft rounds a new adapter's weights to the dtype of the layer that it wraps, and reads none of that layer's."""
    narrow = {w: w.data for w in model.parameters() if w.dtype in (torch.bfloat16, torch.float16) and not is_4bit(w)}
    try:
        for weight in narrow:
            weight.data = weight.new_zeros((), dtype=torch.float32).expand(weight.shape)
        yield
    finally:
        for weight, data in narrow.items():
            weight.data = data


def is_linear(module: nn.Module) -> bool:
    return is_unpatched(module, nn.Linear) or is_unpatched(module, Conv1D)


def is_mergeable(module: Any) -> bool:
    """Whether it is a plain LoRA layer, which computes just what its merged weight does."""
    lora = sys.modules.get("peft.tuners.lora")
    return (
        lora is not None
        and is_unpatched(module, lora.Linear)
        and is_linear(module.base_layer)
        and not has_hooks(module.base_layer)
        and not (module.lora_variant or module.merged or any(module.lora_bias.values()))
    )


def merged_weight(layer: Any) -> Tensor:
    """The [out, in] weight of a linear or LoRA layer. The frozen weight is never written to."""
    base = getattr(layer, "base_layer", layer)
    weight = base.weight if isinstance(base, nn.Linear) else base.weight.T
    if base is not layer and not layer.disable_adapters:
        for name in layer.active_adapters:
            if name in layer.lora_A:
                down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
                with torch.autocast(weight.device.type, enabled=False):
                    weight = torch.addmm(weight.to(up.dtype), up, down, alpha=layer.scaling[name])
    return weight


def autocast_weights(model: Any) -> set[Tensor]:
    """The base's weights that are only ever read in bfloat16 when that is the arithmetic's dtype."""
    head = model.get_output_embeddings()
    kept = set(head.modules()) if head is not None else set()
    # Routers may be read outside autocast, and the head may be tied to the embeddings.
    linear = {
        module.weight
        for name, module in model.named_modules()
        if is_linear(module) and module not in kept and not re.search(r"lora_|router|(^|\.)gate($|\.)", name)
    }
    experts = filter(is_experts, model.modules())
    fused = {weight for module in experts for weight in module.parameters(recurse=False) if weight.ndim == 3}
    return (linear | fused) - tower_weights(model)  # a frozen tower is saved again, to the bit
