"""Puts encoded images into a forward pass, at the entry of the text decoder."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from rollgrad.models.patches.attention_interface import UnsupportedError
from rollgrad.models.patches.forwards import patch_forwards
from rollgrad.models.text_model import tower_weights
from rollgrad.models.vision.bidirectional import with_reach
from rollgrad.models.vision.encoding import EncodedPrompt, ImageEncoder
from rollgrad.models.vision.spans import ImageSpan


class SplitImageError(UnsupportedError):
    """A pass has only part of a prompt whose tokens attend to later ones."""


def splice_images(encoder: ImageEncoder, spans: Sequence[ImageSpan], *, sharded: bool) -> AbstractContextManager[None]:
    """Inside it, a pass of the model on token ids alone sees the images of `spans`."""
    return patch_forwards({encoder.decoder: partial(_forward, encoder.decoder.forward, encoder, spans, sharded)})


def _forward(
    forward: Callable[..., Any], encoder: ImageEncoder, spans: Sequence[ImageSpan], sharded: bool, /, **arguments: Any
) -> Any:
    if (embeddings := arguments.get("inputs_embeds")) is None:
        raise UnsupportedError("its images do not enter the text model as the embeddings of tokens")
    if sharded and torch.is_grad_enabled():
        # FSDP reduces the gradients that exist, so a rank with no images must have the same ones as the others.
        used = sum(weight.flatten()[0] for weight in tower_weights(encoder.hf_model) if weight.requires_grad)
        arguments["inputs_embeds"] = embeddings + 0 * used
    tokens = embeddings.shape[:2].numel()
    if spans := [span for span in spans if -span.images.length < span.start < tokens]:
        given = [name for name, value in arguments.items() if value is not None]
        distinct = dict.fromkeys(span.images for span in spans)
        encoded = {images: encoder.encode(images, embeddings.device, given) for images in distinct}
        parts = [(span.start, encoded[span.images]) for span in spans]
        arguments |= _spliced(arguments, [(max(start, 0), _cut(part, -start, tokens - start)) for start, part in parts])
    return forward(**arguments)


def _cut(encoded: EncodedPrompt, start: int, stop: int) -> EncodedPrompt:
    """Its tokens [start, stop), as far as it has them."""
    if start <= 0 and stop >= len(encoded.is_image):
        return encoded
    tokens = slice(max(start, 0), stop)
    rows = slice(int(encoded.is_image[: tokens.start].sum()), int(encoded.is_image[:stop].sum()))
    if encoded.reach:
        raise SplitImageError("the tokens of its images attend to later ones")
    return EncodedPrompt(
        encoded.is_image[tokens],
        encoded.features[rows],
        None if encoded.positions is None else encoded.positions[:, tokens],
        {name: value[tokens] for name, value in encoded.per_token.items()},
        tree_map_only(Tensor, lambda x: x[rows], encoded.per_image_token),
        {},
    )


def _spliced(arguments: dict[str, Any], parts: list[tuple[int, EncodedPrompt]]) -> dict[str, Any]:
    """The decoder's arguments that change, for prompts that start at these tokens."""
    embeddings, parts = arguments["inputs_embeds"], sorted(parts, key=lambda part: part[0])
    shape, device, prompts = embeddings.shape[:2], embeddings.device, [encoded for _, encoded in parts]
    tokens = torch.cat([start + torch.arange(len(encoded.is_image)) for start, encoded in parts])
    image_tokens = tokens[torch.cat([encoded.is_image for encoded in prompts])].to(device)
    tokens = tokens.to(device)

    def joined(*values: Any) -> Any:
        return torch.cat([value.to(device) for value in values]) if isinstance(values[0], Tensor) else values[0]

    def put(whole: Tensor, indices: Tensor, values: Sequence[Tensor]) -> Tensor:
        """`whole` is [batch, length, ...]."""
        return whole.flatten(0, 1).index_put((indices,), joined(*values).to(whole.dtype)).unflatten(0, shape)

    changes = tree_map(joined, *(encoded.per_image_token for encoded in prompts))
    changes["inputs_embeds"] = put(embeddings, image_tokens, [encoded.features for encoded in prompts])
    for name, value in prompts[0].per_token.items():
        zeros = value.new_zeros(*shape, *value.shape[1:], device=device)
        changes[name] = put(zeros, tokens, [encoded.per_token[name] for encoded in prompts])
    if own := [encoded.positions.T for encoded in prompts if encoded.positions is not None]:
        if (plain := arguments.get("position_ids")) is None:
            plain = torch.arange(shape[1], device=device)
        plain = plain[..., None].expand(*shape, own[0].shape[1])  # a text token has one position on every axis
        changes["position_ids"] = put(plain, tokens, own).permute(2, 0, 1)
    if kinds := {kind for encoded in prompts for kind in encoded.reach}:
        masks = arguments.get("attention_mask")
        masks = {None: masks} if None in kinds else dict(masks or {})
        for kind in kinds:
            reaches = [(start, encoded.reach[kind]) for start, encoded in parts if kind in encoded.reach]
            masks[kind] = with_reach(masks[kind], reaches, embeddings)
        changes["attention_mask"] = masks.get(None, masks)
    return changes
