"""Where each number of a sharded model lies."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from rollgrad.models.sharding.tensor_parallel import TensorParallelPlan
from rollgrad.parallel import Mesh, TensorShard


@dataclass(frozen=True)
class Sharding:
    """The default is a whole model in one process."""

    mesh: Mesh = field(default_factory=Mesh)
    tp_plan: TensorParallelPlan = field(default_factory=TensorParallelPlan)
    skeleton: Any = None  # under FSDP: the module as it was before, split by tensor only, and with no numbers

    def shards(self, module: nn.Module) -> dict[str, TensorShard]:
        """By name. Each shares the memory of its weight."""
        return {name: self._shard(name, weight) for name, weight in module.named_parameters()}

    def release(self, module: nn.Module) -> None:
        """Frees the weights that FSDP keeps gathered after a forward pass."""
        if self.skeleton is not None:
            for part in module.modules():
                if hasattr(part, "reshard"):
                    part.reshard()  # type: ignore[operator]

    def _shard(self, name: str, weight: Tensor) -> TensorShard:
        offsets, shape, mesh = [0] * weight.ndim, list(weight.shape), self.mesh
        if cut := self.tp_plan.cut.get(name):
            offsets[cut.dim], shape[cut.dim] = cut.start, cut.total
        if isinstance(weight, DTensor):  # FSDP cuts the first dimension as `torch.chunk` does
            offsets[0] += min(-(-len(weight) // mesh.fsdp.size) * mesh.fsdp.rank, len(weight))
        primary = (cut is not None or mesh.tensor.rank == 0) and (isinstance(weight, DTensor) or mesh.fsdp.rank == 0)
        return TensorShard(local(weight).detach(), tuple(offsets), tuple(shape), primary)


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
