"""The built-in loss terms, each from `Tokens` to a loss per token, and their aggregation into one loss."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rollgrad.head import View
from rollgrad.objective.simko import SimKO
from rollgrad.objective.tokens import MAX_LOG_RATIO, Needs, Tokens, bounded_exp


@dataclass(frozen=True)
class PolicyTerm:
    """The policy-gradient loss: PPO's clipped surrogate, CISPO, SAPO or DPPO."""

    surrogate: str = "clip"  # or cispo, sapo, dppo
    ratio: str = "token"  # or sequence
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float | None = None
    simko: SimKO | None = None

    @property
    def needs(self) -> Needs:
        return Needs(top_k=self.simko.top_k if self.simko else 0)

    def __call__(self, tokens: Tokens) -> Tensor:
        logprob, advantage = self.simko(tokens) if self.simko else (tokens.logprob, tokens.advantage)
        ratio = self.ratios(tokens)
        if self.surrogate == "cispo":
            return -ratio.clamp(max=1 + self.clip_high) * advantage * logprob
        # The value is the ratio's and the gradient is that of `logprob`.
        rho = ratio * (logprob - logprob.detach()).exp()
        if self.surrogate == "sapo":
            tau = torch.full_like(rho, 1.05).masked_fill(advantage > 0, 1.0)
            return -4 / tau * torch.sigmoid(tau * (rho - 1)) * advantage
        if self.surrogate == "dppo":
            outside = self.clipped(tokens)
            return -rho * advantage * ~(outside["low"] | outside["high"])
        loss = -torch.minimum(rho * advantage, rho.clamp(1 - self.clip_low, 1 + self.clip_high) * advantage)
        if self.dual_clip is not None:
            loss = torch.where(advantage < 0, torch.minimum(loss, -self.dual_clip * advantage), loss)
        return loss

    def ratios(self, tokens: Tokens) -> Tensor:
        """Current over old policy, with no gradient."""
        log_ratio = tokens.logprob.detach() - tokens.old_logprob
        return bounded_exp(tokens.completion_mean(log_ratio) if self.ratio == "sequence" else log_ratio)

    @property
    def bounds(self) -> list[str]:
        """The names of the clip bounds that this surrogate has."""
        if self.surrogate in ("cispo", "sapo"):
            return ["high"] if self.surrogate == "cispo" else []
        return ["low", "high"] if self.dual_clip is None else ["low", "high", "dual"]

    def clipped(self, tokens: Tokens) -> dict[str, Tensor]:
        """For each of those bounds, the tokens that it clips."""
        ratio, advantage = self.ratios(tokens), tokens.advantage
        if self.surrogate == "dppo":
            rise = tokens.logprob.detach().exp() - tokens.old_logprob.exp()
            return {"low": (-rise > self.clip_low) & (advantage < 0), "high": (rise > self.clip_high) & (advantage > 0)}
        clips = {
            "low": (ratio < 1 - self.clip_low) & (advantage < 0),
            "high": (ratio > 1 + self.clip_high) & (advantage != 0 if self.surrogate == "cispo" else advantage > 0),
            "dual": (ratio > (self.dual_clip or torch.inf)) & (advantage < 0),
        }
        return {bound: clips[bound] for bound in self.bounds}


class CrossEntropyTerm:
    """SFT's loss, in the place of a `PolicyTerm`. Nothing is clipped."""

    needs = Needs(views=frozenset(["raw"]))
    bounds = ()

    def __call__(self, tokens: Tokens) -> Tensor:
        return -tokens.stats.logprob_in["raw"]

    def clipped(self, tokens: Tokens) -> dict[str, Tensor]:
        return {}


@dataclass(frozen=True)
class ValueTerm:
    """PPO's clipped value loss."""

    clip: float | None = 0.2

    def __call__(self, tokens: Tokens) -> Tensor:
        assert tokens.value is not None and tokens.old_value is not None and tokens.returns is not None
        scored, returns = tokens.returns.isfinite(), tokens.returns.nan_to_num()
        error = (tokens.value - returns).square()
        if self.clip is not None:
            # A clamp of the value itself: old + clamp(value - old) would differ from it by rounding.
            clipped = tokens.value.clamp(tokens.old_value - self.clip, tokens.old_value + self.clip)
            error = torch.maximum(error, (clipped - returns).square())
        return 0.5 * error * scored


def entropy_term(tokens: Tokens) -> Tensor:
    return -tokens.entropy


@dataclass(frozen=True)
class KLTerm:
    """The KL penalty to an anchor (a reference model)."""

    anchor: str
    estimator: str = "k3"  # or k3_plain, k2, exact
    view: View = "tempered"  # the policy's

    @property
    def needs(self) -> Needs:
        if self.estimator == "exact":
            return Needs(exact=frozenset([self.anchor]))
        return Needs(views=frozenset([self.view]))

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
    """Adaptive KL control: the next step's coefficient. It stays positive even if `completions` > 5 * `horizon`."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    factor = 1 + error * completions / horizon
    return coef * (factor if factor > 0 else 0.1)


@dataclass(frozen=True)
class Aggregation:
    """Per-token losses to a scalar. The counts are the whole optimizer step's, so any micro-batching sums alike."""

    aggregate: str  # token_mean, sequence_mean or constant
    tokens: int  # trained ones
    completions: int  # with a trained token
    max_new_tokens: int

    def __call__(self, values: Tensor, tokens: Tokens) -> Tensor:
        """This micro-batch's contribution to the loss."""
        if self.aggregate == "sequence_mean":
            return (values / tokens.lengths[tokens.completion]).sum() / self.completions
        if self.aggregate == "constant":
            return values.sum() / (self.completions * self.max_new_tokens)
        return values.sum() / self.tokens
