"""The ranks of a run, and what passes between them. With one rank, every operation here is the identity."""

from rollgrad.parallel.groups import RankGroup
from rollgrad.parallel.mesh import Mesh, init_mesh
from rollgrad.parallel.shards import TensorShard

__all__ = ["Mesh", "RankGroup", "TensorShard", "init_mesh"]
