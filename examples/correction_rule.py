"""A custom importance sampling correction: truncates token weights, and masks completions with a large mean mismatch.

rollgrad train quickstart rollout.precision=int8 objective.correction.function=examples/correction_rule.py:two_levels
"""

from torch import Tensor

from rollgrad.objective import Mismatch


def two_levels(mismatch: Mismatch) -> Tensor:
    """Returns one importance weight per token, which multiplies its policy term."""
    drift = mismatch.completion_mean(mismatch.log_ratio).abs()
    return mismatch.log_ratio.exp().clamp(max=2) * (drift < 0.2)
