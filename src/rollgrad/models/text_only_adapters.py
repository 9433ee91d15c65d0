"""Fits an adapter that was made on a checkpoint's text-only class to the checkpoint's own, multimodal class."""

import copy
import re
from collections.abc import Collection
from typing import Any

from rollgrad.models.adapters import PREFIX
from rollgrad.models.text_model import TextOnlyNames, text_modules


def renamed_tensors(stored: Collection[str], base: Any) -> dict[str, str] | None:
    """The name in `base` for each name in an adapter's file. None unless the file has the text-only class's names."""
    names, own = TextOnlyNames(base), {name for name, _ in base.named_modules()}
    # Two levels down, as in `model.layers`, the names of the two classes differ.
    stems = {re.sub(r"^(lm_head|[^.]*\.[^.]*).*", r"\1", name.removeprefix(PREFIX)) for name in stored}
    if not any(stem not in own and names.whole(stem) in own for stem in stems):
        return None
    return {name: PREFIX + names.whole(name.removeprefix(PREFIX)) for name in stored}


def renamed_config(config: Any, base: Any) -> Any:
    """It names by their full names in `base` the modules that it named in the text-only class, and none in a tower."""
    from peft.tuners.tuners_utils import check_target_module_exists

    names, text, new = TextOnlyNames(base), text_modules(base), copy.deepcopy(config)
    modules = {name: names.text_only(name) for name, module in base.named_modules() if module in text}

    def matching(suffixes: Collection[str]) -> list[str]:
        ends = tuple(f".{suffix}" for suffix in suffixes)
        return [name for name, old in modules.items() if f".{old}".endswith(ends)]

    if config.target_modules == "all-linear":  # as transformers' own `add_adapter` may leave it
        head = base.get_output_embeddings()
        linear = [
            name for name, module in base.named_modules() if hasattr(module, "in_features") and module is not head
        ]
        new.target_modules = {name for name in linear if name in modules}
    elif config.target_modules:
        is_target = {name: check_target_module_exists(config, old) for name, old in modules.items()}
        new.target_modules = {name for name, found in is_target.items() if found}
    for field in ("exclude_modules", "layers_to_transform", "layers_pattern"):  # they have had their effect
        if getattr(config, field, None) is not None:
            setattr(new, field, None)
    for field in ("modules_to_save", "feedforward_modules"):
        if isinstance(suffixes := getattr(config, field, None), list | set):
            setattr(new, field, type(suffixes)(matching(suffixes)))
    if getattr(config, "target_parameters", None):
        new.target_parameters = [names.whole(name) for name in config.target_parameters]
    for field in ("rank_pattern", "alpha_pattern", "trainable_token_indices"):
        if isinstance(by_name := getattr(config, field, None), dict):
            # Each key matches the end of a name, so it can do without the part that differs.
            setattr(new, field, {re.sub(r"^\^?model\\?\.", "", key): value for key, value in by_name.items()})
    return new
