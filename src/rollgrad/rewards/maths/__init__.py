"""Marks a maths answer: finds it in the reply, parses it and compares it with the reference.

No step searches or simplifies, and every number's size is bounded. So a verdict needs no time limit, and is the same
in any thread and on any machine.
"""

from rollgrad.rewards.maths.comparison import same_answer
from rollgrad.rewards.maths.extraction import final_answers, reference_answer


def is_correct(reply: str, reference: str) -> bool | None:
    """None if the reference, which may be a worked solution, holds no answer."""
    if not (expected := reference_answer(reference)):
        return None
    return any(same_answer(expected, answer) for answer in final_answers(reply, expected))
