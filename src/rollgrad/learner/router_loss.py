"""The router loss of one mini-batch, a micro-batch at a time."""

from dataclasses import dataclass, field

from torch import Tensor

from rollgrad.learner.buffer import MicroBatch
from rollgrad.models.routing.balance import ExpertLoad, RouterLoss
from rollgrad.parallel import RankGroup


@dataclass
class RouterTerm:
    """Given the whole mini-batch's expert counts, the loss is a sum over tokens, so its micro-batches' parts add up.

    Every micro-batch must have been added before the first part is taken.
    """

    loss: RouterLoss
    ranks: RankGroup  # data-parallel
    _counts: list[Tensor] = field(default_factory=list)
    _total: Tensor | None = None
    _last: ExpertLoad | None = None

    def add(self, micro: MicroBatch, load: ExpertLoad | None) -> None:
        assert load is not None
        self._last = load
        if self._total is None:
            self._counts.append(load.counts * (not micro.is_dummy))

    def take_part(self) -> Tensor:
        """That of the micro-batch which was added last."""
        load, self._last = self._last, None
        assert load is not None
        if self._total is None:
            self._total = self.ranks.all_reduce_(sum(self._counts[1:], self._counts[0]))
        return self.loss.part(load, self._total)
