"""Saves a model, sharded or not, in the format of transformers, or of peft for an adapter."""

import copy
import json
import shutil
import tempfile
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rollgrad.errors import UserError, first_line
from rollgrad.models.adapters import (
    PREFIX,
    active_adapters,
    adapter_configs,
    belongs_to_adapter,
    has_adapters,
    rewrites_base,
    uncompiled,
    unwrapped,
)
from rollgrad.models.language_model import LanguageModel
from rollgrad.models.layout import Layout
from rollgrad.models.origin import PROCESSOR_FILES, Origin
from rollgrad.models.patches.attention_interface import all_configs
from rollgrad.models.quantization import is_4bit
from rollgrad.models.sources import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_QUANTIZATION, quiet
from rollgrad.models.text_model import is_multimodal

_FILE_BYTES = 2 * 2**30  # with one layer, also the most that the writing rank holds at once
# What an earlier save may have left, which a reader would take for a part of this one.
_STALE_MODEL = (
    *("config.json", "model.safetensors", "model.safetensors.index.json", "model-[0-9]*.safetensors"),
    *(ADAPTER_CONFIG, ADAPTER_WEIGHTS, *PROCESSOR_FILES),
)
_SENTENCEPIECE = "tokenizer.model"
_STALE_TOKENIZER = (
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*",
)


def save_model(model: LanguageModel, tokenizer: Any | None, folder: Path, layout: Layout | None = None) -> None:
    """Replaces any model in `folder`, once all of the new one is written. All ranks call it, and rank 0 writes.

    `tokenizer` may be a processor. With no `layout`, the weights keep their dtypes.
    """
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a folder to save the model in.")
    if not model.sharding.mesh.is_rank_zero:
        _write_model(model, folder)
        return
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as name:
            new = Path(name)
            for file, content in model.origin.files.items():
                (new / file).parent.mkdir(exist_ok=True)
                (new / file).write_bytes(content)
            _write_model(model, new, layout)
            if tokenizer is not None:
                if hasattr(tokenizer, "tokenizer"):  # or the source's template would come before the processor's own
                    (new / "chat_template.json").unlink(missing_ok=True)
                tokenizer.save_pretrained(new)
                # transformers leaves out a SentencePiece model that it has converted. llama.cpp and others read it.
                vocabulary = Path(getattr(getattr(tokenizer, "tokenizer", tokenizer), "vocab_file", None) or "")
                if vocabulary.name == _SENTENCEPIECE:
                    with suppress(FileNotFoundError):
                        shutil.copyfile(vocabulary, new / _SENTENCEPIECE)
            stale = [*_STALE_MODEL, *(() if tokenizer is None else _STALE_TOKENIZER)]
            is_base = model.origin.base is not None and Path(model.origin.base).resolve() == folder.resolve()
            _move_files(new, folder, [] if is_base else stale)


def save_adapter_for_server(model: LanguageModel, folder: Path) -> None:
    """Writes a new folder with only what trains. All ranks call it."""
    with _writing(folder):
        if model.sharding.mesh.is_rank_zero:
            folder.mkdir(parents=True, exist_ok=True)
        _write_model(replace(model, origin=Origin(base=model.origin.base, revision=model.origin.revision)), folder)


def save_weights_for_server(weights: Iterable[tuple[str, Tensor]], config: Any, folder: Path) -> None:
    """Writes a new folder that vLLM can reload from. `config` is the transformers model's."""
    with _writing(folder):
        folder.mkdir()
        config.to_json_file(ordinary := folder / "config.json", use_diff=False)
        _write_shards(weights, folder)
        _give_weights_mode_of(ordinary)


def checkpoint_weights(model: LanguageModel) -> Iterator[tuple[str, Tensor]]:
    """The tensors as a checkpoint has them, and not as transformers renames and fuses them in memory.

    They are gathered a layer at a time, and a tied one comes once. All ranks must iterate, and only rank 0 gets any.
    """
    model.sharding.reshard(model.module)
    template = _template(model)
    layers = [f"{name}." for name, module in model.module.named_modules() if module in model.layers]

    def layer_of(name: str) -> str:
        return next((layer for layer in layers if name.startswith(layer)), "")

    buffers = _stored_buffers(model.module)
    for layer, weights in groupby(_full_weights(model), lambda item: layer_of(item[0])):
        part = dict(weights) | {name: buffers.pop(name) for name in list(buffers) if layer_of(name) == layer}
        if model.sharding.mesh.is_rank_zero:
            part = {name.replace("_orig_mod.", ""): tensor.cpu() for name, tensor in part.items()}
            for name, tensor in revert_weight_conversion(template, part).items():
                # A slice of a fused weight gets its own memory, as safetensors refuses tensors that share theirs.
                is_slice = tensor.untyped_storage().nbytes() > tensor.nbytes
                yield name, tensor.clone(memory_format=torch.contiguous_format) if is_slice else tensor.contiguous()


