"""Lays examples in one row. The shift by one, from a token to the state that predicts it, happens here."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor


@dataclass(frozen=True)
class Example:
    """A prompt, a completion, and the places in that completion whose tokens are to be predicted."""

    prompt: tuple[int, ...]
    completion: tuple[int, ...]
    places: tuple[int, ...]  # ascending, and at least one

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.completion)


@dataclass(frozen=True)
class Family:
    """The rows of one prompt and, right after them, of its completions."""

    prompt: range
    completions: tuple[range, ...]

    @property
    def tail(self) -> range:
        """The rows of all the completions."""
        return range(self.prompt.stop, self.completions[-1].stop if self.completions else self.prompt.stop)


@dataclass(frozen=True)
class Pack:
    examples: tuple[Example, ...]
    families: tuple[Family, ...]
    ids: Tensor  # [rows]
    positions: Tensor  # [rows], each in its own sequence
    predictors: Tensor  # [tokens]: the row whose state predicts each token, example by example
    targets: Tensor  # [tokens]


def pack(examples: Sequence[Example]) -> Pack:
    """Neighbours with the same prompt share its rows."""
    ids: list[int] = []
    positions: list[int] = []
    predictors: list[int] = []
    families = []
    for prompt, siblings in groupby(examples, key=lambda example: example.prompt):
        prompt_rows = range(len(ids), len(ids) + len(prompt))
        ids += prompt
        positions += range(len(prompt))
        completions = []
        for example in siblings:
            rows = range(len(ids), len(ids) + completion_rows(example))
            ids += example.completion[: len(rows)]
            positions += range(len(prompt), len(prompt) + len(rows))
            predictors += [rows[place - 1] if place else prompt_rows[-1] for place in example.places]
            if rows:
                completions.append(rows)
        families.append(Family(prompt_rows, tuple(completions)))
    targets = [example.completion[place] for example in examples for place in example.places]
    return Pack(tuple(examples), tuple(families), *map(torch.tensor, (ids, positions, predictors, targets)))


def completion_rows(example: Example) -> int:
    """The last predicted token, and whatever follows it, is input to nothing that is needed."""
    return example.places[-1]
