"""Hashes of the prompts and of a model passed from Python, so that a resume can tell if they have changed."""

import hashlib
from collections.abc import Sequence
from typing import Any

from rollgrad.records import Prompt

_SAMPLED = 1000  # evenly spaced prompts: a million are too many to encode at every start


def of_prompts(prompts: Sequence[Prompt]) -> str:
    sample = [prompts[index].ids for index in range(0, len(prompts), -(-len(prompts) // _SAMPLED))]
    return _digest((len(prompts), sample))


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


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
