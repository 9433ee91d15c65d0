"""SimKO (arXiv 2510.14807): at high-entropy tokens, reward the top K candidates and push harder on a wrong top one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rollgrad.objective.tokens import CompletionTokens, Tokens


@dataclass(frozen=True)
class SimKO:
    alpha: float = 0.01
    top_k: int = 3
    top1_penalty: float = 1.1
    entropy_quantile: float = 0.8

    def __call__(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """The log-prob that the gradient flows through, and the advantage."""
        fork, advantage = self.forks(tokens.entropy.detach(), tokens), tokens.advantage
        top = tokens.top_logprobs[:, : self.top_k]
        supported = top.isfinite()
        candidates = supported.sum(1)
        top_mean = top.where(supported, 0).sum(1) / candidates.clamp(min=1)
        smoothed = (1 - self.alpha) * tokens.logprob + self.alpha * top_mean
        logprob = torch.where(fork & (advantage > 0) & (candidates > 0), smoothed, tokens.logprob)
        wrong_top = fork & (advantage < 0) & (tokens.top_ids[:, 0] == tokens.ids)
        return logprob, torch.where(wrong_top, advantage * self.top1_penalty, advantage)

    def forks(self, entropy: Tensor, tokens: CompletionTokens) -> Tensor:
        """The forking tokens: those whose entropy is strictly above their completion's `entropy_quantile`."""
        lengths, order = tokens.lengths, entropy.argsort()
        ascending = entropy[order[tokens.completion[order].argsort(stable=True)]]
        # No token lies strictly between two neighbours in that order, so the lower one splits the tokens just as
        # the interpolated quantile does, and without its rounding.
        lower = (self.entropy_quantile * (lengths - 1).double() + 1e-9).long()
        return entropy > ascending[lengths.cumsum(0) - lengths + lower][tokens.completion]
