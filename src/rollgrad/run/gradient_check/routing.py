"""Routing replay for a mixture of experts: the plain side takes the experts that the fast side chose.

Two experts that nearly tie swap places on rounding alone, in float32 too, and the token's gradient is then another.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor, nn

from rollgrad.models.routing.routers import TopK, find_routers, is_named_router, watching

_Calls = dict[tuple[int, int], list[tuple[Tensor, Tensor]]]  # by the experts and by how many are taken


class Routing:
    """The choices of these models' routers. It does nothing for a dense model."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        routers = (m for model in models for m in (*find_routers(model), *filter(is_named_router, model.modules())))
        self._calls: dict[nn.Module, _Calls] = {router: {} for router in routers}

    def applied(self, *, replay: bool) -> AbstractContextManager[None]:
        """Records the choices made inside the block, or replays those recorded."""
        return watching({m: partial(TopK, partial(_steer, calls, replay)) for m, calls in self._calls.items()})


def _steer(known: _Calls, replays: bool, _: int, scores: Tensor, chosen: Tensor) -> Tensor:
    """The two sides order their tokens differently, so each is found by its scores."""
    scores = scores.float().nan_to_num(0, 0, 0)
    calls = known.setdefault((scores.shape[1], chosen.shape[1]), [])
    if not replays:
        calls.append((scores, chosen))
    if not replays or not calls:
        return chosen
    known_scores, known_chosen = (torch.cat(part).to(scores.device) for part in zip(*calls, strict=True))
    return known_chosen[torch.cdist(scores, known_scores, compute_mode="donot_use_mm_for_euclid_dist").argmin(1)]