def _write_model(model: LanguageModel, folder: Path, layout: Layout | None = None) -> None:
    model.sharding.reshard(model.module)
    is_sharded = model.sharding.mesh.world.size > 1
    if has_adapters(model.module):
        _write_adapters(model, folder, layout.dtype if layout else None)
    elif layout or is_sharded or model.origin.carried.unused or is_multimodal(model.hf_model.config):
        _write_gathered(model, folder, layout)
    else:
        module = copy.copy(_template(model))  # with its own configs, as saving changes them
        module.config, module.generation_config = copy.deepcopy(module.config), transformers.GenerationConfig()
        module.save_pretrained(folder)
    if model.sharding.mesh.is_rank_zero:
        # `save_pretrained` may refuse sampling defaults that contradict each other, though transformers loads them.
        generation = getattr(model.hf_model, "generation_config", None) or transformers.GenerationConfig()
        generation.to_json_file(ordinary := folder / "generation_config.json", keys_to_pop=["compile_config"])
        _give_weights_mode_of(ordinary)


def _give_weights_mode_of(ordinary: Path) -> None:
    """For the files in its folder, which safetensors makes readable by their owner alone."""
    for file in ordinary.parent.rglob("*.safetensors"):
        shutil.copymode(ordinary, file)


def _write_adapters(model: LanguageModel, folder: Path, dtype: torch.dtype | None) -> None:
    """The active adapter goes in the folder itself. As in peft, any that has a name also gets a folder of that name."""
    import peft

    module, origin, configs = model.module, model.origin, adapter_configs(model.module)
    weights = dict(module.named_parameters(remove_duplicate=False))
    own = {name for name in weights if belongs_to_adapter(name, configs)}
    others = origin.changed | {name for name, weight in weights.items() if weight.requires_grad} - own
    first_names = {weight: name for name, weight in module.named_parameters()}
    names = {name: first_names[weight] for name, weight in weights.items() if name in own or name in others}
    gathered = {name: weight.cpu() for name, weight in _full_weights(model, set(names.values()))}
    if not model.sharding.mesh.is_rank_zero:
        return
    state = module.state_dict() | {name: gathered[first] for name, first in names.items()}
    adapted = [name for name in weights if name.endswith(".base_layer.weight")]
    prefix = PREFIX if module is model.hf_model else ""  # which the names in a `PeftModel` have already
    metadata = {"format": "pt"}
    if (quantized := next(filter(is_4bit, weights.values()), None)) is not None:
        metadata[BASE_QUANTIZATION] = quantized.quant_state.quant_type
    (active,) = active_adapters(module)
    for place, adapter in ({name: name for name in configs if name != "default"} | {"": active}).items():
        tensors = peft.get_peft_model_state_dict(module, state, adapter, save_embedding_layers=False)
        tensors |= {name: state[name] for name in others}  # peft loads any tensor of the base that the file has
        config = copy.deepcopy(configs[adapter])
        config.inference_mode, config.task_type = True, config.task_type or "CAUSAL_LM"
        config.base_model_name_or_path = origin.base or config.base_model_name_or_path
        if (kind := _class_for_peft(_template(model))) is not None:
            config.task_type = None
            config.auto_mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        if rewrites_base(config) and all(name in others for name in adapted):
            config.init_lora_weights = True  # its result is in the file
        config.save_pretrained(folder / place)
        tensors = {
            prefix + name.replace("_orig_mod.", ""): tensor.detach()
            .to("cpu", dtype if tensor.is_floating_point() else None)
            .contiguous()
            .clone()
            for name, tensor in tensors.items()
        }
        save_file(tensors, folder / place / ADAPTER_WEIGHTS, metadata)


