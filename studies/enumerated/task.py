"""The task: `127` asks for three digits that sum to 12, with no 7 among them. `345` and `660` are two right answers."""

from functools import cache
from itertools import product

import torch
from torch import Tensor

DIGITS = 10  # the whole vocabulary: a digit's id is its value
LENGTH = 3  # of a prompt, and of a completion
TRIPLES = ["".join(digits) for digits in product("0123456789", repeat=LENGTH)]  # triple n spells the number n


def ids(triples: list[str]) -> Tensor:
    """[triples, 3]."""
    return torch.tensor([[int(digit) for digit in triple] for triple in triples])


def right_answers(prompts: list[str]) -> Tensor:
    """[prompts, 1000]: whether each of `TRIPLES` is right."""
    return _all_right_answers()[[int(prompt) for prompt in prompts]]


def solvable() -> list[str]:
    return [prompt for prompt, right in zip(TRIPLES, _all_right_answers(), strict=True) if right.any()]


@cache
def _all_right_answers() -> Tensor:
    digits = ids(TRIPLES)
    total, banned = 10 * digits[:, 0] + digits[:, 1], digits[:, 2]
    return (total[:, None] == digits.sum(1)) & (banned[:, None, None] != digits).all(-1)
