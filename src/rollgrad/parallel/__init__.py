"""The ranks of a run, and what passes between them. With one rank, every operation here is the identity."""

from rollgrad.parallel.groups import Group
from rollgrad.parallel.mesh import Mesh, connect
from rollgrad.parallel.shards import Piece

__all__ = ["Group", "Mesh", "Piece", "connect"]
