"""KL to an anchor: its four estimators, and the coefficient that follows a target."""

from dataclasses import dataclass

from torch import Tensor

from rollgrad.head import View
from rollgrad.objective.tokens import MAX_LOG_RATIO, Needs, Tokens, bounded_exp


@dataclass(frozen=True)
class KLTerm:
    """The KL penalty to an anchor (a reference model)."""

    anchor: str
    estimator: str = "k3"  # or k3_plain, k2, exact
    view: View = "tempered"  # the policy's

    @property
    def needs(self) -> Needs:
        return (
            Needs(exact=frozenset([self.anchor])) if self.estimator == "exact" else Needs(views=frozenset([self.view]))
        )

    def __call__(self, tokens: Tokens) -> Tensor:
        if self.estimator == "exact":
            return tokens.stats.exact[self.anchor].kl
        logprob = tokens.stats.logprob_in[self.view]
        k1 = logprob - tokens.anchor_logprob[self.anchor]
        ratio = bounded_exp(logprob - tokens.old_logprob_in[self.view])
        if self.estimator == "k2":
            return ratio.detach() * k1.square() / 2
        k1 = k1.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        # expm1, as exp(-k1) - 1 loses most of its digits while the policy is still near the anchor.
        k3 = (-k1).expm1() + k1
        # The ratio's gradient is what turns k3's from that of KL(anchor, policy) into that of KL(policy, anchor).
        return k3 if self.estimator == "k3_plain" else ratio * k3


def adapted_coef(coef: float, kl: float, target: float, completions: int, horizon: float) -> float:
    """Adaptive KL control: the next step's coefficient. It stays positive even for a step of over five horizons."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    factor = 1 + error * completions / horizon
    return coef * (factor if factor > 0 else 0.1)
