"""A rank's part of a vocabulary that is split over a process group."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Shard:
    """This rank's `weight` holds the ids from `start` on. All ranks pass the same hidden states and targets."""

    start: int
    vocabulary: int  # of the whole
    group: "dist.ProcessGroup"

    def gather(self, tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor, memory_format=torch.contiguous_format) for _ in range(self.group.size())]
        self.group.allgather([parts], [tensor.contiguous()]).wait()
        return parts

    def sum_(self, tensor: Tensor) -> None:
        self.group.allreduce([tensor]).wait()
