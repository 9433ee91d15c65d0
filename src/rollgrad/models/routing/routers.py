"""Finds a model's routers, and reaches their choice of experts through their calls of `topk`.

A router's last `topk` is its choice. Earlier ones pick groups of experts, as in DeepSeek-V3.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rollgrad.models.language_model import LanguageModel
from rollgrad.models.patches.forwards import patch_forwards
from rollgrad.models.text_model import text_modules


class TopK(TorchFunctionMode):
    """Watches one call of a router. `steer` may replace the indices that each `topk` gives, and the values follow."""

    def __init__(self, steer: Callable[[int, Tensor, Tensor], Tensor] | None = None) -> None:
        """`steer` takes the number of earlier calls, [tokens, experts] scores and the [tokens, k] indices."""
        super().__init__()
        self._steer = steer
        self._masked: tuple[Tensor, Tensor] | None = None  # scores after and before a mask
        self.calls: list[tuple[Tensor, Tensor]] = []  # the scores and the indices taken, as `steer` has them

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.masked_fill, Tensor.masked_fill) and args:
            self._masked = result, args[0]
        if func not in (torch.topk, Tensor.topk) or not args or args[0].shape[:-1] != result.indices.shape[:-1]:
            return result
        # An expert keeps its score even if this pass would not have picked its group.
        scores = self._masked[1] if self._masked and self._masked[0] is args[0] else args[0]
        flat, own = (x.detach().reshape(-1, x.shape[-1]) for x in (scores, result.indices))
        taken = self._steer(len(self.calls), flat, own) if self._steer else own
        self.calls.append((flat, taken))
        if taken is own:
            return result
        indices = taken.view_as(result.indices)
        return type(result)((scores.gather(-1, indices), indices))


Watch = Callable[[nn.Module, TopK], None]


def watching(modes: Mapping[nn.Module, Callable[[], TopK]], done: Watch | None = None) -> AbstractContextManager[None]:
    """Each call of a router runs in a new mode, which is then given to `done`."""

    def run(router: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with modes[router]() as mode:
            output = forward(*args, **kwargs)
        if done:
            done(router, mode)
        return output

    return patch_forwards({router: partial(run, router, router.forward) for router in modes})


def find_routers(hf_model: Any) -> list[nn.Module]:
    """The text model's modules that choose experts with `topk`: routers, or else the blocks that hold the experts."""
    text = text_modules(hf_model)
    return [
        module
        for name, module in hf_model.named_modules()
        if module in text
        and (is_named_router(module) or "experts" in module._modules)
        and _calls_topk(type(module))
        and "original_module" not in name  # peft runs its own copy of it
    ]


def is_named_router(module: nn.Module) -> bool:
    return bool(re.search("(Router|Gate|Gating)$", type(module).__name__))


def _calls_topk(kind: type) -> bool:
    methods = (inspect.unwrap(x) for base in kind.__mro__ for x in vars(base).values() if inspect.isfunction(x))
    return any("topk" in method.__code__.co_names for method in methods if inspect.isfunction(method))


class Routers:
    """The routers of one copy of a model. A dense model has none."""

    def __init__(self, model: LanguageModel) -> None:
        self.modules = find_routers(model.hf_model)
        self.top_k = experts_per_token(*self.modules[:1], model.hf_model.config.get_text_config()) if self else 0

    def __len__(self) -> int:
        return len(self.modules)

    def recording(self, chosen: list[Tensor]) -> AbstractContextManager[None]:
        """Inside it each router appends the [tokens, top_k] ids of the experts that it chose. It syncs no host.

        It wraps the forwards that the routers have when it is called, so `partial(recording, chosen)` is a `Patch`.
        """
        return watching(dict.fromkeys(self.modules, TopK), lambda _, mode: chosen.append(mode.calls[-1][1]))


def experts_per_token(*sources: Any) -> int:
    """From the first of these modules or configs that states it, or 0."""
    names = ("num_experts_per_tok", "top_k_experts", "top_k")
    values = (getattr(source, name, None) for source in sources for name in names)
    return next((value for value in values if isinstance(value, int)), 0)
