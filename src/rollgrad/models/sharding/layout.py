"""Which part of each weight this rank holds, under FSDP and tensor parallelism together."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from rollgrad.models.sharding import fsdp
from rollgrad.models.sharding.tensor_parallel import TensorParallelPlan
from rollgrad.parallel import Mesh, TensorShard


@dataclass(frozen=True)
class Sharding:
    """How a model is laid over the ranks. The default is an unsharded model in one process."""

    mesh: Mesh = field(default_factory=Mesh)
    tp_plan: TensorParallelPlan = field(default_factory=TensorParallelPlan)
    fsdp_template: Any = None  # under FSDP: a copy of the module from before it was wrapped, with empty weights
    gathers_in: torch.dtype = torch.float32  # under FSDP: the arithmetic's dtype. It widens no narrower weight

    def shards(self, module: nn.Module) -> dict[str, TensorShard]:
        """This rank's shard of each weight, by name. Each shares its weight's memory."""
        return {name: self._shard(name, weight) for name, weight in module.named_parameters()}

    def reshard(self, module: nn.Module) -> None:
        if self.fsdp_template is not None:
            fsdp.reshard(module)

    def _shard(self, name: str, weight: Tensor) -> TensorShard:
        offsets, shape, mesh = [0] * weight.ndim, list(weight.shape), self.mesh
        if split := self.tp_plan.splits.get(name):
            offsets[split.dim], shape[split.dim] = split.start, split.total
        if isinstance(weight, DTensor):
            offsets[0] += fsdp.shard_offset(weight, mesh)
        primary = (split is not None or mesh.tensor.rank == 0) and (isinstance(weight, DTensor) or mesh.fsdp.rank == 0)
        return TensorShard(fsdp.local_tensor(weight).detach(), tuple(offsets), tuple(shape), primary)
