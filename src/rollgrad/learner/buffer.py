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
_MAX_IN_FLIGHT_BYTES = 2**28  # of pinned copies from a GPU: then it is worth a sync to free them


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
        self._in_flight_bytes = 0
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
        self._in_flight.append(part := (micro.members, micro.indices, map_tensors(self._copy_to_host, values)))
        self.filled.update(micro.members)
        if self._ranks.size > 1 and not micro.is_dummy:
            self._unsent.append(part)
        if self._device.type == "cpu" or self._in_flight_bytes > _MAX_IN_FLIGHT_BYTES:
            self._receive()

    def all_gather(self) -> None:
        """Gives every rank what any of them has written. The first assembles it, and a machine holds it once."""
        self._receive()
        unsent, self._unsent = self._unsent, []
        parts = [part for parts in self._ranks.all_gather_object(unsent) for part in parts]
        for members, indices, values in parts:
            self.filled.update(members)
            if self._ranks.rank == 0:
                self._store(members, indices, values)
        if parts:
            self._values = self._ranks.broadcast_object(self._values)

    def _copy_to_host(self, tensor: Tensor) -> Tensor:
        self._in_flight_bytes += tensor.nbytes
        return tensor.detach().to("cpu", non_blocking=True, copy=True)

    def _receive(self) -> None:
        parts, self._in_flight, self._in_flight_bytes = self._in_flight, [], 0
        if parts and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        for part in parts:
            self._store(*part)

    def _store(self, members: list[int], indices: Tensor, values: T) -> None:
        if self._values is None:
            # Rows that are never written take no memory, and only those of the first rank are kept.
            allocate = Tensor.new_empty if self._ranks.rank else Tensor.new_zeros
            self._values = map_tensors(lambda tensor: allocate(tensor, (self._tokens, *tensor.shape[1:])), values)
        map_tensors(lambda whole, part: whole.index_copy_(0, indices, part), self._values, values)
        self.filled.update(members)
