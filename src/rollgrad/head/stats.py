"""`token_stats`: per-token log-probs, entropy, top-K and KL from hidden states and an LM head's weight."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from rollgrad.errors import UserError
from rollgrad.head.backend import backend_for
from rollgrad.head.logits import Logits, Shard
from rollgrad.head.softmax import Reduction, Softmax
from rollgrad.head.tiled import Plan, tiled_head
from rollgrad.records import Support
from rollgrad.records.tensors import to_device

View = Literal["raw", "tempered", "sampled"]


@dataclass(frozen=True)
class ExactKL:
    """Asks for the KL to another model over the whole vocabulary. No gradient goes to that model."""

    anchor: Logits
    policy_view: View = "tempered"
    anchor_view: View = "tempered"


@dataclass(frozen=True)
class KLStats:
    cross_entropy: Tensor  # [tokens]
    entropy: Tensor  # [tokens], of the policy's view

    @property
    def kl(self) -> Tensor:
        return self.cross_entropy - self.entropy


@dataclass(frozen=True)
class TokenStats:
    """The result of `token_stats`. All but the ids carry gradient, and are float32 for half-precision inputs."""

    logprob: Tensor  # [tokens], of the targets, in the `sampled` view
    entropy: Tensor | None  # [tokens], of the `tempered` view
    top_logprobs: Tensor  # [tokens, K], in the `sampled` view: -inf outside the support
    top_ids: Tensor  # [tokens, K], over the whole vocabulary, likeliest first
    logprob_in: Mapping[View, Tensor]  # `logprob` in each view that was asked for
    top_logprobs_in: Mapping[View, Tensor]
    exact: Mapping[str, KLStats]


def token_stats(
    hidden: Tensor,
    weight: Tensor | None,
    targets: Tensor,
    temperature: float = 1.0,
    entropy: bool = True,
    top_k: int | None = 3,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    support: Support | None = None,
    views: Iterable[View] = (),
    exact: Mapping[str, ExactKL] | None = None,
    shard: Shard | None = None,
    weight_gradient: Tensor | None = None,
    finite_weight: bool = False,
    cache_bytes: int = 0,
) -> TokenStats:
    """Log-probs, entropy, top-K and exact KL, with gradients, without a tokens x vocabulary tensor.

    Args:
        hidden: [tokens, hidden], the states that predict the targets.
        weight: [vocabulary, hidden]. None means that `hidden` already holds logits.
        targets: [tokens] ids. On a GPU, leaving them and `support` on the host saves host syncs.
        temperature: divides the logits in the `tempered` and `sampled` views.
        entropy: whether to compute it.
        top_k: how many of the likeliest ids to return, up to the whole vocabulary. 0 or None skips that work.
        bias, scale, softcap: the logits are softcap * tanh(scale * (hidden @ weight.T + bias) / softcap).
        support: restricts the `sampled` view. Each target is always added to its own set.
        views: further views for `logprob_in` and `top_logprobs_in`.
        exact: other models' heads to take the KL to, by name.
        shard: says that `weight`, `bias` and the anchors' weights are this rank's part of the vocabulary.
        weight_gradient: a float32 [vocabulary, hidden] to which the backward pass adds the weight's gradient, instead
            of handing autograd a new tensor of that size.
        finite_weight: promises that `weight` bans no id with -inf. The backward pass then does not search it.
        cache_bytes: how much of the logits may be kept for the backward pass, which computes the rest again.
    """
    logits, exact, top_k = Logits(hidden, weight, bias, scale, softcap), exact or {}, top_k or 0
    _check_shapes(logits, targets, support, exact)
    vocabulary = shard.vocabulary if shard else logits.vocabulary
    _check_values(targets, vocabulary, temperature, top_k)
    softmax_of: dict[View, Softmax] = {
        "raw": Softmax(1.0, False),
        "tempered": Softmax(temperature, False),
        "sampled": Softmax(temperature, support is not None),
    }
    views = ["sampled", *views]
    for view in (*views, *(view for kl in exact.values() for view in (kl.policy_view, kl.anchor_view))):
        if view not in softmax_of:
            raise UserError(f"token_stats: there is no view {view!r}. Choose from: {', '.join(softmax_of)}.")

    # Views that coincide, as all do at the default settings, share one pass over each tile.
    reductions = [Reduction(softmax_of[kl.policy_view], True, softmax_of[kl.anchor_view]) for kl in exact.values()]
    if any(r.anchor and r.anchor.restricted and not r.softmax.restricted for r in reductions):
        raise UserError("token_stats: with only the anchor in the `sampled` view the KL is infinite. Sample both.")
    index_of = {reduction.softmax: index for index, reduction in enumerate(reductions)}
    for softmax in [softmax_of[view] for view in views] + [softmax_of["tempered"]] * entropy:
        if softmax not in index_of:
            index_of[softmax] = len(reductions)
            reductions.append(Reduction(softmax, entropy and softmax == softmax_of["tempered"]))
    anchors: list[Logits | None] = [replace(kl.anchor, hidden=kl.anchor.hidden.detach()) for kl in exact.values()]
    anchors += [None] * (len(reductions) - len(anchors))

    targets, top_k = to_device(targets, hidden.device).long(), min(top_k, vocabulary)
    backend = backend_for(hidden.device, logits.dtype)
    plan = Plan(targets, reductions, anchors, top_k, support, shard, backend, weight_gradient, finite_weight)
    selected, reduced = tiled_head(logits, plan, cache_bytes)

    logprobs = {}
    for view in views:
        softmax = softmax_of[view]
        result = reduced[index_of[softmax]]
        logprob = (selected.logits - result.row_max[:, None]) / softmax.temperature - result.lse[:, None]
        logprobs[view] = logprob.where(selected.supported, -torch.inf) if softmax.restricted else logprob
    return TokenStats(
        logprob=logprobs["sampled"][:, 0],
        entropy=reduced[index_of[softmax_of["tempered"]]].entropy if entropy else None,
        top_logprobs=logprobs["sampled"][:, 1:],
        top_ids=selected.ids[:, 1:],
        logprob_in={view: logprob[:, 0] for view, logprob in logprobs.items()},
        top_logprobs_in={view: logprob[:, 1:] for view, logprob in logprobs.items()},
        exact={name: KLStats(kl.cross_entropy, kl.entropy) for name, kl in zip(exact, reduced, strict=False)},
    )


def _check_shapes(logits: Logits, targets: Tensor, support: Support | None, exact: Mapping[str, ExactKL]) -> None:
    hidden, weight = logits.hidden, logits.weight
    if not all(isinstance(x, Tensor) for x in (hidden, targets, hidden if weight is None else weight)):
        raise UserError("token_stats takes tensors. For an output layer, pass layer.weight, and bias=layer.bias.")
    if (
        hidden.ndim != 2
        or targets.shape != hidden.shape[:1]
        or (weight is not None and weight.shape[1:] != hidden.shape[1:])
    ):
        shapes = ", ".join(str(None if x is None else list(x.shape)) for x in (hidden, weight, targets))
        raise UserError(
            f"token_stats takes hidden [N, H], weight [V, H] and targets [N], and got {shapes}. "
            "Flatten any batch dimension first."
        )
    if logits.bias is not None and logits.bias.shape != (logits.vocabulary,):
        raise UserError(f"token_stats: bias must be [{logits.vocabulary}], and is {list(logits.bias.shape)}.")
    if support is not None and len(support) != len(targets):
        raise UserError(f"token_stats: support has {len(support)} sets for {len(targets)} tokens. Give one each.")
    for name, kl in exact.items():
        if (len(kl.anchor.hidden), kl.anchor.vocabulary) != (len(hidden), logits.vocabulary):
            raise UserError(f"token_stats: anchor {name} must have the same tokens and vocabulary as the policy.")


def _check_values(targets: Tensor, vocabulary: int, temperature: float, top_k: int) -> None:
    if not 0 < temperature < math.inf:
        raise UserError(f"token_stats: temperature must be above 0, and is {temperature}.")
    if top_k < 0:
        raise UserError(f"token_stats: top_k must be 0 or more, and is {top_k}.")
    if targets.is_floating_point() or ((targets < 0) | (targets >= vocabulary)).any():
        raise UserError(
            f"token_stats: targets must be whole numbers from 0 to {vocabulary - 1}. "
            "Leave out ignored positions, such as those labelled -100."
        )
