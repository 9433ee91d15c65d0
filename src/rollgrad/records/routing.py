"""The experts that a sampler chose in a mixture of experts."""

import hashlib
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, eq=False)
class RoutedExperts:
    """Row i is for token i of the prompt and the completion together. Tokens that predict nothing may be left out."""

    ids: np.ndarray  # [tokens, routers, experts per token] int16, with the routers in the order in which they run
    _digests: dict[int, bytes] = field(default_factory=dict, repr=False)

    def digest(self, tokens: int) -> bytes:
        """Of the choices for the first tokens."""
        if tokens not in self._digests:
            self._digests[tokens] = hashlib.blake2b(self.ids[:tokens].tobytes(), digest_size=16).digest()
        return self._digests[tokens]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RoutedExperts) and np.array_equal(self.ids, other.ids)

    def __hash__(self) -> int:
        return hash(self.digest(len(self.ids)))
