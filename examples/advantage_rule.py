"""An advantage rule of your own: measure each reward against the best of its group.

rollgrad train quickstart objective.advantage.function=examples/advantage_rule.py:beat_the_field
"""

from torch import Tensor

from rollgrad.objective import Outcomes


def beat_the_field(outcomes: Outcomes) -> Tensor:
    """One number for each scored completion. A rare best answer earns more than a common one."""
    best = (outcomes.reward == outcomes.group_reduce(outcomes.reward, "amax")).double()
    return best / outcomes.group_reduce(best, "mean") - 1
