"""Lays examples in one row. The shift by one, from a token to the state that predicts it, happens here."""

from collections.abc import Sequence
from itertools import groupby

import torch

from rollgrad.records import Example, Family, Pack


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