def _class_for_peft(hf_model: Any) -> type | None:
    """The class of a multimodal model, if `AutoPeftModelForCausalLM` would by itself load another one or none."""
    kind, causal = type(hf_model), MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(hf_model.config.model_type)
    is_builtin = kind.__module__.startswith("transformers.")
    return kind if is_multimodal(hf_model.config) and is_builtin and kind.__name__ != causal else None


def _write_shards(weights: Iterable[tuple[str, Tensor]], folder: Path) -> tuple[dict[str, str], int]:
    """Writes numbered files. Returns each weight's file, and the bytes of all."""
    part: dict[str, Tensor] = {}
    files: dict[str, str] = {}
    size = 0

    def write() -> None:
        file = f"model-{len(set(files.values())) + 1:05d}.safetensors"
        save_file(part, folder / file, {"format": "pt"})
        files.update(dict.fromkeys(part, file))
        part.clear()

    for name, weight in weights:
        if part and sum(tensor.nbytes for tensor in part.values()) + weight.nbytes > _FILE_BYTES:
            write()
        part[name], size = weight, size + weight.nbytes
    if part:
        write()
    return files, size


def _whole_checkpoint(model: LanguageModel) -> Iterator[tuple[str, Tensor]]:
    """The model's tensors, and then those that its checkpoint had beside them. All ranks must iterate."""
    carried, written = model.origin.carried, set()
    for name, tensor in checkpoint_weights(model):
        written.add(name)
        yield name, tensor
    weights = dict(_full_weights(model, set(carried.tied.values())))
    if model.sharding.mesh.is_rank_zero:
        copies = {name: weights[first].to("cpu", copy=True) for name, first in carried.tied.items()}
        yield from ((name, tensor) for name, tensor in (copies | dict(carried.unused)).items() if name not in written)


def _write_gathered(model: LanguageModel, folder: Path, layout: Layout | None = None) -> None:
    """Unlike `save_pretrained`, it takes shards, carried tensors, and a tower that is narrower than the text model."""
    weights, prefix = _whole_checkpoint(model), model.hf_model.base_model_prefix
    files, size = layout.write(weights, prefix, folder) if layout else _write_shards(weights, folder)
    if not model.sharding.mesh.is_rank_zero:
        return
    if len(names := set(files.values())) > 1:
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1), encoding="utf-8")
    else:
        (folder / names.pop()).replace(folder / "model.safetensors")
    template, config = _template(model), copy.deepcopy(model.hf_model.config)
    config.architectures = [type(template).__name__]
    for sub_config in all_configs(config):
        sub_config.dtype = layout.dtype if layout else torch.float32
    if template.is_remote_code():
        custom_object_save(template, folder, config)
    config.save_pretrained(folder)


def _full_weights(model: LanguageModel, names: Container[str] | None = None) -> Iterator[tuple[str, Tensor]]:
    """Gathers one weight at a time from the ranks' shards. A tied one comes once. All ranks must iterate."""
    sharding = model.sharding
    for name, shard in sharding.shards(model.module).items():
        if names is None or name in names:
            full = shard.local
            if sharding.mesh.world.size > 1:
                full = shard.local.new_zeros(shard.shape)
                if shard.primary:
                    full[shard.slices] = shard.local
                sharding.mesh.tensor.all_reduce_(sharding.mesh.fsdp.all_reduce_(full))
            yield name, full


def _stored_buffers(module: Any) -> dict[str, Tensor]:
    stored = module.state_dict(keep_vars=True)
    return {name: buffer for name, buffer in module.named_buffers(remove_duplicate=False) if name in stored}


def _template(model: LanguageModel) -> Any:
    """The transformers model in its own class, which FSDP replaces."""
    template = model.sharding.fsdp_template
    return uncompiled(model.hf_model if template is None else unwrapped(template))


def _move_files(new: Path, folder: Path, stale: list[str]) -> None:
    files = [file.relative_to(new) for file in new.rglob("*") if file.is_file()]
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (new / file).replace(folder / file)
    for path in [path for pattern in stale for path in folder.glob(pattern)]:
        if path.relative_to(folder) not in files:
            path.unlink()


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    """Names the folder in any failure to write. The Rust libraries raise no `OSError` for one."""
    try:
        with quiet():
            yield
    except Exception as error:
        if not isinstance(error, OSError | SafetensorError) and "(os error " not in str(error):
            raise
        raise OSError(f"cannot write the model to {folder}: {first_line(error)}") from None
