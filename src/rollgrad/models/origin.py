"""Where the policy came from, as far as saving it and comparing with its base need to know. Read once, at start-up."""

import hashlib
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from rollgrad.errors import first_line
from rollgrad.models.adapter_files import replaced_tensors
from rollgrad.models.adapters import PREFIX, adapter_configs, belongs_to_adapter, rewrites_base, uncompiled, unwrapped
from rollgrad.models.carried_tensors import CarriedTensors, carried_tensors
from rollgrad.models.sources import find_file, quiet
from rollgrad.models.text_model import is_multimodal, tower_weights

log = logging.getLogger(__name__)

# Neither the model nor its tokenizer writes these.
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)
# A tokenizer's older files, which transformers no longer writes.
_TOKENIZER_FILES = ("vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json")
_WRAPPERS = re.compile(r"\b(base_layer|original_module|token_adapter|_orig_mod)\.")
# Settings that do not change the logits, or that the saved weights tell.
_HARMLESS = re.compile(r"^_|^output_|token_id|drop|dtype|use_cache|return_dict|architectures|vocab_size|version|_coef$")


@dataclass(frozen=True)
class Origin:
    files: Mapping[str, bytes] = field(default_factory=dict)  # side files to save with it, by relative path
    frozen_digest: str | None = None  # of the weights that no checkpoint holds
    text_digest: str | None = None  # of those in the text model, which was all that earlier releases loaded of some
    carried: CarriedTensors = field(default_factory=CarriedTensors)
    dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)  # of its weights as they were loaded, by name
    # The rest is for a model with an adapter.
    base: str | None = None  # a hub id or a folder
    revision: str | None = None
    changed: frozenset[str] = frozenset()  # the base's tensors that differ from its files
    base_is_altered: bool = False  # by the adapter, so that turning the adapter off does not give the base


def read_origin(model: Any, source: Any, *, own_tokenizer: bool = False) -> Origin:
    """`source` is `model.name`, from which `model` was just loaded or which it is."""
    hf_model, configs, from_files = unwrapped(model), adapter_configs(model), isinstance(source, str)
    name = getattr(hf_model, "name_or_path", "")
    if not configs:
        carried = carried_tensors(uncompiled(hf_model), as_loaded=from_files)
        dtypes = {name: weight.dtype for name, weight in model.named_parameters()}
        more = _TOKENIZER_FILES if own_tokenizer and is_multimodal(hf_model.config) else ()
        return Origin(_side_files(name, hf_model.config, more), carried=carried, dtypes=dtypes)
    name = str(Path(name).absolute()) if name and Path(name).is_dir() else name
    revision = next(iter(configs.values())).revision
    changed = replaced_tensors(model) if from_files else _differences(model, name, revision)
    rewritten = any(map(rewrites_base, configs.values()))
    biased = any(getattr(config, "bias", "none") != "none" for config in configs.values())
    # With another vocabulary the base's files are of no use, and the adapter's embeddings stand in for theirs.
    replaced = from_files and bool(changed) and not _is_resized(hf_model, name, revision)
    altered = rewritten or replaced or (biased and any(tensor.endswith(".bias") for tensor in changed))
    # An SVD rounds by the machine.
    digest, text_digest = _frozen_digests(model, changed) if from_files and not rewritten else (None, None)
    inherited = _side_files(name, hf_model.config) if is_multimodal(hf_model.config) else {}
    files = {file: content for file, content in inherited.items() if file in PROCESSOR_FILES}
    files |= _side_files(source, hf_model.config) if from_files and source != name else {}
    return Origin(
        files, digest, text_digest, base=name or None, revision=revision, changed=changed, base_is_altered=altered
    )


def published_files(source: str, config: Any, *, own_tokenizer: bool) -> dict[str, bytes]:
    """The side files that an export takes over from its source checkpoint, with the older ones of its tokenizer."""
    more, files = _TOKENIZER_FILES * own_tokenizer, {}
    with suppress(OSError):
        paths = {file: find_file(source, file) for file in (*more, "LICENSE")}
        files = {file: Path(path).read_bytes() for file, path in paths.items() if path}
    return files | _side_files(source, config, more)


