"""The policy term: a probability ratio and an advantage, through one of the surrogates."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rollgrad.objective.simko import SimKO
from rollgrad.objective.tokens import Needs, Tokens, bounded_exp


@dataclass(frozen=True)
class PolicyTerm:
    """The policy-gradient loss: PPO's clipped surrogate, CISPO or SAPO."""

    surrogate: str = "clip"  # or cispo, or sapo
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
        if self.surrogate != "clip":
            return ["high"] if self.surrogate == "cispo" else []
        return ["low", "high"] if self.dual_clip is None else ["low", "high", "dual"]

    def clipped(self, tokens: Tokens) -> dict[str, Tensor]:
        """For each of those bounds, the tokens that it clips."""
        ratio, advantage = self.ratios(tokens), tokens.advantage
        clips = {
            "low": (ratio < 1 - self.clip_low) & (advantage < 0),
            "high": (ratio > 1 + self.clip_high) & (advantage != 0 if self.surrogate == "cispo" else advantage > 0),
            "dual": (ratio > (self.dual_clip or torch.inf)) & (advantage < 0),
        }
        return {bound: clips[bound] for bound in self.bounds}
