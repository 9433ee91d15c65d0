"""LoRA through peft: adding adapters, and merging them."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rollgrad.config.schema import LoraConfig
from rollgrad.errors import UserError, first_line
from rollgrad.models.adapters import uncompiled
from rollgrad.models.patches.forwards import has_hooks, is_unpatched
from rollgrad.models.patches.widening import is_experts
from rollgrad.models.quantization import is_4bit


def add_lora(model: Any, lora: LoraConfig, seed: int) -> Any:
    import peft

    linears = {
        name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)
    }
    targets = lora.targets if isinstance(lora.targets, str) else list(lora.targets)
    if isinstance(targets, str) and targets in linears:
        targets = [targets]
    choices = f"This model's linear layers are called: {', '.join(sorted(linears))}."
    for target in [] if isinstance(targets, str) else targets:
        # peft ignores a name that matches nothing, as long as another one does.
        if not any(f".{name}".endswith(f".{target}") for name, _ in model.named_modules()):
            raise UserError(f"model.lora.targets: no module is called {target}. {choices}")
    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets, task_type="CAUSAL_LM")
    # Some routers subclass `nn.Linear` and return a tuple, to which LoRA cannot add.
    config.exclude_modules = {
        name
        for name, module in uncompiled(model).named_modules()
        if isinstance(module, nn.Linear) and type(module).__name__.endswith("Router")
    } or None
    with torch.random.fork_rng(), warnings.catch_warnings(), _seen_as_float32(model):
        # peft sets it for GPT-2's transposed layers by itself, and then warns that it did.
        warnings.filterwarnings("ignore", message=".*fan_in_fan_out.*")
        torch.manual_seed(seed)
        try:
            return peft.get_peft_model(uncompiled(model), config)
        except ValueError as error:
            raise UserError(f"model.lora.targets: {first_line(error)} {choices}") from None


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
    return linear | {weight for module in experts for weight in module.parameters(recurse=False) if weight.ndim == 3}
