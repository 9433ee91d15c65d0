"""A mismatch correction of your own: truncate each token's weight, and drop completions that drifted as a whole.

rollgrad train quickstart rollout.precision=int8 objective.correction.function=examples/correction_rule.py:two_levels
"""

from torch import Tensor

from rollgrad.objective import Mismatch


def two_levels(mismatch: Mismatch) -> Tensor:
    """One weight for each token, which multiplies its policy term."""
    drift = mismatch.completion_mean(mismatch.log_ratio).abs()
    return mismatch.log_ratio.exp().clamp(max=2) * (drift < 0.2)
