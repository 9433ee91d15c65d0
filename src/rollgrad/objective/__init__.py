"""The objective: small pure functions of per-token numbers. It needs torch alone."""

from rollgrad.objective.advantages import Outcomes
from rollgrad.objective.correction import Mismatch
from rollgrad.objective.tokens import Tokens, needs

__all__ = ["Mismatch", "Outcomes", "Tokens", "needs"]
