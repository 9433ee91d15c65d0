"""Which completions go together, and how their tokens are laid out."""

from rollgrad.batching.packing import pack
from rollgrad.batching.splitting import Budget, minibatches, rounds

__all__ = ["Budget", "minibatches", "pack", "rounds"]
