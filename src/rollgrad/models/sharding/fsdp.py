"""FSDP2 (`fully_shard`) over the data- and context-parallel ranks."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from rollgrad.parallel import Mesh


def shard(unit: nn.Module, mesh: Mesh, dtype: torch.dtype, *, is_root: bool) -> None:
    """It gathers in `dtype`, the arithmetic's, or in a weight's own if that is narrower. It reduces in float32."""
    narrow = None if dtype == torch.float32 else dtype
    precision = MixedPrecisionPolicy(narrow, reduce_dtype=torch.float32, cast_forward_inputs=False)
    # The root stays gathered after its forward, as the LM head's weight is used outside it.
    sharded: Any = fully_shard(unit, mesh=mesh.fsdp_mesh, reshard_after_forward=not is_root, mp_policy=precision)
    # Each rank's loss is its part of the total, so gradients are summed and not averaged.
    sharded.set_gradient_divide_factor(1.0)
    sharded.set_force_sum_reduction_for_comms(True)


def reshard(module: nn.Module) -> None:
    """Frees the weights that stay gathered after a forward pass."""
    for unit in module.modules():
        if isinstance(unit, FSDPModule):
            unit.reshard()


def shard_offset(weight: DTensor, mesh: Mesh) -> int:
    """Where this rank's shard starts along dimension 0, which FSDP splits as `torch.chunk` does."""
    return min(-(-len(weight) // mesh.fsdp.size) * mesh.fsdp.rank, len(weight))


@torch.no_grad()
def full_tensor(weight: Tensor, dtype: torch.dtype) -> Tensor:
    shard = weight.to(dtype)
    assert isinstance(shard, DTensor)
    return shard.full_tensor()


def copy_with(module: Any, data: Callable[[str, Tensor], Tensor]) -> Any:
    """A deep copy with the weights `data(name, weight)`. A module cannot be copied once FSDP has wrapped it."""
    weights = {id(w): nn.Parameter(data(name, w.data), w.requires_grad) for name, w in module.named_parameters()}
    return copy.deepcopy(module, weights)


def local_tensor(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
