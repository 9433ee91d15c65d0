"""The device mesh and its collectives. With one rank, every operation here is the identity."""

from rollgrad.parallel.groups import RankGroup
from rollgrad.parallel.mesh import Mesh, TensorShard, init_mesh

__all__ = ["Mesh", "RankGroup", "TensorShard", "init_mesh"]
