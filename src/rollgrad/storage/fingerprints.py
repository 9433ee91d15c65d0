"""Hashes of the prompts and of a model passed from Python, so that a resume can tell if they have changed."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from rollgrad.records import Message, Prompt

FROZEN = "The frozen part of model.name"  # the key of its digest in a checkpoint, and its name in errors

_SAMPLED = 1000  # evenly spaced prompts: a million are too many to encode at every start
_SAMPLED_WITH_IMAGES = 8


def of_prompts(prompts: Sequence[Prompt]) -> str:
    """With images, a digest of every row's stands for most of the ids, which take the processor to make."""
    if images := getattr(prompts, "images_digest", None):
        return _digest((len(prompts), images, list(map(_ids, _sample(prompts, _SAMPLED_WITH_IMAGES)))))
    return _digest((len(prompts), list(map(_ids, _sample(prompts)))))


def render_as_in_0_1(prompts: Sequence[Prompt], tokenizer: Any) -> bool:
    """Whether version 0.1.0 surely made the same ids. It gave the template the messages as they are, on any day."""

    def is_plain(chat: list[Message], ids: tuple[int, ...]) -> bool:
        prefill = chat[-1]["role"] == "assistant"
        with suppress(Exception):  # a template is a program, and can raise anything
            plain = tokenizer.apply_chat_template(
                chat, add_generation_prompt=not prefill, continue_final_message=prefill, return_dict=False
            )
            return ids[-len(plain) :] == tuple(plain) and "strftime_now" not in str(tokenizer.chat_template)
        return False

    return all(isinstance(p.content, str) or is_plain(p.content, p.ids) for p in _sample(prompts))


def of_loaded_model(model: Any, out: str) -> str | None:
    """Hashes the weights when the run in `out` first saw them. Training changes them, so it is cached on the model."""
    if isinstance(model, str):
        return None
    # Inside peft's wrapper, so that a run which added LoRA goes on with either the model or the result's.
    seen = vars(model.get_base_model() if hasattr(model, "get_base_model") else model).setdefault(
        "_rollgrad_origins", {}
    )
    if out not in seen:
        seen[out] = _digest([weight.detach().flatten()[-16:].tolist() for weight in model.parameters()])
    return seen[out]


def _ids(prompt: Prompt) -> tuple[int, ...]:
    return sum((branch.completion_ids for branch in prompt.demonstration), prompt.ids)


def _sample(prompts: Sequence[Prompt], count: int = _SAMPLED) -> Sequence[Prompt]:
    return prompts[:: -(-len(prompts) // count)]


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
