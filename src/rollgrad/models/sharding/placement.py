"""Takes a loaded model to its device and its ranks. Over several ranks, none ever holds all of it.

There the loaded weights are only a memory map of their files. Each rank cuts its slices from that, and copies and
shards them a layer at a time.
"""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from rollgrad.errors import UserError, first_line
from rollgrad.models.language_model import LanguageModel
from rollgrad.models.lora import frozen_copy
from rollgrad.models.probe import agree, probe, trial_trajectories
from rollgrad.models.sharding.layout import Sharding
from rollgrad.models.sharding.tensor_parallel import split
from rollgrad.parallel import Mesh
from rollgrad.records import pack

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placement:
    mesh: Mesh
    device: torch.device
    dtype: torch.dtype  # of the arithmetic

    @property
    def spread(self) -> bool:
        return self.mesh.world.size > 1

    def place(self, module: Any, key: str, *, checkpointing: bool = False) -> LanguageModel:
        """`module` is changed in place."""
        if not self.spread:
            return probe(module.to(self.device), self.dtype, key=key, checkpointing=checkpointing)
        model = probe(self._stand_in(module), self.dtype, key=key, checkpointing=checkpointing)
        self._check_layout(model, key)
        if self.mesh.tensor.size > 1:
            self._check_split(replace(model, module=self._stand_in(module), dtype=torch.float32), key)
        model = replace(model, module=module.eval())
        cuts = split(module, model.core, self.mesh.tensor)
        for buffer in module.buffers():
            buffer.data = buffer.data.to(self.device)
        skeleton = _copy_with(module, lambda _, weight: weight.new_empty(0)) if self.mesh.fsdp.size > 1 else None
        profile = replace(model.profile, kv_elements=ceil(model.profile.kv_elements * cuts.head_share))
        model = replace(model, profile=profile, sharding=Sharding(self.mesh, cuts, skeleton))
        _materialise(model, self.device, lambda _, weight: weight.data)
        return replace(model)  # afresh, so that nothing is cached from before the move

    def _stand_in(self, module: Any) -> Any:
        """The model on the device, with all layers of one shape sharing the first one's weights: enough to probe."""
        firsts: dict[object, Any] = {}
        twins: dict[int, Any] = {}
        layers = LanguageModel(module, self.dtype).layers
        for part in (*layers, module):
            weights = {name: weight for name, weight in part.named_parameters() if id(weight) not in twins}
            shape = tuple((name, weight.shape) for name, weight in weights.items())
            if shape not in firsts:
                firsts[shape] = [nn.Parameter(_on(self.device, w.data), w.requires_grad) for w in weights.values()]
            for weight, first in zip(weights.values(), firsts[shape], strict=True):
                twins[id(weight)] = nn.Parameter(first.data, weight.requires_grad)
        return copy.deepcopy(module, twins).to(self.device).eval()

    def _check_layout(self, model: LanguageModel, key: str) -> None:
        mesh, heads = self.mesh, getattr(model.core.config.get_text_config(), "num_attention_heads", 0)
        if mesh.fsdp.size > 1 and (model.layout == "single" or not model.layers):
            raise UserError(
                f"{key} cannot be run in batches or marks no layers, so it cannot be sharded. Use one rank."
            )
        trains = [any(weight.requires_grad for weight in part.parameters()) for part in (model.core, *model.layers)]
        if mesh.fsdp.size > 1 and trains[0] and not any(trains[1:]):
            # FSDP reduces the head's gradient at the end of a backward pass that one of the layers has begun.
            raise UserError(f"{key} trains nothing inside its layers, which FSDP needs. Add one to model.lora.targets.")
        if mesh.tensor.size > 1 and model.head is None:
            raise UserError(
                f"parallel.tensor needs a head that can be split, and {key} takes the plain one. Set it to 1."
            )
        if mesh.context.size > 1 and (model.layout != "packed" or model.head is None):
            raise UserError(f"parallel.context needs the fast path, and {key} takes a plain one. Set it to 1.")
        if mesh.context.size > 1 and mesh.context.size * mesh.tensor.size > heads:
            raise UserError(f"parallel.context x parallel.tensor is more than the {heads} heads of {key}. Lower one.")

    @torch.no_grad()
    def _check_split(self, model: LanguageModel, key: str) -> None:
        """Compares the stand-in before and after it is split."""
        trial = pack(trial_trajectories(model))
        expected = model.logits(model.predict(trial)).tile(slice(None), slice(None))
        cuts = split(model.module, model.core, self.mesh.tensor)
        try:
            logits = model.logits(model.predict(trial)).tile(slice(None), slice(None))
            start = cuts.vocab_shard.start if cuts.vocab_shard else 0
            agrees = agree(logits, expected[:, start : start + logits.shape[1]], model.dtype)
            problem = None if all(self.mesh.tensor.all_gather_object(agrees)) else "it gives other logits"
        except RuntimeError as error:
            problem = first_line(error)
        if problem:
            raise UserError(f"parallel.tensor: {key} does not work when split by its plan ({problem}). Set it to 1.")
        if cuts.whole_blocks or not any(name.startswith(tuple(_layer_names(model))) for name in cuts.cut):
            blocks = ", ".join(dict.fromkeys(cuts.whole_blocks)) or "layers"
            log.warning(
                "%s has no tensor plan for its %s that rollgrad can follow. Each rank runs them whole.", key, blocks
            )


