"""Encodes a prompt's images, by running the model's own forward on it as far as the text decoder."""

from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from rollgrad.errors import UserError
from rollgrad.models.patches.attention_interface import UnsupportedError, attn_implementation
from rollgrad.models.patches.forwards import patch_forwards
from rollgrad.models.text_model import text_decoder, tower_weights
from rollgrad.models.vision.cache import ImageCache
from rollgrad.records.images import PromptImages


class EncodedPrompt(NamedTuple):
    """What a prompt's images change in the text decoder's arguments. None of it depends on the text model's weights."""

    is_image: Tensor  # [tokens] bool, on the host: whose embeddings come from the tower
    features: Tensor  # [image tokens, hidden]: those embeddings
    positions: Tensor | None  # [axes, tokens], under multi-axis RoPE
    # Further arguments by name, such as features that are added to later layers, and the mask that says where.
    per_token: dict[str, Tensor]  # [tokens, ...]
    per_image_token: dict[str, Any]  # containers of [image tokens, ...]
    # [tokens, 2] on the host: the first and last key that each token sees, for the layer types in which one sees ahead.
    # The type is None if all layers have one mask.
    reach: dict[str | None, Tensor]


class _DecoderReachedError(Exception):
    """Ends a forward pass at the text decoder. Its argument is the decoder's keywords."""


class ImageEncoder:
    """Encodes prompts for one model. With a frozen tower it encodes each once, for as long as `cache` keeps it."""

    def __init__(self, hf_model: Any, processor: Any, cache: ImageCache, dtype: torch.dtype) -> None:
        self.hf_model, self.processor, self.decoder = hf_model, processor, text_decoder(hf_model)
        self._cache, self._dtype = cache, dtype
        self.is_frozen = not any(weight.requires_grad for weight in tower_weights(hf_model))
        self._rope_index = next((m.get_rope_index for m in hf_model.modules() if hasattr(m, "get_rope_index")), None)

    @property
    def shifts_positions(self) -> bool:
        return self._rope_index is not None

    def position_offset(self, images: PromptImages) -> int:
        """It needs no weights, so it also works outside a pass of a sharded model."""
        if self._rope_index is None:
            return 0
        if (offset := self._cache.get(key := _key(images, "offset"))) is None:
            offset = int(self._rope_index(**model_inputs(self.processor, images, torch.device("cpu")))[1])
            self._cache.put(key, offset)
        return offset

    def encode(self, images: PromptImages, device: torch.device, given: Collection[str]) -> EncodedPrompt:
        """For use inside a pass, whose weights and patches it needs. That pass gives the decoder `given` by itself."""
        if not self.is_frozen:
            return self._encode(images, device, given)
        if (encoded := self._cache.get(key := _key(images, self._dtype))) is None:
            with torch.no_grad():
                encoded = self._encode(images, device, given)
            self._cache.put(key, tree_map_only(Tensor, lambda x: x.to("cpu", copy=True), encoded))
        return encoded

    def _encode(self, images: PromptImages, device: torch.device, given: Collection[str]) -> EncodedPrompt:
        arguments = self._decoder_arguments(model_inputs(self.processor, images, device))
        if (embeddings := arguments.pop("inputs_embeds", None)) is None or embeddings.shape[:2] != (1, images.length):
            raise UnsupportedError("its images do not enter the text model as the embeddings of tokens")
        is_image = ~embeddings[0].isposinf().all(1)
        positions, masks = arguments.pop("position_ids", None), arguments.pop("attention_mask", None)
        per_token, per_image_token = {}, {}
        for name in signature(type(self.decoder).forward).parameters:
            if (value := arguments.get(name)) is None or name in given:
                continue
            if isinstance(value, Tensor) and value.shape[:2] == (1, images.length):
                per_token[name] = value[0]
            elif isinstance(value, Tensor | list | tuple | dict):
                per_image_token[name] = value
        masks = masks if isinstance(masks, dict) else {None: masks}
        return EncodedPrompt(
            is_image.cpu(),
            embeddings[0, is_image],
            positions[:, 0] if positions is not None and positions.ndim == 3 else None,
            per_token,
            per_image_token,
            {kind: reach for kind, mask in masks.items() if (reach := _reach(mask)) is not None},
        )

    def _decoder_arguments(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Text tokens are embedded as infinity, which marks the rows that no image replaces."""

        def stop(*_: object, **arguments: Any) -> None:
            raise _DecoderReachedError(arguments)

        def mark(module: nn.Module, ids: object, embeddings: Tensor) -> Tensor:
            return torch.full_like(embeddings, torch.inf)

        with (
            attn_implementation(self.hf_model.config, "sdpa"),  # for masks as tensors
            patch_forwards({self.decoder: stop}),
            self.hf_model.get_input_embeddings().register_forward_hook(mark),
            kept_rope_deltas(self.hf_model),
        ):
            try:  # not through `__call__`, as FSDP's hooks have run for the pass that this is inside
                type(self.hf_model).forward(self.hf_model, **inputs, use_cache=False)
            except _DecoderReachedError as reached:
                return dict(reached.args[0])
        raise UnsupportedError("it has no separate text decoder")


def model_inputs(processor: Any, images: PromptImages, device: torch.device) -> dict[str, Any]:
    """The keywords of the model's own forward for one prompt."""
    inputs = tree_map_only(Tensor, lambda x: x.to(device), images.inputs(processor))
    if (length := inputs["input_ids"].shape[1]) != images.length:
        raise UserError(
            f"A prompt with images had {images.length:,} tokens, and now the processor makes {length:,} of it. Use the "
            "same images, processor and data.processor_kwargs as when it was sampled."
        )
    return {name: value for name, value in inputs.items() if name != "labels"}


@contextmanager
def kept_rope_deltas(hf_model: nn.Module) -> Iterator[None]:
    """A model with multi-axis RoPE remembers its last images' offset, and would add it to later cached passes."""
    before = {module: vars(module)["rope_deltas"] for module in hf_model.modules() if "rope_deltas" in vars(module)}
    try:
        yield
    finally:
        for module, deltas in before.items():
            vars(module)["rope_deltas"] = deltas


def _key(images: PromptImages, what: Hashable) -> Hashable:
    """Without the images' bytes, which the cache would keep alive uncounted."""
    return tuple(image.digest for image in images.images), images.text, images.length, what


def _reach(mask: Any) -> Tensor | None:
    if not isinstance(mask, Tensor) or mask.ndim != 4:
        return None
    visible = (mask if mask.dtype == torch.bool else mask == 0)[0, 0].cpu()
    if not visible.triu(1).any():
        return None
    first = visible.byte().argmax(1)
    last = len(visible) - 1 - visible.flip(1).byte().argmax(1)
    if not torch.equal(visible.sum(1), last - first + 1):
        raise UnsupportedError("the tokens that an image attends to are not one run")
    return torch.stack([first, last], 1)
