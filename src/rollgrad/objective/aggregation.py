"""From per-token terms to the loss of one optimizer step."""

from dataclasses import dataclass

from torch import Tensor

from rollgrad.objective.tokens import Tokens


@dataclass(frozen=True)
class Reduction:
    """Per-token losses to a scalar. The counts are the whole optimizer step's, so any micro-batching sums alike."""

    aggregate: str  # token_mean, sequence_mean or constant
    tokens: int  # trained ones
    completions: int  # with a trained token
    max_new_tokens: int

    def __call__(self, values: Tensor, tokens: Tokens) -> Tensor:
        """This micro-batch's contribution to the loss."""
        if self.aggregate == "sequence_mean":
            return (values / tokens.lengths[tokens.completion]).sum() / self.completions
        if self.aggregate == "constant":
            return values.sum() / (self.completions * self.max_new_tokens)
        return values.sum() / self.tokens
