"""The device mesh: the data-, context- and tensor-parallel groups, and the shards of tensors laid over them."""

import atexit
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from rollgrad.errors import RankZeroError
from rollgrad.parallel.groups import RankGroup

T = TypeVar("T")

# Ranks wait for Python objects while another samples, computes rewards or saves, which can take hours.
_OBJECT_TIMEOUT = timedelta(days=7)
# After a collective has returned, gloo's thread takes the GIL to free its tensors, and aborts the process if Python is
# shutting down by then. Only a group's destructor joins the thread, and models and meshes keep the groups alive.
_GLOO_EXIT_SECONDS = 0.25


@dataclass(frozen=True)
class Mesh:
    """The process groups of a run. The default is one process."""

    world: RankGroup = field(default_factory=RankGroup)  # gloo, for Python objects, with a timeout of days
    data: RankGroup = field(default_factory=RankGroup)  # split the micro-batches
    context: RankGroup = field(default_factory=RankGroup)  # split a micro-batch's tokens
    tensor: RankGroup = field(default_factory=RankGroup)  # split each layer's weights
    fsdp: RankGroup = field(default_factory=RankGroup)  # data x context: they shard weights and split the sampling
    fsdp_mesh: Any = None  # those ranks as torch's DeviceMesh

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is the one rank that writes logs, calls rewards and talks to servers."""
        return self.world.rank == 0

    def barrier(self) -> None:
        self.world.all_gather_object(None)

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 and broadcasts the result. If it raises, the other ranks raise too."""
        if self.world.size == 1:
            return work()
        message: list[Any] = [False, None]
        try:
            if self.is_rank_zero:
                message = [True, work()]
        finally:
            message = self.world.broadcast_object(message)
        if not message[0]:
            raise RankZeroError
        return message[1]


@cache
def init_mesh(device: torch.device, tensor: int, context: int) -> Mesh:
    """Sets up torch.distributed under torchrun. Tensor-parallel groups are adjacent ranks, as they talk most."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return Mesh()
    atexit.register(time.sleep, _GLOO_EXIT_SECONDS)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        if device.type == "cpu":  # with NCCL, this call could hang
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    world = RankGroup.of(dist.new_group(backend="gloo", timeout=_OBJECT_TIMEOUT))
    shards = world.size // tensor
    names = ("data", "context", "tensor")
    grid = init_device_mesh(device.type, (shards // context, context, tensor), mesh_dim_names=names)
    fsdp = init_device_mesh(device.type, (shards, tensor), mesh_dim_names=("weights", "tensor"))["weights"]
    handles = [*map(grid.get_group, names), fsdp.get_group()]
    by_data, by_context, by_tensor, by_weights = (RankGroup.of(each, _gloo_twin(each, world)) for each in handles)
    return Mesh(world, by_data, by_context, by_tensor, by_weights, fsdp)


def _gloo_twin(handle: Any, world: RankGroup) -> Any:
    """A gloo group of the same ranks. Every rank takes part in making every group, in the same order."""
    if handle.size() == 1:
        return None
    if handle.size() == world.size:
        return world.handle
    groups = sorted(set(world.all_gather_object(tuple(dist.get_process_group_ranks(handle)))))
    return dist.new_subgroups_by_enumeration([list(ranks) for ranks in groups], _OBJECT_TIMEOUT, "gloo")[0]


@dataclass(frozen=True)
class TensorShard:
    """One rank's part of a distributed tensor."""

    local: Tensor
    offsets: tuple[int, ...]  # of `local` in the full tensor
    shape: tuple[int, ...]  # of the full tensor
    primary: bool = True  # true on one of its replicas, which saves it and counts it in norms

    @classmethod
    def replicated(cls, tensor: Tensor, primary: bool = True) -> Self:
        return cls(tensor, (0,) * tensor.ndim, tuple(tensor.shape), primary)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.local.shape, strict=True))

    def like(self, tensor: Tensor) -> "TensorShard":
        """`tensor` sharded like this one, as a weight's momentum is. A scalar, such as Adam's step, is replicated."""
        return replace(self, local=tensor) if tensor.ndim else TensorShard.replicated(tensor, self.primary)
