"""Compares a pass with images with the model's own forward at start-up, and refuses a model for which they differ."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from rollgrad.errors import UserError, first_line
from rollgrad.hardware import is_out_of_memory
from rollgrad.image_files import png_bytes
from rollgrad.models.language_model import LanguageModel
from rollgrad.models.patches.attention_interface import UnsupportedError
from rollgrad.models.patches.recurrence_interface import reference_recurrence
from rollgrad.models.probe import agree, probe_trajectories
from rollgrad.models.text_model import is_multimodal
from rollgrad.models.vision.cache import ImageCache
from rollgrad.models.vision.own_forward import own_inputs
from rollgrad.models.vision.spans import ImageSpan
from rollgrad.models.vision.splicing import SplitImageError
from rollgrad.records import Trajectory, pack
from rollgrad.records.images import Image, PromptImages

_PICTURE = (96, 160, 3)  # not square, so that multi-axis positions show which axis is which
# Guesses, wider than the probe's for text: this prompt may have a thousand tokens, and there is no fallback.
_TOLERANCES = {torch.float32: 5e-4, torch.bfloat16: 0.15}


def with_images(model: LanguageModel, processor: Any, key: str) -> LanguageModel:
    """The model, able to see what `processor` makes of images. With no processor it is as it was."""
    if processor is None:
        return model
    name = type(model.hf_model).__name__
    if not is_multimodal(model.hf_model.config):
        raise UserError(f"{key}: the prompts have images, which {name} cannot see. Use a vision-language model.")
    model = replace(model, processor=processor)
    # In float32 where the weights allow, as bfloat16's noise would hide a small difference.
    exact = replace(model, dtype=model.sharding.gathers_in, checkpointing=False, image_cache=ImageCache())
    try:
        with reference_recurrence(model.hf_model):
            problem = _difference(exact, key)
    except Exception as error:
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        problem = first_line(error) if isinstance(error, UnsupportedError) else f"trying raised {error!r:.160}"
    model.sharding.reshard(model.module)
    if problem := next(filter(None, model.sharding.mesh.world.all_gather_object(problem)), None):
        cure = "Use another vision-language model" if key == "model.name" else "Use a model with the policy's processor"
        raise UserError(f"{key}: {name} cannot be given these images, as {problem}. {cure}.")
    return model


@torch.no_grad()
def _difference(model: LanguageModel, key: str) -> str | None:
    images, prompt = _made_up_prompt(model.processor)
    text = probe_trajectories(model)[1]
    ids = torch.tensor([prompt + text.completion_ids[:-1]], device=model.device)
    # After a row without images, so that the prompt does not start the pass.
    batch = pack([text, Trajectory(1, prompt, text.completion_ids, images=images)])
    if model.sharding.mesh.context.size > 1:
        try:  # every rank on the same part of the prompt, so that all of them raise or none
            model.run(ids[:, : len(prompt) - 1], slice(0), images=[ImageSpan(0, images)], use_cache=False)
        except SplitImageError as error:
            raise UserError(f"parallel.context cannot split the prompts of {key}, as {error}. Set it to 1.") from None
    hidden = model.predict(batch).hidden[len(text.completion_ids) :].float()
    with own_inputs(model.hf_model, model.processor, images, ids) as inputs:
        expected = model.run(inputs.pop("input_ids"), slice(len(prompt) - 1, None), **inputs)[0].hidden.float()
    is_close = (hidden - expected).norm() <= _TOLERANCES[model.dtype] * expected.norm()
    return None if is_close or agree(hidden, expected, model) else "its own forward gives other logits"


def _made_up_prompt(processor: Any) -> tuple[PromptImages, tuple[int, ...]]:
    """A prompt with one picture of noise, and its ids."""
    from PIL.Image import fromarray

    image = Image.of(png_bytes(fromarray(np.random.default_rng(0).integers(0, 256, _PICTURE, np.uint8))))
    if placeholder := getattr(processor, "image_token", None):
        text = f"{placeholder}what is it?"
    else:
        content = [{"type": "image"}, {"type": "text", "text": "what is it?"}]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    ids = tuple(PromptImages((image,), text, 0).inputs(processor)["input_ids"][0].tolist())
    return PromptImages((image,), text, len(ids)), ids
