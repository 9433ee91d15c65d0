"""Where each number of a sharded model lies."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from rollgrad.models.sharding.tensor_parallel import Cuts
from rollgrad.parallel import Mesh, Piece


@dataclass(frozen=True)
class Sharding:
    """The default is a whole model in one process."""

    mesh: Mesh = field(default_factory=Mesh)
    cuts: Cuts = field(default_factory=Cuts)
    skeleton: Any = None  # under FSDP: the module as it was before, split by tensor only, and with no numbers

    def pieces(self, module: nn.Module) -> dict[str, Piece]:
        """By name. Each shares the memory of its weight."""
        return {name: self._piece(name, weight) for name, weight in module.named_parameters()}

    def release(self, module: nn.Module) -> None:
        """Frees the weights that FSDP keeps gathered after a forward pass."""
        if self.skeleton is not None:
            for part in module.modules():
                if hasattr(part, "reshard"):
                    part.reshard()  # type: ignore[operator]

    def _piece(self, name: str, weight: Tensor) -> Piece:
        offsets, shape, mesh = [0] * weight.ndim, list(weight.shape), self.mesh
        if cut := self.cuts.cut.get(name):
            offsets[cut.dim], shape[cut.dim] = cut.start, cut.total
        if isinstance(weight, DTensor):  # FSDP cuts the first dimension as `torch.chunk` does
            offsets[0] += min(-(-len(weight) // mesh.weights.size) * mesh.weights.rank, len(weight))
        primary = (cut is not None or mesh.tensor.rank == 0) and (isinstance(weight, DTensor) or mesh.weights.rank == 0)
        return Piece(local(weight).detach(), tuple(offsets), tuple(shape), primary)


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
