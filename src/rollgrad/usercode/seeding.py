"""Seeds the global random generators for a user's function, from the run's seed, and restores them afterwards."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

Seed = tuple[int, ...]
_State = tuple[Any, Any, torch.Tensor]


class RandomStream:
    """One caller's own state of the global generators of `random`, numpy and torch."""

    def __init__(self, seed: Seed) -> None:
        self._seed = seed
        self._state: _State | None = None
        self._children = 0

    def child(self) -> "RandomStream":
        self._children += 1
        return RandomStream((*self._seed, 0, 0, self._children))

    @contextmanager
    def active(self) -> Iterator[None]:
        """Inside, draws go on from where this stream left off."""
        outside = _get_state()
        if self._state is None:
            number = seed_number(self._seed)
            random.seed(number)
            np.random.seed(number)
            torch.default_generator.manual_seed(number)
        else:
            _set_state(self._state)
        try:
            yield
        finally:
            self._state = _get_state()
            _set_state(outside)


def seed_number(seed: Seed) -> int:
    return int(np.random.SeedSequence(seed).generate_state(1)[0])


def seeded(seed: Seed | None) -> AbstractContextManager[None]:
    """Inside, draws from `random`, numpy and torch follow from the seed, so they repeat after a resume."""
    return nullcontext() if seed is None else RandomStream(seed).active()


def _get_state() -> _State:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def _set_state(state: _State) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])
