"""Process groups and their collectives, differentiable where they need to be."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
import torch.distributed._functional_collectives as funcol
from torch import Tensor

from rollgrad.parallel import shared_memory

T = TypeVar("T")


@dataclass(frozen=True)
class RankGroup:
    """A torch process group. The default is a group of one, which needs no torch.distributed."""

    rank: int = 0
    size: int = 1
    handle: Any = None  # torch's process group
    # The same ranks on gloo, with a long timeout. NCCL would stage pickles on the GPU, and give up on a slow rank.
    object_handle: Any = None

    @classmethod
    def of(cls, handle: Any, object_handle: Any = None) -> Self:
        return cls(handle.rank(), handle.size(), handle, object_handle)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a copy of a sharded model talks to the same ranks

    def share(self, total: int, rank: int | None = None) -> range:
        """The part of range(total) that a rank gets. Parts differ in size by at most one."""
        rank = self.rank if rank is None else rank
        return range(-(-total * rank // self.size), -(-total * (rank + 1) // self.size))

    def sizes(self, total: int) -> list[int]:
        return [len(self.share(total, rank)) for rank in range(self.size)]

    def all_gather_object(self, value: T) -> list[T]:
        """Each rank's value. The ranks of a machine share one copy of large arrays and CPU tensors."""
        return [value] if self.size == 1 else shared_memory.all_gather(value, self.object_handle or self.handle)

    def broadcast_object(self, value: T) -> T:
        """The first rank's value, shared in the same way."""
        return value if self.size == 1 else shared_memory.broadcast(value, self.object_handle or self.handle)

    def all_reduce_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            self.handle.allreduce([tensor]).wait()
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Stacks the ranks' tensors as [ranks, ...], with no gradient."""
        if self.size == 1:
            return tensor[None]
        parts = tensor.new_empty(self.size, *tensor.shape)
        self.handle.allgather([list(parts)], [tensor.detach().contiguous()]).wait()
        return parts

    def copy_to(self, tensor: Tensor) -> Tensor:
        """Megatron's copy to the tensor-parallel region: the identity in forward, an all-reduce in backward."""
        return _CopyToGroup.apply(tensor, self) if tensor.requires_grad else tensor

    def reduce_from(self, part: Tensor) -> Tensor:
        """Megatron's reduce from the tensor-parallel region: an all-reduce in forward, the identity in backward."""
        return _ReduceFromGroup.apply(part, self)

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """A differentiable all-to-all along dimension 0. `sent` and `received` are the split sizes, by rank."""
        return funcol.wait_tensor(funcol.all_to_all_single(rows.contiguous(), list(received), list(sent), self.handle))

    def all_gather_rows(self, rows: Tensor, total: int) -> Tensor:
        """A differentiable all-gather along dimension 0, of each rank's `share` of `total`. Gradients are summed."""
        if self.size == 1:
            return rows
        return self.all_to_all(torch.cat([rows] * self.size), [len(rows)] * self.size, self.sizes(total))

    # Exported as `rollgrad.head.Group`, which was released with these method names.
    collect, sum_, stack, concatenate = all_gather_object, all_reduce_, all_gather, all_gather_rows
    fork, join, exchange = copy_to, reduce_from, all_to_all


# torch's differentiable all-reduce also all-reduces in backward, so it can serve as neither of these.
class _CopyToGroup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: RankGroup) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return ctx.group.all_reduce_(grad_output.clone(memory_format=torch.contiguous_format)), None


class _ReduceFromGroup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: RankGroup) -> Tensor:
        return group.all_reduce_(part.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output, None
