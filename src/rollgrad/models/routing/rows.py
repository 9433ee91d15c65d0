"""Which rows of a router's input hold which tokens, in a packed or a padded pass."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from rollgrad.models.language_model import LanguageModel
from rollgrad.parallel import RankGroup
from rollgrad.records import PackedBatch
from rollgrad.records.tensors import to_device


@dataclass(frozen=True)
class TokenRows:
    """The rows of one forward pass, over all context-parallel ranks."""

    count: int
    of_trajectories: list[np.ndarray]  # for each, the row of every token that is run, from the prompt's first on
    ranks: RankGroup  # that split the rows
    device: torch.device

    @classmethod
    def of(cls, model: LanguageModel, batch: PackedBatch) -> Self:
        """For a batch that `model.predict` runs in one pass."""
        longest = max(trajectory.length for trajectory in batch.trajectories)
        if not model.can_pack(longest):
            rows = [index * longest + np.arange(t.length) for index, t in enumerate(batch.trajectories)]
            return cls(len(rows) * longest, rows, RankGroup(), model.device)
        return cls(len(batch.ids), list(batch.rows), model.sharding.mesh.context, model.device)

    @property
    def local_count(self) -> int:
        return -(-self.count // self.ranks.size)

    def local(self, values: np.ndarray, padding: int) -> Tensor:
        """This rank's part of [count, ...] values, on the device."""
        size = self.local_count
        part = values[self.ranks.rank * size :][:size]
        filler = np.full((size - len(part), *values.shape[1:]), padding, values.dtype)
        return to_device(np.concatenate([part, filler]), self.device)
