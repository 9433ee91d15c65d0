"""Where the prompts with images lie in a forward pass."""

from dataclasses import dataclass

from rollgrad.records.images import PromptImages


@dataclass(frozen=True)
class ImageSpan:
    """The tokens [start, start + images.length) of a pass are this prompt, whole, from its position 0."""

    start: int
    images: PromptImages
