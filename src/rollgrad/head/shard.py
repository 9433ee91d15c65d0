"""A rank's part of a vocabulary that is split over a group of ranks."""

from dataclasses import dataclass

from rollgrad.parallel import RankGroup


@dataclass(frozen=True)
class Shard:
    """This rank's `weight` holds the ids from `start` on, and the ranks' ids ascend with their rank.

    All of them pass the same hidden states and targets.
    """

    start: int
    vocabulary: int  # of the whole
    group: RankGroup  # `RankGroup.of` makes one from torch's process group
