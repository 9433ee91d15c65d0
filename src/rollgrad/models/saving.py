"""Saves a model, sharded or not, in the format of transformers, or of peft for an adapter."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from rollgrad.models.language_model import LanguageModel
from rollgrad.models.loading import quiet
from rollgrad.models.lora import has_adapters

_FILE_BYTES = 2 * 2**30  # also the most that the writing rank holds at once


def save_model(model: LanguageModel, tokenizer: Any | None, folder: Path) -> None:
    """All ranks call it, and rank 0 writes."""
    module, mesh = model.module, model.sharding.mesh
    if not _is_valid(generation := getattr(model.hf_model, "generation_config", None)):
        # transformers loads sampling defaults that contradict each other, but refuses to save them.
        ids = {key: getattr(generation, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
        model.hf_model.generation_config = transformers.GenerationConfig(**ids)
    with quiet():
        if has_adapters(module):
            adapters = {name: weight.cpu() for name, weight in full_weights(model, trained_only=True)}
            if mesh.is_rank_zero:  # the embeddings are frozen, even where an adapter sits on them
                module.save_pretrained(folder, state_dict=adapters, save_embedding_layers=False)
        elif mesh.world.size == 1:
            module.save_pretrained(folder)
        else:
            _save_gathered(model, folder)
        if tokenizer is not None and mesh.is_rank_zero:
            tokenizer.save_pretrained(folder)


def full_weights(model: LanguageModel, *, trained_only: bool = False) -> Iterator[tuple[str, Tensor]]:
    """Gathers one weight at a time from the ranks' shards. A tied one comes once. All ranks must iterate."""
    sharding = model.sharding
    sharding.reshard(model.module)
    shards = sharding.shards(model.module)
    for name, weight in model.module.named_parameters():
        if weight.requires_grad or not trained_only:
            full = (shard := shards[name]).local
            if sharding.mesh.world.size > 1:
                full = shard.local.new_zeros(shard.shape)
                if shard.primary:
                    full[shard.slices] = shard.local
                sharding.mesh.tensor.all_reduce_(sharding.mesh.fsdp.all_reduce_(full))
            yield name, full


def _save_gathered(model: LanguageModel, folder: Path) -> None:
    module = model.module
    if not model.sharding.mesh.is_rank_zero:
        for _ in full_weights(model):
            pass
        return
    folder.mkdir(parents=True, exist_ok=True)
    kept = module.state_dict(keep_vars=True)
    part = {name: buffer.cpu() for name, buffer in module.named_buffers() if name in kept}
    files: dict[str, str] = {}
    size = 0

    def write(file: str) -> None:
        save_file(part, folder / file, {"format": "pt"})
        files.update(dict.fromkeys(part, file))
        part.clear()

    for name, weight in full_weights(model):
        if part and sum(tensor.nbytes for tensor in part.values()) + weight.nbytes > _FILE_BYTES:
            write(f"model-{len(set(files.values())) + 1:05d}.safetensors")
        part[name], size = weight.cpu(), size + weight.nbytes
    if files:
        write(f"model-{len(set(files.values())) + 1:05d}.safetensors")
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1), encoding="utf-8")
    else:
        write("model.safetensors")
    config = copy.deepcopy(module.config)
    for sub_config in (config, *filter(None, (getattr(config, key, None) for key in config.sub_configs))):
        sub_config.dtype = torch.float32
    config.save_pretrained(folder)
    module.generation_config.save_pretrained(folder)


def _is_valid(generation: Any) -> bool:
    try:
        if generation is not None:
            generation.validate(strict=True)
    except ValueError:
        return False
    return True
