"""A custom advantage function: compares each reward with the best in its group.

rollgrad train quickstart objective.advantage.function=examples/advantage_rule.py:beat_the_field
"""

from torch import Tensor

from rollgrad.objective import Outcomes


def beat_the_field(outcomes: Outcomes) -> Tensor:
    """Returns one advantage per scored completion. The fewer completions tie for the best, the more each gets."""
    best = (outcomes.reward == outcomes.group_reduce(outcomes.reward, "amax")).double()
    return best / outcomes.group_reduce(best, "mean") - 1
