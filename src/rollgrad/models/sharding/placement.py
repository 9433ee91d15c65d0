"""Moves a loaded model to its device, and shards it over the ranks so that none ever holds all of it.

With several ranks the loaded weights are only a memory map of their files. Each rank takes its tensor-parallel slices
from that, then copies and shards them a layer at a time.
"""

import copy
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn

from rollgrad.errors import UserError, first_line
from rollgrad.models.adapters import disable_adapters, has_adapters
from rollgrad.models.language_model import LanguageModel
from rollgrad.models.lora import autocast_weights
from rollgrad.models.probe import agree, probe, probe_trajectories
from rollgrad.models.sharding import fsdp
from rollgrad.models.sharding.layout import Sharding
from rollgrad.models.sharding.tensor_parallel import apply_tensor_parallel
from rollgrad.models.spec import layer_values
from rollgrad.parallel import Mesh
from rollgrad.records import pack

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placement:
    """Where a run's models go."""

    mesh: Mesh
    device: torch.device
    dtype: torch.dtype  # the compute dtype

    @property
    def is_distributed(self) -> bool:
        return self.mesh.world.size > 1

    def place(self, module: Any, key: str, *, owned: bool, checkpointing: bool = False) -> LanguageModel:
        """Probes, moves and shards `module`, which is changed in place. It is `owned` unless the user passed it."""
        dtypes = _storage_dtypes(module, self.dtype if owned else torch.float32)
        is_quantized = getattr(module, "is_quantized", False)
        if is_quantized and self.mesh.tensor.size > 1:
            raise UserError(f"{key} is quantized, so it cannot be split. Set parallel.tensor=1.")
        if is_quantized or not self.is_distributed:  # every rank holds all of a quantized model
            for weight, dtype in dtypes.items():
                if weight.dtype != dtype:
                    weight.data = weight.data.to(self.device).to(dtype)
            model = probe(module.to(self.device), self.dtype, key=key, checkpointing=checkpointing)
            self._check_context(model, key)
            return replace(model, sharding=Sharding(self.mesh))
        owners = Counter(weight for layer in LanguageModel(module, self.dtype).layers for weight in layer.parameters())
        if self.mesh.fsdp.size > 1 and max(owners.values(), default=1) > 1:
            raise UserError(f"{key} shares weights between its layers, so it cannot be sharded. Use one rank.")
        model = probe(self._tied_copy(module, dtypes), self.dtype, key=key, checkpointing=checkpointing)
        self._check_layout(model, key)
        self._check_context(model, key)
        if self.mesh.tensor.size > 1:
            self._check_split(replace(model, module=self._tied_copy(module, dtypes), dtype=torch.float32), key)
        model = replace(model, module=module.eval())
        plan = apply_tensor_parallel(module, model.hf_model, self.mesh.tensor)
        for buffer in module.buffers():
            buffer.data = buffer.data.to(self.device)
        sharding = Sharding(self.mesh, plan)
        if self.mesh.fsdp.size > 1:
            sharding = Sharding(self.mesh, plan, fsdp.copy_with(module, lambda _, w: w.new_empty(0)), self.dtype)
        profile = replace(model.profile, kv_elements=ceil(model.profile.kv_elements * plan.head_fraction))
        model = replace(model, profile=profile, sharding=sharding)
        _materialise(model, lambda _, weight: _copy_to(self.device, weight.data, dtypes[weight]))
        return replace(model)  # a new object, so that nothing is cached from before the move

    def _tied_copy(self, module: Any, dtypes: dict[Tensor, torch.dtype]) -> Any:
        """A small copy on the device, for the probe: all layers of one shape are tied to the first one's weights."""
        firsts: dict[object, Any] = {}
        tied: dict[int, Any] = {}
        layers = LanguageModel(module, self.dtype).layers
        for part in (*layers, module):
            weights = {name: weight for name, weight in part.named_parameters() if id(weight) not in tied}
            shape = tuple((name, weight.shape, weight.requires_grad) for name, weight in weights.items())
            if shape not in firsts:
                firsts[shape] = [
                    nn.Parameter(_copy_to(self.device, w.data, dtypes[w]), w.requires_grad) for w in weights.values()
                ]
            for weight, first in zip(weights.values(), firsts[shape], strict=True):
                tied[id(weight)] = nn.Parameter(first.data, weight.requires_grad)
        return copy.deepcopy(module, tied).to(self.device).eval()

    def _check_layout(self, model: LanguageModel, key: str) -> None:
        mesh = self.mesh
        if mesh.fsdp.size > 1 and (model.layout == "single" or not model.layers):
            raise UserError(
                f"{key} cannot be run in batches or marks no layers, so it cannot be sharded. Use one rank."
            )
        trains = [any(weight.requires_grad for weight in part.parameters()) for part in (model.hf_model, *model.layers)]
        if mesh.fsdp.size > 1 and trains[0] and not any(trains[1:]):
            # FSDP reduces the head's gradient at the end of a backward pass that one of the layers has begun.
            raise UserError(f"{key} trains nothing inside its layers, which FSDP needs. Add one to model.lora.targets.")
        if mesh.tensor.size > 1 and model.head is None:
            raise UserError(
                f"parallel.tensor needs a head that can be split, and {key} takes the plain one. Set it to 1."
            )

    def _check_context(self, model: LanguageModel, key: str) -> None:
        mesh, heads = self.mesh, min(layer_values(model.hf_model.config, "num_attention_heads"))
        if mesh.context.size > 1 and (model.layout != "packed" or model.head is None):
            raise UserError(f"parallel.context needs the fast path, and {key} takes a plain one. Set it to 1.")
        if mesh.context.size > 1 and model.profile.state_elements:
            raise UserError(f"parallel.context splits attention only, and {key} has recurrent layers. Set it to 1.")
        if mesh.context.size > 1 and mesh.context.size * mesh.tensor.size > heads:
            raise UserError(f"parallel.context x parallel.tensor is more than the {heads} heads of {key}. Lower one.")

    @torch.no_grad()
    def _check_split(self, model: LanguageModel, key: str) -> None:
        """Compares the logits of a tied copy before and after it is split."""
        batch = pack(probe_trajectories(model))
        expected = model.logits(model.predict(batch)).tile(slice(None), slice(None))
        plan = apply_tensor_parallel(model.module, model.hf_model, self.mesh.tensor)
        try:
            logits = model.logits(model.predict(batch)).tile(slice(None), slice(None))
            start = plan.vocab_shard.start if plan.vocab_shard else 0
            agrees = agree(logits, expected[:, start : start + logits.shape[1]], model)
            problem = None if all(self.mesh.tensor.all_gather_object(agrees)) else "it gives other logits"
        except RuntimeError as error:
            problem = first_line(error)
        if problem:
            raise UserError(f"parallel.tensor: {key} does not work when split by its plan ({problem}). Set it to 1.")
        layers = tuple(f"{name}." for name, part in model.module.named_modules() if part in model.layers)
        if plan.replicated_blocks or not any(name.startswith(layers) for name in plan.splits):
            blocks = ", ".join(dict.fromkeys(plan.replicated_blocks)) or "layers"
            log.warning(
                "%s has no tensor plan for its %s that rollgrad can follow. Each rank runs them whole.", key, blocks
            )


