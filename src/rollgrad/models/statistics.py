"""Calls `token_stats` for a model: on its shard of the vocabulary, and on its context rank's share of the tokens."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from rollgrad.head import ExactKL, Logits, TokenStats, View, token_stats
from rollgrad.models import LanguageModel, Prediction
from rollgrad.models.sharding.context_parallel import gather_tokens
from rollgrad.records import Support


def model_stats(
    model: LanguageModel,
    prediction: Prediction,
    targets: Tensor,
    temperature: float,
    *,
    entropy: bool = False,
    top_k: int = 0,
    support: Support | None = None,
    views: tuple[View, ...] = (),
    exact: Mapping[str, ExactKL] | None = None,
) -> TokenStats:
    """`token_stats` for a model, sharded or not. Every rank gets all tokens, so a loss sees whole completions."""
    ranks = model.sharding.mesh.context
    span = ranks.share(len(targets))

    def local(logits: Logits) -> Logits:
        return logits if ranks.size == 1 else replace(logits, hidden=logits.hidden[span.start : span.stop])

    logits = local(model.logits(prediction))
    stats = token_stats(
        logits.hidden,
        logits.weight,
        targets[span.start : span.stop].to(model.device),
        temperature,
        entropy,
        top_k,
        bias=logits.bias,
        scale=logits.scale,
        softcap=logits.softcap,
        support=support if support is None or ranks.size == 1 else support.select(span),
        views=views,
        exact={name: replace(kl, anchor=local(kl.anchor)) for name, kl in (exact or {}).items()},
        shard=model.sharding.tp_plan.vocab_shard,
        weight_gradient=logits.weight.grad if logits.weight is not None and logits.weight.is_leaf else None,
    )
    return stats if ranks.size == 1 else gather_tokens(stats, ranks, len(targets))
