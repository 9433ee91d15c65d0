"""Sequences laid in one row with no padding, each prompt once for all its completions."""

from dataclasses import dataclass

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
