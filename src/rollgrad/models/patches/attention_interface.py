"""The one place where rollgrad reaches into a model: transformers' attention and mask interfaces.

The model builds its masks through `_route`, which returns a note of the attention to use and the layer's window in
the place of a tensor. The model hands that note to each layer, and each layer hands it to `_attention`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from rollgrad.models.attention.params import Attend, AttentionParams, Window

_NAME = "rollgrad"


class UnsupportedError(Exception):
    """The model asks attention for something that only its own code can do."""


@dataclass(frozen=True)
class _Route:
    attend: Attend
    window: Window | None = None
    known: dict[int, Window] = field(default_factory=dict)


_CURRENT: ContextVar[_Route] = ContextVar("rollgrad_route")


@contextmanager
def attending(config: Any, attend: Attend, known_windows: dict[int, Window]) -> Iterator[None]:
    """Inside, the model with this config attends by `attend`. `known_windows` is a cache that the model keeps."""
    token = _CURRENT.set(_Route(attend, known=known_windows))
    try:
        with implementation(config, _NAME):
            yield
    finally:
        _CURRENT.reset(token)


@contextmanager
def implementation(config: Any, name: str) -> Iterator[None]:
    configs = list(_with_parts(config))
    before = [part._attn_implementation for part in configs]
    config._attn_implementation = name
    try:
        yield
    finally:
        for part, earlier in zip(configs, before, strict=True):
            part._attn_implementation = earlier


def _with_parts(config: Any) -> Iterator[Any]:
    yield config
    for key in config.sub_configs:
        if (part := getattr(config, key, None)) is not None:
            yield from _with_parts(part)


def _route(
    *, mask_function: Callable[..., Tensor], device: torch.device, local_size: int | None = None, **options: Any
) -> _Route:
    route = _CURRENT.get()
    if options.get("use_vmap"):
        raise UnsupportedError("it has a mask of its own")
    if not local_size:
        return route
    if local_size not in route.known:
        route.known[local_size] = _recognise(mask_function, local_size, device)
    return _Route(route.attend, route.known[local_size])


def _recognise(sees: Callable[..., Tensor], size: int, device: torch.device) -> Window:
    """The window that a mask function describes. The probe's sequences are too short to show a wrong guess."""
    queries = torch.tensor([0, size - 1, size, size + 1, 2 * size - 1, 2 * size], device=device)[:, None]
    keys = torch.arange(2 * size + 1, device=device)
    zero = keys[0]
    for window in (Window(size, chunked=False), Window(size, chunked=True)):
        if torch.equal(sees(zero, zero, queries, keys), (keys <= queries) & (keys >= window.start(queries))):
            return window
    raise UnsupportedError("its window is neither sliding nor chunked")


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _Route) or options.get("position_bias") is not None:
        raise UnsupportedError("it builds its own attention mask or bias")
    if not len(query) == len(key) == 1 or query.shape[2] != key.shape[2]:
        raise UnsupportedError("its keys are not those of its own tokens")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    params = AttentionParams(scale, attention_mask.window, options.get("softcap"), options.get("s_aux"))
    # Under autocast the values are bfloat16, while the rotation has made the queries and keys float32.
    query, key, value = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
    return attention_mask.attend(query, key, value, params).unsqueeze(0), None


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _route)
