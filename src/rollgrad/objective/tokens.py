"""The input of a loss term, and how a term declares which statistics it needs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from rollgrad.head import TokenStats, View

MAX_LOG_RATIO = 20.0

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Needs:
    """The statistics that a term reads beyond log-probs and entropy. The learner asks once for the union."""

    top_k: int = 0
    views: frozenset[View] = frozenset()
    exact: frozenset[str] = frozenset()  # anchors, by name

    def __or__(self, other: "Needs") -> "Needs":
        return Needs(max(self.top_k, other.top_k), self.views | other.views, self.exact | other.exact)


def needs(*, top_k: int = 0, views: tuple[View, ...] = ()) -> Callable[[Function], Function]:
    """Declares that a loss term reads the `top_k` likeliest candidates, or log-probs in further views."""

    def declare(function: Function) -> Function:
        function.needs = Needs(top_k, frozenset(views))  # type: ignore[attr-defined]
        return function

    return declare


@dataclass(frozen=True)
class CompletionTokens:
    """The trained tokens of some whole completions, concatenated."""

    completion: Tensor  # [tokens]: which completion each belongs to, from 0
    lengths: Tensor  # [completions], in trained tokens

    def completion_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum of `values` over its own completion."""
        return values.new_zeros(len(self.lengths)).index_add(0, self.completion, values)[self.completion]

    def completion_mean(self, values: Tensor) -> Tensor:
        """For each token, the mean of `values` over its own completion."""
        return self.completion_sum(values) / self.lengths[self.completion]


@dataclass(frozen=True)
class Tokens(CompletionTokens):
    """The input of a loss term. Every tensor is [tokens] unless it says otherwise."""

    ids: Tensor
    advantage: Tensor
    stats: TokenStats  # of the current policy, with gradient
    old_logprob_in: Mapping[View, Tensor]
    loss_view: View = "sampled"
    anchor_logprob: Mapping[str, Tensor] = field(default_factory=dict)  # in the `kl_anchor` view
    value: Tensor | None = None  # these three only under GAE
    old_value: Tensor | None = None
    returns: Tensor | None = None  # NaN in an unscored completion

    @property
    def logprob(self) -> Tensor:
        return self.stats.logprob_in[self.loss_view]

    @property
    def old_logprob(self) -> Tensor:
        return self.old_logprob_in[self.loss_view]

    @property
    def top_logprobs(self) -> Tensor:
        """[tokens, K], likeliest first, in the loss view: -inf for a candidate outside the support."""
        return self.stats.top_logprobs_in[self.loss_view]

    @property
    def top_ids(self) -> Tensor:
        return self.stats.top_ids

    @property
    def entropy(self) -> Tensor:
        assert self.stats.entropy is not None
        return self.stats.entropy


def bounded_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
