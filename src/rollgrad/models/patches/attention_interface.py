"""Plugs rollgrad's attention into a model, through transformers' AttentionInterface and AttentionMaskInterface.

Instead of a mask tensor, `_make_mask` returns `AttentionMetadata`: the attention function and the layer's window. The
model passes it to each layer as `attention_mask`, and each layer passes it to `_attention`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface

from rollgrad.models.attention.eager import Attend, AttentionParams, Window

_NAME = "rollgrad"


class UnsupportedError(Exception):
    """The model does something that a fast path cannot. The message says what."""


@dataclass(frozen=True)
class AttentionMetadata:
    """What a layer gets as its `attention_mask`."""

    attend: Attend
    window: Window | None = None
    windows: dict[int, Window] = field(default_factory=dict)
    # Molmo 2 makes a mask from its mask, and transformers reads these of one that is prepared already.
    ndim: ClassVar[int] = 4
    shape: ClassVar[tuple[int, ...]] = (1, 1, 1, 1)

    def __getitem__(self, index: Any) -> Self:
        """Gemma 4 slices its masks to the tokens whose logits are kept, which are all of them."""
        if not isinstance(index, tuple) or any(part not in (slice(None), slice(0, None)) for part in index):
            raise UnsupportedError("it builds its own attention mask or bias")
        return self


_CURRENT: ContextVar[AttentionMetadata] = ContextVar("rollgrad_attention")


@contextmanager
def patch_attention(config: Any, attend: Attend, windows: dict[int, Window]) -> Iterator[None]:
    """The model with this config uses `attend`. `windows` caches the detected windows, by size."""
    token = _CURRENT.set(AttentionMetadata(attend, windows=windows))
    try:
        with attn_implementation(config, _NAME):
            yield
    finally:
        _CURRENT.reset(token)


@contextmanager
def attn_implementation(config: Any, name: str) -> Iterator[None]:
    """Of the text model. The towers of a multimodal one keep theirs."""
    configs, text = list(all_configs(config)), config.get_text_config()
    before = [part._attn_implementation for part in configs]
    config._attn_implementation = name
    if text is not config:
        kept = {id(part) for part in all_configs(text)}
        for part, earlier in zip(configs, before, strict=True):
            if id(part) not in kept and all(each is not text for each in all_configs(part)):
                part._attn_implementation = earlier
    try:
        yield
    finally:
        for part, earlier in zip(configs, before, strict=True):
            part._attn_implementation = earlier


def all_configs(config: Any) -> Iterator[Any]:
    yield config
    for key in config.sub_configs:
        if (part := getattr(config, key, None)) is not None:
            yield from all_configs(part)


def _make_mask(
    *, mask_function: Callable[..., Tensor], device: torch.device, local_size: int | None = None, **options: Any
) -> AttentionMetadata:
    metadata = _CURRENT.get()
    if options.get("use_vmap"):
        raise UnsupportedError("it has a custom mask")
    if not local_size:
        return metadata
    if local_size not in metadata.windows:
        metadata.windows[local_size] = _detect_window(mask_function, local_size, device)
    return AttentionMetadata(metadata.attend, metadata.windows[local_size])


def _detect_window(mask_function: Callable[..., Tensor], size: int, device: torch.device) -> Window:
    """The window that a mask function describes. The probe's sequences are too short to show a wrong guess."""
    queries = torch.tensor([0, size - 1, size, size + 1, 2 * size - 1, 2 * size], device=device)[:, None]
    keys = torch.arange(2 * size + 1, device=device)
    with _ClampedLookups():
        visible = mask_function(keys[0], keys[0], queries, keys)
    for window in (Window(size, chunked=False), Window(size, chunked=True)):
        if torch.equal(visible, (keys <= queries) & (keys >= window.start(queries))):
            return window
    raise UnsupportedError("its window is neither sliding nor chunked")


class _ClampedLookups(TorchFunctionMode):
    """A mask function may look its tokens up, as in whether they are of one image. Those past the end are the last."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and isinstance(args[1], tuple) and all(map(torch.is_tensor, args[1])):
            args = args[0], tuple(x.clamp(max=size - 1) for x, size in zip(args[1], args[0].shape, strict=False))
        return func(*args, **kwargs or {})


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, AttentionMetadata) or options.get("position_bias") is not None:
        raise UnsupportedError("it builds its own attention mask or bias")
    if options.get("indices") is not None:  # the probe's sequences are too short for it to leave any key out
        raise UnsupportedError("its attention is sparse")
    if not len(query) == len(key) == 1 or query.shape[2] != key.shape[2]:
        raise UnsupportedError("its keys are not those of its own tokens")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    params = AttentionParams(scale, attention_mask.window, options.get("softcap"), options.get("s_aux"))
    # Under autocast the values are bfloat16, while RoPE has made the queries and keys float32.
    query, key, value = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
    return attention_mask.attend(query, key, value, params).unsqueeze(0), None


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _make_mask)
