"""Runs a model's own forward on a sequence with images, for the checks that compare rollgrad's with it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rollgrad.models.text_model import text_decoder
from rollgrad.models.vision.encoding import kept_rope_deltas, model_inputs
from rollgrad.records.images import PromptImages


@contextmanager
def own_inputs(hf_model: Any, processor: Any, images: PromptImages | None, ids: Tensor) -> Iterator[dict[str, Any]]:
    """The keywords for [1, tokens] `ids`, which start with the prompt of `images`. Call the model inside the block."""
    text_only = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    if images is None:
        yield text_only
        return
    inputs, later = model_inputs(processor, images, ids.device), ids.shape[1] - images.length
    for name, value in inputs.items():
        if name.endswith("token_type_ids"):
            # They mark the images with 1. If they mark none, they are those of a prefix LM, where 1 is what follows.
            inputs[name] = F.pad(value, (0, later), value=int(not value.any()))
    is_stray = ids == getattr(hf_model.config, "image_token_id", -1)
    is_stray[:, : images.length] = False
    with kept_rope_deltas(hf_model), ExitStack() as stack:
        if is_stray.any():
            stack.enter_context(_embedded_as_text(hf_model, text_only, is_stray))
        # The model would look for an image for each placeholder, so later ones hide behind another id.
        other = int(ids[0, images.length - 1])
        yield inputs | text_only | {"input_ids": ids.masked_fill(is_stray, other)}


def _embedded_as_text(hf_model: Any, text_only: dict[str, Any], tokens: Tensor) -> Any:
    """A hook by which the decoder takes, for the [1, tokens] marked, what it takes in a pass without images."""
    decoder, plain = text_decoder(hf_model), dict[str, Any]()
    with decoder.register_forward_pre_hook(lambda _, __, arguments: plain.update(arguments), with_kwargs=True):
        hf_model(**text_only)

    def swap(module: nn.Module, positional: Any, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        for name, value in plain.items():
            if isinstance(value, Tensor) and value.is_floating_point() and value.shape[:2] == tokens.shape:
                arguments[name] = value.where(tokens.view(*tokens.shape, *[1] * (value.ndim - 2)), arguments[name])
        return positional, arguments

    return decoder.register_forward_pre_hook(swap, with_kwargs=True)
