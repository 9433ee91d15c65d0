"""Assembles the loss from the configuration: total = w * policy term + the other terms, each with its coefficient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor

from rollgrad.config.objective import ObjectiveConfig
from rollgrad.errors import UserCodeError, UserError, brief
from rollgrad.learner.reference_models import Anchor
from rollgrad.objective.advantages import GroupAdvantage, Outcomes
from rollgrad.objective.anchors import KLTerm
from rollgrad.objective.correction import Correction, Mismatch
from rollgrad.objective.policy import PolicyTerm
from rollgrad.objective.simko import SimKO
from rollgrad.objective.terms import ValueTerm, entropy_term
from rollgrad.objective.tokens import Needs, Tokens
from rollgrad.usercode.loading import function_name, load_function


@dataclass(frozen=True)
class Term:
    name: str
    coef: float
    function: Callable[[Tokens], Tensor]


class Loss:
    """It loads the user's functions, and needs no model, so a mistake in them shows before the long work."""

    def __init__(self, settings: ObjectiveConfig, logged_ranks: int = 0) -> None:
        self.settings, self._logged_ranks = settings, logged_ranks
        simko = SimKO(**dict(settings.simko)) if settings.simko else None
        self.policy = PolicyTerm(
            settings.surrogate, settings.ratio, settings.clip_low, settings.clip_high, settings.dual_clip, simko
        )

        rule = settings.advantage
        self.advantage: Callable[[Outcomes], Tensor] = GroupAdvantage(rule.baseline, rule.scale)
        if rule.function is not None:
            self.advantage = _UserFunction(rule.function, "objective.advantage.function", "reward", finite=True)

        self.correction: Correction | None = None
        self.weights: Callable[[Mismatch], Tensor] | None = None
        if (fix := settings.correction) is not None and fix.function is not None:
            self.weights = _UserFunction(fix.function, "objective.correction.function", "log_ratio", finite=True)
        elif fix is not None:
            self.weights = self.correction = Correction(fix.level, fix.mode, fix.low, fix.high, fix.veto)

        self._terms = [Term("entropy", settings.entropy_bonus, entropy_term)]
        if rule.baseline == "gae":
            self._terms.append(Term("value", rule.value_coef, ValueTerm(rule.value_clip)))
        for place, term in enumerate(settings.terms):
            function = _UserFunction(term.function, f"objective.terms[{place}]", "logprob", finite=False)
            taken = function.name in ("policy", *(term.name for term in self._terms))
            self._terms.append(Term(f"{function.name}_{place}" if taken else function.name, term.coef, function))

    def terms(self, anchors: Sequence[Anchor]) -> list[Term]:
        """The terms beside the policy's that have any weight now."""
        view = self.settings.views.kl_policy
        penalties = [
            Term(f"kl/{anchor.name}", anchor.coef, KLTerm(anchor.name, anchor.settings.estimator, view))
            for anchor in anchors
            if anchor.settings.placement == "loss"
        ]
        return [term for term in (*penalties, *self._terms) if term.coef]

    def needs(self, terms: Sequence[Term]) -> Needs:
        own = self.policy.needs | Needs(self._logged_ranks, frozenset([self.settings.views.loss]))
        return reduce(or_, (getattr(term.function, "needs", Needs()) for term in terms), own)


class _UserFunction:
    """Calls the user's function, and checks that it returns one number for each entry of the field `like`."""

    def __init__(self, reference: Any, key: str, like: str, *, finite: bool) -> None:
        self.function = load_function(reference, key)
        self.name, self.key, self.like, self.finite = function_name(self.function), key, like, finite
        self.needs = getattr(self.function, "needs", Needs())

    def __call__(self, argument: Any) -> Tensor:
        try:
            result = self.function(argument)
        except Exception as error:
            undeclared = isinstance(argument, Tokens) and isinstance(error, LookupError)
            hint = " A term that reads top-K candidates or another view declares them with @needs." * undeclared
            raise UserCodeError(f"{self.key}: {self.name} raised {type(error).__name__}.{hint}") from error
        like = getattr(argument, self.like)
        if not isinstance(result, Tensor) or result.shape != like.shape:
            came = f"one of shape {list(result.shape)}" if isinstance(result, Tensor) else brief(result)
            raise UserError(
                f"{self.key}: {self.name} must return a tensor shaped like `{self.like}`, {list(like.shape)}, and "
                f"returned {came}. Return one number for each, and leave the reduction to rollgrad."
            )
        if self.finite and not torch.isfinite(result).all():
            raise UserError(f"{self.key}: {self.name} returned NaN or infinity. Guard its divisions and logarithms.")
        return result.to(like)
