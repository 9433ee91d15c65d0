"""Resumes the checkpoints of releases that trained another set of tensors for the same configuration.

Those loaded some multimodal checkpoints in their text-only class, counted the towers of the others among the trained
weights though text gives them no gradient, and left most fused experts without LoRA.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from rollgrad.models.adapters import PREFIX, unwrapped
from rollgrad.models.text_model import TextOnlyNames, tower_names
from rollgrad.storage.checkpoints import Checkpoints

_ON_EXPERTS = re.compile(r"experts\.(base_layer\.)*lora_")


def may_adapt_experts(checkpoints: Checkpoints) -> bool:
    """False if the run began without LoRA on experts. It goes on as it began."""
    names = checkpoints.mesh.on_rank_zero(checkpoints.weight_names)
    return not names or any(map(_ON_EXPERTS.search, names))


def current_names(models: Mapping[str, Any]) -> Callable[[str], str | None]:
    """For a stored tensor's name that is unknown now: its name today, or None if it is in a tower, now frozen.

    `models` are by the prefix of their tensors' names.
    """
    known = {}
    for key, model in models.items():
        prefix = f"{key}.{PREFIX * (unwrapped(model) is not model)}"
        known[prefix] = TextOnlyNames(model), tuple(f"{name}." for name in tower_names(model))

    def current_name(stored: str) -> str | None:
        weight, slash, moment = stored.partition("/")
        for prefix, (names, towers) in known.items():
            if weight.startswith(prefix):
                name = weight.removeprefix(prefix)
                return None if f"{name}.".startswith(towers) else prefix + names.whole(name) + slash + moment
        return stored

    return current_name
