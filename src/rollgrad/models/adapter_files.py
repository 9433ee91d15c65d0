"""Loads a peft adapter from its files onto a base model: all of it, or not at all."""

import copy
import json
import logging
import tempfile
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from rollgrad.errors import UserError
from rollgrad.models.adapters import PREFIX, belongs_to_adapter, rewrites_base
from rollgrad.models.sources import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_QUANTIZATION, find_file, loading
from rollgrad.models.text_only_adapters import renamed_config, renamed_tensors

log = logging.getLogger(__name__)

_NAME = "default"
_CLASSIFIER_HEADS = (f"{PREFIX}score.", f"{PREFIX}classifier.")
_REPLACED = "_rollgrad_replaced"


@dataclass(frozen=True)
class Adapter:
    """An adapter whose weights are still in their file."""

    source: str
    config: Any
    base: str  # a hub id or a folder
    file: str
    shapes: dict[str, list[int]]
    base_quantization: str | None  # in its training, where the file says


def read_adapter(source: str, key: str) -> Adapter:
    import peft

    if not (file := find_file(source, ADAPTER_WEIGHTS)):
        raise UserError(f"{key}: {source} has no {ADAPTER_WEIGHTS}. Save the adapter as safetensors.")
    config = peft.PeftConfig.from_pretrained(source)
    config.inference_mode = False
    if not (base := source if _holds_model(source) else config.base_model_name_or_path):
        raise UserError(f"{key}: {source} names no base model. Set base_model_name_or_path in its adapter_config.json.")
    with loading(base, its_base := f"{key} (its base)"):
        if not _holds_model(base) and find_file(base, ADAPTER_CONFIG, config.revision):
            raise UserError(
                f"{its_base}: {base} is an adapter too. Merge it into its own base, and name the result as the base."
            )
    with safe_open(file, "pt") as weights:
        shapes = {name: weights.get_slice(name).get_shape() for name in weights.keys()}  # noqa: SIM118 - not a dict
        quantization = (weights.metadata() or {}).get(BASE_QUANTIZATION)
    return Adapter(source, config, base, file, shapes, quantization)


def _holds_model(source: str) -> bool:
    """Whether a folder has a whole model. If it has an adapter too, transformers takes this model for its base."""
    return Path(source, "config.json").is_file() and any(Path(source).glob("model*.safetensors"))


def classifier_settings(adapter: Adapter) -> dict[str, Any]:
    """What a reward model's config needs that its base, which is often a plain language model, does not say."""
    heads = [shape[0] for name, shape in adapter.shapes.items() if name.startswith(_CLASSIFIER_HEADS)]
    file = find_file(adapter.source, "config.json")
    own = json.loads(Path(file).read_bytes()) if file else {}
    settings = {name: own[name] for name in ("pad_token_id", "problem_type") if own.get(name) is not None}
    if own.get("id2label"):
        return settings | {"id2label": {int(index): label for index, label in own["id2label"].items()}}
    return settings | ({"num_labels": min(heads)} if heads else {})


def attach(adapter: Adapter, base: Any, key: str, *, needs_head: bool = True) -> Any:
    """A trainable `PeftModel` of `base`. A weight that is missing, or that has no effect, is an error."""
    if (names := renamed_tensors(adapter.shapes, base)) is None:
        return _attach(adapter, base, key, needs_head)
    with tempfile.TemporaryDirectory() as folder:
        file, shapes = Path(folder, ADAPTER_WEIGHTS), {names[name]: shape for name, shape in adapter.shapes.items()}
        save_file({names[name]: tensor for name, tensor in load_file(adapter.file).items()}, file)
        renamed = replace(adapter, config=renamed_config(adapter.config, base), file=str(file), shapes=shapes)
        return _attach(renamed, base, key, needs_head, folder)


