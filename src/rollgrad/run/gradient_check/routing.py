"""Routing replay for a mixture of experts: the plain side takes the experts that the fast side chose.

Two experts that nearly tie swap places on rounding alone, in float32 too, and the token's gradient is then another.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class Routing:
    """The choices of these models' routers. It does nothing for a dense model."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        modules = dict.fromkeys(module for model in models for module in model.modules())
        self._modes = {m: _TopK() for m in modules if re.search("(Router|Gate|Gating)$", type(m).__name__)}

    @contextmanager
    def applied(self, *, replay: bool) -> Iterator[None]:
        """Records the choices made inside the block, or replays those recorded."""

        def enter(router: nn.Module, *_: object) -> None:
            self._modes[router].__enter__()

        def leave(router: nn.Module, *_: object) -> None:
            self._modes[router].__exit__(None, None, None)

        with ExitStack() as hooks:
            for router, mode in self._modes.items():
                mode.replays = replay
                hooks.enter_context(router.register_forward_pre_hook(enter))
                hooks.enter_context(router.register_forward_hook(leave, always_call=True))
            yield


class _TopK(TorchFunctionMode):
    """One router's calls of `topk`. The two sides order their tokens differently, so each is found by its scores."""

    def __init__(self) -> None:
        super().__init__()
        self.replays = False
        self._calls: dict[tuple[int, int], list[tuple[Tensor, Tensor]]] = {}  # by the experts and by how many are taken

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, Tensor.topk) or args[0].shape[:-1] != result.indices.shape[:-1]:
            return result
        scores, chosen = args[0].detach().float().nan_to_num(0, 0, 0).flatten(0, -2), result.indices.flatten(0, -2)
        calls = self._calls.setdefault((scores.shape[1], chosen.shape[1]), [])
        if not self.replays:
            calls.append((scores, chosen))
        if not self.replays or not calls:
            return result
        known_scores, known_chosen = (torch.cat(part).to(scores.device) for part in zip(*calls, strict=True))
        nearest = torch.cdist(scores, known_scores, compute_mode="donot_use_mm_for_euclid_dist").argmin(1)
        indices = known_chosen[nearest].view_as(result.indices)
        return type(result)((args[0].gather(-1, indices), indices))
