"""`rollgrad check --gradient`: the learner's gradient against plain autograd through the model's own forward."""

from rollgrad.run.gradient_check.verdict import check_gradient

__all__ = ["check_gradient"]