def _attach(adapter: Adapter, base: Any, key: str, needs_head: bool, folder: str | None = None) -> Any:
    """`folder` has the weights, if the adapter's source does not."""
    import peft

    where, config = f"{key}: the adapter in {adapter.source}", copy.deepcopy(adapter.config)
    fix = f"Check that it was made for {type(base).__name__} from {adapter.base}, and that its files belong together."
    # Seeded, as some initialisations change the base at random, and all ranks and every resume need the same one.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # what matters in peft's warnings is checked here
        torch.default_generator.manual_seed(0)
        resized = _resize_vocabulary(base, adapter)
        addresses = {weight: weight.data_ptr() for weight in base.parameters()}
        try:
            model = peft.get_peft_model(base, config)
            tensors = model.state_dict(keep_vars=True)
            for name, tensor in tensors.items():  # a memory-mapped base is in its files' dtype, which would round them
                if tensor.dtype != torch.float32 and tensor.is_floating_point() and base.can_generate():
                    is_loaded = name in adapter.shapes or belongs_to_adapter(name, model.peft_config)
                    tensor.data = tensor.data.float() if is_loaded else tensor.data
            versions = {name: tensor._version for name, tensor in tensors.items()}
            renames = getattr(base, "_checkpoint_conversion_mapping", None)
            report = model.load_adapter(folder or adapter.source, _NAME, True, "cpu", key_mapping=renames)
        except KeyError as error:
            raise UserError(f"{where} has no weights for {error.args[0]}. {fix}") from None
        except (ValueError, RuntimeError) as error:
            raise UserError(f"{where} does not fit its base: {' '.join(str(error).split())[:400]} {fix}") from None

    unexpected = [name for name in report.unexpected_keys if needs_head or not name.startswith(_CLASSIFIER_HEADS)]
    if unexpected and _load_by_own_names(adapter, tensors):
        unexpected = []
    loaded = {name for name, tensor in tensors.items() if tensor._version != versions[name]}
    if unused := _not_in_model(adapter, tensors, unexpected):
        raise UserError(f"{where} has {len(unused)} weight(s) that would not be used, such as {min(unused)}. {fix}")
    # The original of a module in `modules_to_save` does not run.
    random = [name for name in tensors.keys() - loaded if tensors[name] in resized and ".original_module." not in name]
    if missing := [name for name in report.missing_keys if name not in loaded] + random:
        raise UserError(f"{where} has no weights for {min(missing)} ({len(missing)} missing in all). {fix}")

    # Every reader repeats these two initialisations exactly. Any other's result has to be saved.
    if rewrites_base(config) and config.init_lora_weights.lower() not in ("pissa", "olora"):
        loaded |= {name for name, x in tensors.items() if addresses.get(x, x.data_ptr()) != x.data_ptr()}
        if config.init_lora_weights.startswith("pissa_niter"):
            log.warning(
                f"{where} sits on a randomised SVD of its base, so no reader gets quite the model that was saved."
            )
    loaded |= {name for name, tensor in tensors.items() if tensor in resized}
    vars(model)[_REPLACED] = frozenset(name for name in loaded if not belongs_to_adapter(name, model.peft_config))
    return model


def replaced_tensors(model: Any) -> frozenset[str]:
    """The names of the base's tensors to which `attach` gave other values."""
    return vars(model).get(_REPLACED, frozenset())


def attach_on_meta(adapter: Adapter, base: Any) -> Any | None:
    """For counting weights. None if the method needs real values; `attach` reports any other failure."""
    import peft

    is_text_only = renamed_tensors(adapter.shapes, base) is not None
    config = renamed_config(adapter.config, base) if is_text_only else copy.deepcopy(adapter.config)
    config.init_lora_weights = True
    with torch.device("meta"), warnings.catch_warnings(), suppress(Exception):
        warnings.simplefilter("ignore")
        return peft.get_peft_model(base, config)
    return None


def _resize_vocabulary(base: Any, adapter: Adapter) -> set[torch.Tensor]:
    """Gives the base as many rows as the adapter's own embeddings have. Returns the weights that have new rows."""
    layers = [layer for layer in (base.get_input_embeddings(), base.get_output_embeddings()) if layer is not None]
    stems = tuple(f"{PREFIX}{name}." for name, module in base.named_modules() if module in layers)
    rows = [
        shape[0]
        for name, shape in adapter.shapes.items()
        if name.startswith(stems) and name.endswith(".weight") and "lora_" not in name
    ]
    if not rows or rows[0] == (before := len(layers[0].weight)):
        return set()
    base.resize_token_embeddings(rows[0], mean_resizing=False)
    layers = [layer for layer in (base.get_input_embeddings(), base.get_output_embeddings()) if layer is not None]
    return {weight for layer in layers for weight in layer.parameters() if rows[0] > before}


@torch.no_grad()
def _load_by_own_names(adapter: Adapter, tensors: dict[str, torch.Tensor]) -> bool:
    """Loads the file if all its names are the model's own. In a few families peft renames those as if they were old."""
    held = {_stored_name(name): tensor for name, tensor in tensors.items()}
    if fits := all(name in held and list(held[name].shape) == shape for name, shape in adapter.shapes.items()):
        for name, tensor in load_file(adapter.file).items():
            held[name].copy_(tensor)
    return fits


def _stored_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != _NAME)


def _not_in_model(adapter: Adapter, tensors: dict[str, torch.Tensor], unexpected: list[str]) -> list[str]:
    """The file's tensors that found no place, or that another overwrote, as a head does if the base ties it.

    peft writes some tensors twice, and reads one copy. So the values decide.
    """
    held = {_stored_name(name): tensor for name, tensor in tensors.items()}
    with safe_open(adapter.file, "pt") as stored:
        return [
            name
            for name in {*map(_stored_name, unexpected), *(adapter.shapes.keys() & tensors.keys())}
            if name not in held
            or name not in adapter.shapes
            or not torch.equal(stored.get_tensor(name).to(held[name]), held[name])
        ]
