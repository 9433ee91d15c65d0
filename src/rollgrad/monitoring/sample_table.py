"""A step's samples as the rows of a table of bounded size."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from rollgrad.errors import printable

_MOST_ROWS, _MOST_CHARACTERS = 16, 10_000


class Row(NamedTuple):
    step: int
    group: int
    reward: float | None
    finish: str
    tokens: int
    entropy: float | None  # the mean
    forks: int
    prompt: str
    completion: str


def sample_rows(samples: Sequence[Mapping[str, Any]]) -> list[Row]:
    return [_row(sample) for sample in samples[:_MOST_ROWS]]


def _row(sample: Mapping[str, Any]) -> Row:
    entropies = [entropy for entropy in sample["entropy"] if entropy is not None]
    return Row(
        step=sample["step"],
        group=sample["group"],
        reward=sample["reward"],
        finish=sample["finish"],
        tokens=len(sample["tokens"]),
        entropy=fmean(entropies) if entropies else None,
        forks=len(sample["forks"]),
        prompt=_shortened(sample["prompt"]),
        completion=_shortened("".join(sample["tokens"])),
    )


def _shortened(text: str) -> str:
    """The middle goes, since an answer is at the end."""
    if (excess := len(text) - _MOST_CHARACTERS) > 0:
        half = _MOST_CHARACTERS // 2
        text = f"{text[:half]}\n[{excess:,} characters left out]\n{text[-half:]}"
    return printable(text)
