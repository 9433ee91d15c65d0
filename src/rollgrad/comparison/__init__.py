"""Whether two arms really differ: the differences of their final results, with intervals paired by prompt and seed.

An arm is the runs that differ only in their seed. A sweep's summary and the report both use this.
"""

from rollgrad.comparison.arms import Comparison, chance_note, compare
from rollgrad.comparison.difference import Difference, paired_difference
from rollgrad.comparison.outcome import Outcome, informative, read_outcome

__all__ = [
    "Comparison",
    "Difference",
    "Outcome",
    "chance_note",
    "compare",
    "informative",
    "paired_difference",
    "read_outcome",
]
