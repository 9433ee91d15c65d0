"""The policy's forward pass, with routing replay and the router loss where a run has them."""

from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Self

import torch
from torch import Tensor

from rollgrad.models.language_model import LanguageModel, Prediction
from rollgrad.models.routing.balance import ExpertLoad, RouterLoss
from rollgrad.models.routing.replay import RoutingReplay
from rollgrad.models.routing.rows import TokenRows
from rollgrad.records import PackedBatch, pack
from rollgrad.records.tensors import map_tensors


@dataclass(frozen=True)
class Routed:
    prediction: Prediction
    disagreement: Tensor | None = None  # [targets], under replay: see `RoutingReplay.predict`
    load: ExpertLoad | None = None  # if it was asked for


@dataclass(frozen=True)
class PolicyRouting:
    """What a run does with the policy's routers. The default is nothing."""

    replay: RoutingReplay | None = None
    loss: RouterLoss | None = None

    @classmethod
    def of(cls, model: LanguageModel, *, replay: bool, coef: float | None) -> Self:
        return cls(RoutingReplay.of(model) if replay else None, RouterLoss.of(model, coef))

    def predict(self, model: LanguageModel, batch: PackedBatch, *, with_load: bool = False) -> Routed:
        """`with_load` needs a batch of whole sequences."""
        loss = self.loss if with_load else None
        if not self.replay and not loss:
            return Routed(model.predict(batch))
        if len(batch.trajectories) > 1 and not model.can_batch(max(t.length for t in batch.trajectories)):
            parts = [self.predict(model, pack([t], whole=True), with_load=with_load) for t in batch.trajectories]
            joined = map_tensors(lambda *each: torch.cat(each), *(Routed(x.prediction, x.disagreement) for x in parts))
            load = reduce(add, (part.load for part in parts if part.load)) if loss else None
            return Routed(joined.prediction, joined.disagreement, load)
        rows, logits = TokenRows.of(model, batch), list[Tensor]()
        patches = [partial(loss.capturing, logits)] if loss else []
        if self.replay:
            prediction, disagreement = self.replay.predict(model, batch, rows, patches)
        else:
            prediction, disagreement = model.predict(batch, patches), None
        return Routed(prediction, disagreement, loss.load(logits, rows) if loss else None)
