"""Where the prompts with images lie in a forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass

from rollgrad.records.images import PromptImages


@dataclass(frozen=True)
class ImageSpan:
    """The tokens [start, start + images.length) of a pass are this prompt, whole, from its position 0.

    Padded rows count as laid end to end. Only under context parallelism may it reach beyond a rank's tokens.
    """

    start: int
    images: PromptImages


def row_spans(images: Sequence[PromptImages | None], width: int) -> list[ImageSpan]:
    """For a batch of rows of `width` tokens, which start with these prompts."""
    return [ImageSpan(row * width, each) for row, each in enumerate(images) if each]
