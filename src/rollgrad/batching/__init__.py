"""Which completions go together, and how their tokens are laid out."""

from rollgrad.batching.packing import pack
from rollgrad.batching.splitting import Budget, micro_batches, minibatches

__all__ = ["Budget", "micro_batches", "minibatches", "pack"]
