"""Assembles a whole batch's per-token outputs from those of its micro-batches, across the data-parallel ranks."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

import torch
from torch import Tensor

from rollgrad.parallel import RankGroup
from rollgrad.records import PackedBatch
from rollgrad.records.tensors import map_tensors

T = TypeVar("T")
_Part = tuple[list[int], Tensor, T]  # a micro-batch's members, its token indices and its values


@dataclass(frozen=True)
class MicroBatch:
    members: list[int]  # into the batch's trajectories
    indices: Tensor  # [tokens], into the batch's per-token tensors
    packed: PackedBatch
    is_dummy: bool  # a copy of another rank's, run only to keep the collectives in step, and counted for nothing
    checkpointing: bool = False  # whether `activation_checkpointing=auto` has turned it on for this one


class TokenBuffer(Generic[T]):
    """A tensor with a row for each of a batch's trained tokens, or a record of such tensors. It stays on the CPU."""

    def __init__(self, tokens: int, ranks: RankGroup, device: torch.device) -> None:
        self._tokens, self._ranks, self._device = tokens, ranks, device
        self._values: T | None = None
        self.filled: set[int] = set()  # the members that have been written
        self._in_flight: list[_Part[T]] = []
        self._unsent: list[_Part[T]] = []

    @property
    def values(self) -> T:
        """None until the first write. Reading it after one syncs the host."""
        self._receive()
        return cast(T, self._values)

    def adopt(self, members: Iterable[int], values: T) -> None:
        """Takes the whole batch's values, which have been computed for these members."""
        self._values, self.filled = values, set(members)

    def write(self, micro: MicroBatch, values: T) -> None:
        """On a GPU it only starts the copies to the host."""
        copies = map_tensors(lambda tensor: tensor.detach().to("cpu", non_blocking=True, copy=True), values)
        self._in_flight.append(part := (micro.members, micro.indices, copies))
        self.filled.update(micro.members)
        if self._ranks.size > 1 and not micro.is_dummy:
            self._unsent.append(part)
        if self._device.type == "cpu":
            self._receive()

    def all_gather(self) -> None:
        """Gives every rank what any of them has written."""
        self._receive()
        unsent, self._unsent = self._unsent, []
        for parts in self._ranks.all_gather_object(unsent):
            for part in parts:
                self._store(*part)

    def _receive(self) -> None:
        parts, self._in_flight = self._in_flight, []
        if parts and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        for part in parts:
            self._store(*part)

    def _store(self, members: list[int], indices: Tensor, values: T) -> None:
        if self._values is None:
            self._values = map_tensors(lambda tensor: tensor.new_zeros(self._tokens, *tensor.shape[1:]), values)
        map_tensors(lambda whole, part: whole.index_copy_(0, indices, part), self._values, values)
        self.filled.update(members)