def _side_files(source: str, config: Any, more: tuple[str, ...] = ()) -> dict[str, bytes]:
    with suppress(OSError):  # a loaded model's folder may be gone, and the hub may be out of reach
        if Path(source).is_dir() and source:
            patterns = [*PROCESSOR_FILES, *more, "LICENSE*", "NOTICE*", "custom_generate/*"]
            has_code = any(b'"auto_map"' in file.read_bytes() for file in Path(source).glob("*config.json"))
            found = [file for pattern in patterns + ["*.py"] * has_code for file in Path(source).glob(pattern)]
            return {file.relative_to(source).as_posix(): file.read_bytes() for file in found if file.is_file()}
        if source and (is_multimodal(config) or config.get_text_config() is not config):
            paths = {file: find_file(source, file) for file in (*PROCESSOR_FILES, *more)}
            return {file: Path(path).read_bytes() for file, path in paths.items() if path}
    return {}


def _is_resized(hf_model: Any, base: str, revision: str | None) -> bool:
    stored = type(hf_model.config).from_pretrained(base, revision=revision)
    return bool(stored.get_text_config().vocab_size != hf_model.config.get_text_config().vocab_size)


def _differences(model: Any, base: str, revision: str | None) -> frozenset[str]:
    """The tensors of a loaded model's base that its files do not hold: it may have been resized, or trained before."""
    hf_model, configs = unwrapped(model), adapter_configs(model)
    consequence = "A saved model will hold only the adapter, so keep this base to load it on."
    if not base:
        log.warning(f"model.name: the base model is in no folder. {consequence}")
    if not base or getattr(hf_model, "is_quantized", False):
        return frozenset()
    try:
        with quiet(), torch.random.fork_rng(devices=[]):
            options = {"dtype": "auto", "use_safetensors": True, "local_files_only": True, "revision": revision}
            original = hf_model.from_pretrained(base, use_kernels=False, **options)
    except Exception as error:
        log.warning(f"model.name: cannot compare the base model with {base} ({first_line(error)}). {consequence}")
        return frozenset()
    stored = {_WRAPPERS.sub("", name): tensor for name, tensor in original.state_dict().items()}
    changed = frozenset(
        name
        for name, tensor in model.state_dict().items()
        if (other := stored.get(_WRAPPERS.sub("", name).removeprefix(PREFIX))) is not None
        and not belongs_to_adapter(name, configs)
        and not torch.equal(other.to(tensor), tensor)
    )
    replicates = any(getattr(config, "layer_replication", None) for config in configs.values())  # as every reader will
    if not replicates and (settings := _changed_settings(hf_model, original)):
        log.warning(
            f"model.name: the base model differs from {base} in {', '.join(settings)}, which a saved adapter cannot "
            "hold. Load the adapter on a base with the same settings."
        )
    if changed:
        log.info(f"{len(changed)} tensor(s) of the base model differ from {base}. They are saved with the adapter.")
    return changed


def _changed_settings(hf_model: Any, original: Any) -> list[str]:
    """The settings that may make the two compute differently with the same weights, such as RoPE scaling."""

    def settings(model: Any) -> dict[str, Any]:
        layers = model.get_input_embeddings(), model.get_output_embeddings()
        inputs, outputs = (set(layer.parameters()) if layer is not None else set() for layer in layers)
        return model.config.get_text_config().to_dict() | {"tie_word_embeddings": bool(inputs & outputs)}

    ours = settings(hf_model)
    return [key for key, value in settings(original).items() if ours.get(key) != value and not _HARMLESS.search(key)]


def _frozen_digests(model: Any, changed: frozenset[str]) -> tuple[str, str]:
    """Of the whole base, and of its text model."""
    configs, towers = adapter_configs(model), tower_weights(model)
    ends = {
        weight: weight.flatten()[-16:].tolist()
        for name, weight in model.named_parameters()
        if not weight.requires_grad and name not in changed
        if not (weight in towers and belongs_to_adapter(name, configs))
    }
    text = [end for weight, end in ends.items() if weight not in towers]
    whole, text_only = (hashlib.sha256(repr(each).encode()).hexdigest()[:16] for each in (list(ends.values()), text))
    return whole, text_only
