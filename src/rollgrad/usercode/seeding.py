"""Seeds the global random generators for a user's function, from the run's seed, and restores them afterwards."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_number(seed: tuple[int, ...]) -> int:
    return int(np.random.SeedSequence(seed).generate_state(1)[0])


def reseed(seed: tuple[int, ...]) -> None:
    number = seed_number(seed)
    random.seed(number)
    np.random.seed(number)
    torch.default_generator.manual_seed(number)


@contextmanager
def seeded(seed: tuple[int, ...]) -> Iterator[None]:
    """Inside, draws from `random`, numpy and torch follow from the seed, so they repeat after a resume."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        reseed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
