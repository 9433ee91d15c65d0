"""The order in which prompts are trained on."""

from functools import lru_cache

import numpy as np


def prompt_order(count: int, seed: int, start: int, n: int) -> list[int]:
    """Positions `start` to `start + n` of an endless stream in which each epoch is a new shuffle of `range(count)`."""
    if count < 1:
        raise ValueError("There is no order of 0 prompts.")
    return [int(_shuffle(count, seed, position // count)[position % count]) for position in range(start, start + n)]


@lru_cache(maxsize=2)
def _shuffle(count: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy keeps a bit generator's stream the same between releases, but not `permutation`'s: a resume needs that.
    return np.random.PCG64([epoch, seed]).random_raw(count).argsort(kind="stable")
