"""Assembles the loss from the configuration: total = w * policy term + the other terms, each with its coefficient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor

from rollgrad.config.objective import ObjectiveConfig
from rollgrad.errors import UserCodeError, UserError, brief
from rollgrad.learner.advantages import (
    AdvantageEstimator,
    with_equal_advantages,
    with_gae_advantages,
    with_group_advantages,
)
from rollgrad.learner.reference_models import Anchor
from rollgrad.objective.advantages import GroupAdvantage, PerRewardAdvantage
from rollgrad.objective.correction import Correction, Mismatch
from rollgrad.objective.losses import CrossEntropyTerm, KLTerm, PolicyTerm, ValueTerm, entropy_term
from rollgrad.objective.simko import SimKO
from rollgrad.objective.tokens import Needs, Tokens
from rollgrad.usercode.loading import function_name, load_function


@dataclass(frozen=True)
class Term:
    """A loss term beside the policy's. Its function gives a loss for each token."""

    name: str
    coef: float
    function: Callable[[Tokens], Tensor]


class Loss:
    """The objective that a configuration describes. Every choice of algorithm is made here, once.

    It loads the user's functions and needs no model, so a mistake in them shows before any weights are loaded.
    """

    def __init__(self, settings: ObjectiveConfig, logged_top_k: int = 0) -> None:
        self.settings, self._logged_top_k = settings, logged_top_k
        simko = SimKO(**dict(settings.simko)) if settings.simko else None
        self.policy: PolicyTerm | CrossEntropyTerm = PolicyTerm(
            settings.surrogate, settings.ratio, settings.clip_low, settings.clip_high, settings.dual_clip, simko
        )
        self._terms = [Term("entropy", settings.entropy_bonus, entropy_term)]

        self.with_advantages: AdvantageEstimator
        if settings.is_supervised:
            self.policy, self.with_advantages = CrossEntropyTerm(), with_equal_advantages
        elif (advantage := settings.advantage).uses_critic:
            self.with_advantages = partial(with_gae_advantages, advantage)
            self._terms.append(Term("value", advantage.value_coef, ValueTerm(advantage.value_clip)))
        elif advantage.function is not None:
            likes = ("reward", "turn_rewards") if advantage.level == "turn" else ("reward",)
            rule = _UserFunction(advantage.function, "objective.advantage.function", *likes, finite=True)
            self.with_advantages = partial(with_group_advantages, rule)
        else:
            builtin = GroupAdvantage(advantage.baseline, advantage.scale, advantage.level)
            self.with_advantages = partial(
                with_group_advantages, PerRewardAdvantage(builtin) if advantage.per_reward else builtin
            )

        self.correction: Correction | None = None  # the built-in rule, if that is what gives the weights
        self.importance_weights: Callable[[Mismatch], Tensor] | None = None
        if (chosen := settings.correction) is not None and chosen.function is not None:
            key = "objective.correction.function"
            self.importance_weights = _UserFunction(chosen.function, key, "log_ratio", finite=True)
        elif chosen is not None:
            self.correction = Correction(chosen.level, chosen.mode, chosen.low, chosen.high, chosen.veto)
            self.importance_weights = self.correction
        self.normalizes_weights = chosen is not None and chosen.normalize
        # Whether a token's loss may depend on the other tokens of its completion.
        self.pools_tokens = bool(simko or settings.ratio == "sequence" or settings.terms) or (
            chosen is not None and bool(chosen.changed("level", "veto", "function"))
        )

        for index, term in enumerate(settings.terms):
            function = _UserFunction(term.function, f"objective.terms[{index}]", "logprob", finite=False)
            taken = function.name in ("policy", "router", *(term.name for term in self._terms))
            self._terms.append(Term(f"{function.name}_{index}" if taken else function.name, term.coef, function))

    def terms(self, anchors: Sequence[Anchor]) -> list[Term]:
        """The terms beside the policy's whose coefficient is not 0."""
        view = self.settings.views.kl_policy
        penalties = [
            Term(f"kl/{anchor.name}", anchor.coef, KLTerm(anchor.name, anchor.settings.estimator, view))
            for anchor in anchors
            if anchor.settings.placement == "loss"
        ]
        return [term for term in (*penalties, *self._terms) if term.coef]

    def needs(self, terms: Sequence[Term]) -> Needs:
        """What the forward pass must compute for the policy term and these others."""
        base = self.policy.needs | Needs(self._logged_top_k, frozenset([self.settings.views.loss]))
        return reduce(or_, (getattr(term.function, "needs", Needs()) for term in terms), base)


class _UserFunction:
    """Calls the user's function, and checks that it returns one number for each entry of one of the fields `likes`."""

    def __init__(self, reference: Any, key: str, *likes: str, finite: bool) -> None:
        self.function = load_function(reference, key)
        self.name, self.key, self.likes, self.finite = function_name(self.function), key, likes, finite
        self.needs = getattr(self.function, "needs", Needs())

    def __call__(self, argument: Any) -> Tensor:
        try:
            result = self.function(argument)
        except Exception as error:
            undeclared = isinstance(argument, Tokens) and isinstance(error, LookupError)
            hint = " A term that reads top-K candidates or another view declares them with @needs." * undeclared
            raise UserCodeError(f"{self.key}: {self.name} raised {type(error).__name__}.{hint}") from error
        likes = {name: getattr(argument, name) for name in self.likes}
        if not isinstance(result, Tensor) or result.shape not in [like.shape for like in likes.values()]:
            wanted = ", or ".join(f"`{name}`, {list(like.shape)}" for name, like in likes.items())
            came = f"one of shape {list(result.shape)}" if isinstance(result, Tensor) else brief(result)
            raise UserError(
                f"{self.key}: {self.name} must return a tensor shaped like {wanted}, and "
                f"returned {came}. Return one number for each, and leave the reduction to rollgrad."
            )
        if self.finite and not torch.isfinite(result).all():
            raise UserError(f"{self.key}: {self.name} returned NaN or infinity. Guard its divisions and logarithms.")
        return result.to(likes[self.likes[0]])
