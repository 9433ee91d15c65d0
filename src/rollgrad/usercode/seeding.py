"""Seeds the global random generators for a user's function, from the run's seed, and restores them afterwards."""

import ctypes
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch

Seed = tuple[int, ...]

_MT19937_BYTES = 625 * 4  # 624 words and a position


class _NumpyState(NamedTuple):
    exported: Any
    memory: bytes | None  # of the bit generator, if that is all of the state


_State = tuple[Any, _NumpyState, torch.Tensor]


class RandomStream:
    """One caller's own state of the global generators of `random`, numpy and torch."""

    _outside: "_State | None" = None  # as the last stream found it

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
        outside = RandomStream._outside = _get_state(RandomStream._outside)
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
            self._state = _get_state(self._state)
            _set_state(outside)


def seed_number(seed: Seed) -> int:
    return int(np.random.SeedSequence(seed).generate_state(1)[0])


def seeded(seed: Seed | None) -> AbstractContextManager[None]:
    """Inside, draws from `random`, numpy and torch follow from the seed, so they repeat after a resume."""
    return nullcontext() if seed is None else RandomStream(seed).active()


def global_state() -> object:
    """Equal at two moments if nothing has been drawn in between, outside a `RandomStream`."""
    python, numpy, of_torch = _get_state(None)
    return python, repr(numpy.exported), of_torch.tolist()


def _get_state(likely: _State | None) -> _State:
    """`likely` is what the state is if nothing has been drawn."""
    return random.getstate(), _numpy_state(likely and likely[1]), torch.get_rng_state()


def _set_state(state: _State) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1].exported)
    torch.set_rng_state(state[2])


def _numpy_state(likely: _NumpyState | None) -> _NumpyState:
    """numpy is slow to export its state and to import an array, and each `await` would need both twice."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]  # public, but not in the stubs
    if not isinstance(generator, np.random.MT19937):
        return _NumpyState(np.random.get_state(legacy=False), None)
    memory = ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)
    if likely and likely.memory == memory:
        return likely
    exported: Any = np.random.get_state()
    name, words, position, has_gauss, gauss = exported
    # Taking a cached normal number leaves the memory as it was.
    return _NumpyState((name, words.tolist(), position, has_gauss, gauss), None if has_gauss else memory)
