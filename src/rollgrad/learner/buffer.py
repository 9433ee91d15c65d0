"""Assembles a whole batch's per-token outputs from those of its micro-batches, across the data-parallel ranks."""

from dataclasses import dataclass
from typing import Generic, TypeVar, cast

from torch import Tensor

from rollgrad.parallel import RankGroup
from rollgrad.records import PackedBatch
from rollgrad.records.tensors import map_tensors

T = TypeVar("T")


@dataclass(frozen=True)
class MicroBatch:
    members: list[int]  # into the batch's trajectories
    indices: Tensor  # [tokens], into the batch's per-token tensors
    packed: PackedBatch
    is_dummy: bool  # a copy of another rank's, run only to keep the collectives in step, and counted for nothing


class TokenBuffer(Generic[T]):
    """A tensor with a row for each of a batch's trained tokens, or a record of such tensors. It stays on the CPU."""

    def __init__(self, tokens: int, ranks: RankGroup) -> None:
        self._tokens, self._ranks = tokens, ranks
        self.values = cast(T, None)  # until the first write
        self.filled: set[int] = set()  # the members that have been written
        self._unsent: list[tuple[list[int], Tensor, T]] = []

    def write(self, micro: MicroBatch, values: T) -> None:
        part = micro.members, micro.indices, map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), values)
        self._store(*part)
        if self._ranks.size > 1 and not micro.is_dummy:
            self._unsent.append(part)

    def all_gather(self) -> None:
        """Gives every rank what any of them has written."""
        unsent, self._unsent = self._unsent, []
        for parts in self._ranks.all_gather_object(unsent):
            for part in parts:
                self._store(*part)

    def _store(self, members: list[int], indices: Tensor, values: T) -> None:
        if not self.filled:
            self.values = map_tensors(lambda tensor: tensor.new_zeros(self._tokens, *tensor.shape[1:]), values)
        map_tensors(lambda whole, part: whole.index_copy_(0, indices, part), self.values, values)
        self.filled.update(members)
