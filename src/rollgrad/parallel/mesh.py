"""How the ranks that torchrun started divide into data, context and tensor groups."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from rollgrad.errors import RankZeroError
from rollgrad.parallel.groups import RankGroup

T = TypeVar("T")


@dataclass(frozen=True)
class Mesh:
    """The default is one process."""

    world: RankGroup = field(default_factory=RankGroup)  # on the host, for Python values; it may wait for days
    data: RankGroup = field(default_factory=RankGroup)  # these ranks take different micro-batches
    context: RankGroup = field(default_factory=RankGroup)  # different rows of one micro-batch
    tensor: RankGroup = field(default_factory=RankGroup)  # different columns of each layer
    fsdp: RankGroup = field(default_factory=RankGroup)  # data x context: FSDP shards over them, and they sample apart
    fsdp_mesh: Any = None  # those ranks as torch's DeviceMesh

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is the one rank that writes logs, calls rewards and talks to servers."""
        return self.world.rank == 0

    def barrier(self) -> None:
        self.world.all_gather_object(None)

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """The lead alone does the work. Every rank gets its result, or fails at the same point if it raised."""
        if self.world.size == 1:
            return work()
        message: list[Any] = [False, None]
        try:
            if self.is_rank_zero:
                message = [True, work()]
        finally:
            dist.broadcast_object_list(message, 0, self.world.handle)
        if not message[0]:
            raise RankZeroError
        return message[1]


@cache
def init_mesh(device: torch.device, tensor: int, context: int) -> Mesh:
    """Joins the other ranks, if there are any. Neighbours form the tensor groups, which talk the most."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return Mesh()
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        if device.type == "cpu":  # gloo's threads can abort the interpreter's exit; NCCL's could hang this call
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    world = RankGroup.of(dist.new_group(backend="gloo", timeout=timedelta(days=7)))
    shards = world.size // tensor
    names = ("data", "context", "tensor")
    grid = init_device_mesh(device.type, (shards // context, context, tensor), mesh_dim_names=names)
    weights = init_device_mesh(device.type, (shards, tensor), mesh_dim_names=("weights", "tensor"))["weights"]
    by_data, by_context, by_tensor = (RankGroup.of(grid.get_group(name)) for name in names)
    return Mesh(world, by_data, by_context, by_tensor, RankGroup.of(weights.get_group()), weights)