def frozen_twin(model: LanguageModel, *, adapters: bool) -> LanguageModel:
    """The model as it is now. Outside FSDP it shares whatever does not train."""
    skeleton = model.sharding.skeleton
    if skeleton is None:
        return replace(model, module=frozen_copy(model.module, adapters=adapters), checkpointing=False)
    twin = replace(model, module=frozen_copy(copy.deepcopy(skeleton), adapters=adapters), checkpointing=False)
    weights = dict(model.module.named_parameters())
    _materialise(twin, model.device, lambda name, _: _gather(weights[name]))
    return replace(twin)


@contextmanager
def gathered(model: LanguageModel) -> Iterator[LanguageModel]:
    """The model with nothing sharded by FSDP, for decoding, in which ranks cannot keep in step layer by layer."""
    if model.sharding.skeleton is None:
        yield model
        return
    model.sharding.release(model.module)
    weights = dict(model.module.named_parameters())
    replica = _copy_with(model.sharding.skeleton, lambda name, _: _gather(weights[name]))
    try:
        yield replace(model, module=replica, sharding=replace(model.sharding, skeleton=None))
    finally:
        for weight in replica.parameters():  # a module has reference cycles, and would outlive its last use
            weight.data = weight.new_empty(0)


def _materialise(model: LanguageModel, device: torch.device, source: Callable[[str, Tensor], Tensor]) -> None:
    mesh = model.sharding.mesh
    waiting = {weight: name for name, weight in model.module.named_parameters()}
    for unit in (*model.layers, model.core):
        for weight in unit.parameters():
            if weight in waiting:
                weight.data = _on(device, source(waiting.pop(weight), weight))
        if mesh.fsdp.size > 1:
            # The root stays gathered after its forward, as the head's weight is used outside it.
            sharded: Any = fully_shard(unit, mesh=mesh.fsdp_mesh, reshard_after_forward=unit is not model.core)
            # Each rank's loss is its share of the whole, so gradients add up.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)


def _layer_names(model: LanguageModel) -> list[str]:
    return [f"{name}." for name, part in model.module.named_modules() if part in model.layers]


def _on(device: torch.device, weight: Tensor) -> Tensor:
    return weight.to(device, torch.float32, copy=True, memory_format=torch.contiguous_format)


def _gather(weight: Tensor) -> Tensor:
    assert isinstance(weight, DTensor)
    with torch.no_grad():
        return weight.full_tensor()


def _copy_with(module: Any, data: Callable[[str, Tensor], Tensor]) -> Any:
    weights = {id(w): nn.Parameter(data(name, w.data), w.requires_grad) for name, w in module.named_parameters()}
    return copy.deepcopy(module, weights)
