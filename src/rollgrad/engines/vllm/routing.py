"""The experts that a vLLM server chose, from its replies."""

import base64
import io
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollgrad.errors import UserError
from rollgrad.models import LanguageModel
from rollgrad.models.routing import Routers


@dataclass(frozen=True)
class RouterLayers:
    """Where a model's routers are. vLLM reports a row for each layer, also for one that has no experts."""

    layers: tuple[int, ...]  # each router's
    top_k: int

    def read(self, choice: dict[str, Any], tokens: int) -> np.ndarray | None:
        """[tokens, routers, top_k] ids, or None if the reply does not hold that much."""
        try:
            ids = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])), allow_pickle=False)
            ids = ids[:tokens, self.layers].astype(np.int16)
        except (KeyError, TypeError, ValueError, IndexError, EOFError):
            return None
        return ids if ids.shape == (tokens, len(self.layers), self.top_k) else None


def router_layers(policy: LanguageModel) -> RouterLayers:
    routers = Routers(policy)
    holders = [[n for n, layer in enumerate(policy.layers) if router in layer.modules()] for router in routers.modules]
    layers = tuple(found[0] for found in holders if len(found) == 1)
    if len(set(layers)) < len(routers):
        raise UserError(
            "objective.routing_replay: vLLM reports one choice of experts for each layer, and this model makes "
            "several. Remove rollout.engine and any rollout.vllm keys, to sample with the builtin engine."
        )
    return RouterLayers(layers, routers.top_k)
