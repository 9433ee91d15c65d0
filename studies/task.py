"""The task: `127` asks for three digits that sum to 12, with no 7 among them. `345` and `660` are two right answers."""

import random
from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor

DIGITS = 10  # the whole vocabulary: a digit's id is its value
LENGTH = 3  # of a prompt, and of a completion
TRIPLES = ["".join(digits) for digits in product("0123456789", repeat=LENGTH)]  # triple n spells the number n

_HELD_OUT_SHARE = 0.2


def is_right(prompt: str, completion: str) -> bool:
    return sum(map(int, completion)) == int(prompt[:2]) and prompt[2] not in completion


def reward(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    return [float(is_right(prompt, completion)) for prompt, completion in zip(prompts, completions, strict=True)]


def ids(triples: list[str]) -> Tensor:
    """[triples, 3]."""
    return torch.tensor([[int(digit) for digit in triple] for triple in triples])


def right_answers(prompts: list[str]) -> Tensor:
    """[prompts, 1000]: whether each of `TRIPLES` is right."""
    return _all_right_answers()[[int(prompt) for prompt in prompts]]


@cache
def split() -> tuple[list[str], list[str]]:
    """The training and the held-out prompts. Those with no right answer are in neither."""
    solvable = [prompt for prompt, right in zip(TRIPLES, _all_right_answers(), strict=True) if right.any()]
    held_out = set(random.Random(0).sample(solvable, round(_HELD_OUT_SHARE * len(solvable))))
    return [prompt for prompt in solvable if prompt not in held_out], sorted(held_out)


@cache
def _all_right_answers() -> Tensor:
    digits = ids(TRIPLES)
    total, banned = 10 * digits[:, 0] + digits[:, 1], digits[:, 2]
    return (total[:, None] == digits.sum(1)) & (banned[:, None, None] != digits).all(-1)
