"""Images in prompts: from a prompt's pictures to what its text decoder takes, and into a packed pass."""

from rollgrad.models.vision.spans import ImageSpan

__all__ = ["ImageSpan"]
