"""The tensors of a checkpoint that a loaded model does not hold by themselves, and that are saved with it again."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from rollgrad.models.text_model import is_multimodal
from rollgrad.models.weight_files import weight_files


@dataclass(frozen=True)
class CarriedTensors:
    """By their names in the checkpoint."""

    # Those that the model's class has no place for, such as a multi-token prediction head. They map their files.
    unused: Mapping[str, Tensor] = field(default_factory=dict)
    tied: Mapping[str, str] = field(default_factory=dict)  # second copies of tied weights, with the weight's own name


def carried_tensors(hf_model: Any, *, as_loaded: bool) -> CarriedTensors:
    """All of a multimodal checkpoint, if the model is `as_loaded`. Of any other, what its class skips by name."""
    keeps_all = as_loaded and is_multimodal(hf_model.config)
    skipped = getattr(hf_model, "_keys_to_ignore_on_load_unexpected", None) or ()
    source, conversions = getattr(hf_model, "name_or_path", ""), getattr(hf_model, "_weight_conversions", None)
    if not source or conversions is None or not (keeps_all or skipped):
        return CarriedTensors()
    conversions = deepcopy(conversions)  # they remember what they have matched
    renamings, converters = ([c for c in conversions if isinstance(c, k)] for k in (WeightRenaming, WeightConverter))
    held, unused, tied = hf_model.state_dict(keep_vars=True), {}, {}
    first_names = {weight: name for name, weight in hf_model.named_parameters()}
    for stored, weights in _stored_names(source):
        name = rename_source_key(stored, renamings, converters, hf_model.base_model_prefix, held)[0]
        name = stored if name not in held else name
        if name not in held and (keeps_all or any(re.search(pattern, name) for pattern in skipped)):
            unused[stored] = weights.get_tensor(stored)
        elif name in held and keeps_all and first_names.get(held[name], name) != name:
            tied[stored] = first_names[held[name]]
    return CarriedTensors(unused, tied)


def _stored_names(source: str) -> Iterator[tuple[str, Any]]:
    """Each tensor's name and open file. There are none if it is quantized, as a saved model is not."""
    with suppress(OSError, ValueError, KeyError, SafetensorError):  # a loaded model's folder may be gone
        if PreTrainedConfig.get_config_dict(source, local_files_only=True)[0].get("quantization_config"):
            return
        for file in weight_files(source, None, fetch=False):
            with safe_open(file, "pt") as weights:
                yield from ((name, weights) for name in weights.keys())  # noqa: SIM118 - not a dict