def frozen_copy(model: LanguageModel, *, adapters: bool) -> LanguageModel:
    """A frozen snapshot of a model that has not been trained yet, in the dtypes in which it was loaded.

    Outside FSDP only trained weights are copied: under LoRA, just the adapters.
    """
    template, weights = model.sharding.fsdp_template, dict(model.module.named_parameters())
    rounded = set() if model.dtype == torch.float32 or has_adapters(model.module) else autocast_weights(model.module)

    def dtype_of(name: str) -> torch.dtype:
        loaded = min(model.origin.dtypes.get(name, torch.float64), weights[name].dtype, key=lambda each: each.itemsize)
        return model.dtype if weights[name] in rounded and loaded == torch.float32 else loaded

    copies: dict[int, Any] = {}
    for name, weight in weights.items() if template is None else ():
        copies[id(weight)] = nn.Parameter(weight.data.to(dtype_of(name), copy=True)) if weight.requires_grad else weight
        copies |= {id(state): state for state in [getattr(weight, "quant_state", None)] if state}
    module = copy.deepcopy(model.module if template is None else template, copies)
    if not adapters:
        disable_adapters(module)
    frozen = replace(model, module=module.requires_grad_(False), checkpointing=False)
    if template is not None:
        _materialise(frozen, lambda name, _: fsdp.full_tensor(weights[name], dtype_of(name)))
    return replace(frozen)


@contextmanager
def gathered(model: LanguageModel) -> Iterator[LanguageModel]:
    """The model with FSDP's shards gathered, for decoding, in which ranks do not run the layers in lockstep."""
    if model.sharding.fsdp_template is None:
        yield model
        return
    model.sharding.reshard(model.module)
    weights = dict(model.module.named_parameters())

    def gather(name: str, _: Tensor) -> Tensor:
        return fsdp.full_tensor(weights[name], weights[name].dtype if model.dtype == torch.float32 else model.dtype)

    replica = fsdp.copy_with(model.sharding.fsdp_template, gather)
    try:
        yield replace(model, module=replica, sharding=replace(model.sharding, fsdp_template=None))
    finally:
        for weight in replica.parameters():  # a module has reference cycles, and would outlive its last use
            weight.data = weight.new_empty(0)


def _storage_dtypes(module: Any, arithmetic: torch.dtype) -> dict[Tensor, torch.dtype]:
    """The dtype policy. What trains is float32, and what is frozen stays as it is.

    But a frozen float32 weight that `arithmetic` would round at every use is rounded once, which changes no result.
    """
    rounded = autocast_weights(module) if arithmetic != torch.float32 else set()

    def dtype_of(weight: Tensor) -> torch.dtype:
        if weight.requires_grad or weight.dtype == torch.float64:
            return torch.float32
        return arithmetic if weight in rounded and weight.dtype == torch.float32 else weight.dtype

    return {weight: dtype_of(weight) for weight in module.parameters()}


def _materialise(model: LanguageModel, source: Callable[[str, Tensor], Tensor]) -> None:
    """Takes each weight from `source`, and shards each layer before the next is taken."""
    mesh = model.sharding.mesh
    pending = {weight: name for name, weight in model.module.named_parameters()}
    for unit in (*model.layers, model.hf_model):
        whole = [weight for weight in unit.parameters() if weight in pending]
        for weight in whole:
            weight.data = source(pending.pop(weight), weight)
        if mesh.fsdp.size > 1:
            fsdp.shard(unit, mesh, model.dtype, is_root=unit is model.hf_model)
            for weight in whole:  # FSDP has put new objects in their place, but callers still refer to these
                weight.data = weight.new_empty(0)


def _copy_to(device: torch.device, weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
