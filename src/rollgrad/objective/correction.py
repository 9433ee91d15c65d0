"""Rollout correction: importance weights for the mismatch between the sampler and the old policy."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rollgrad.objective.tokens import CompletionTokens, bounded_exp


@dataclass(frozen=True)
class Mismatch(CompletionTokens):
    """The per-token log-ratio of the old policy to the sampler."""

    log_ratio: Tensor  # [tokens]: old minus sampler; 0 where the engine gave no number


@dataclass(frozen=True)
class Correction:
    """Truncated or masked importance sampling."""

    level: str = "token"  # or sequence, or geometric
    mode: str = "truncate"  # or mask
    low: float = 0.0
    high: float = 2.0
    veto: float | None = None

    def __call__(self, mismatch: Mismatch) -> Tensor:
        """[tokens] weights."""
        weight = self.unbounded(mismatch)
        weight = weight.clamp(self.low, self.high) if self.mode == "truncate" else weight * ~self.outside(weight)
        return weight * ~self.vetoed(mismatch)

    def normaliser(self, mismatch: Mismatch) -> float:
        """What `normalize` divides the weights by, given all the tokens of an optimizer step."""
        return float(self.at_level(self(mismatch), mismatch).mean()) or 1.0

    def unbounded(self, mismatch: Mismatch) -> Tensor:
        if self.level == "token":
            return bounded_exp(mismatch.log_ratio)
        pool = mismatch.completion_sum if self.level == "sequence" else mismatch.completion_mean
        return bounded_exp(pool(mismatch.log_ratio))

    def outside(self, weight: Tensor) -> Tensor:
        return (weight < self.low) | (weight > self.high)

    def vetoed(self, mismatch: Mismatch) -> Tensor:
        # The ratio is not bounded here, so that a veto below exp(-20) can still act.
        return mismatch.completion_sum((mismatch.log_ratio.double().exp() < (self.veto or 0)).long()) > 0

    def at_level(self, values: Tensor, mismatch: Mismatch) -> Tensor:
        """[tokens] values at the level of the weights: one for each token, or one for each completion."""
        return values if self.level == "token" else values[mismatch.lengths.cumsum(0) - 1]


def mismatch_metrics(mismatch: Mismatch, correction: Correction | None) -> dict[str, float]:
    """The mismatch before any clipping, and the fractions of tokens that the correction changes."""
    rule = correction or Correction(high=torch.inf)
    d = mismatch.log_ratio.double()
    weight = rule.unbounded(mismatch)
    weights = rule.at_level(weight, mismatch).double()
    outside = rule.outside(weight).double().mean()
    metrics = {
        "mean_abs": d.abs().mean(),
        "max_abs": d.abs().max(),
        "kl": -d.mean(),
        "k3": (bounded_exp(d) - d - 1).mean(),
        "max_weight": weights.max(),
        "min_weight": weights.min(),
        "ess": weights.mean().square() / weights.square().mean(),
        "truncated": outside * (rule.mode == "truncate"),
        "masked": outside * (rule.mode == "mask"),
        "vetoed": rule.vetoed(mismatch).double().mean(),
    }
    return {f"mismatch/{name}": float(value) for name, value in metrics.items()}
