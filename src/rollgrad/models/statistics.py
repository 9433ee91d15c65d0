"""Calls `token_stats` for a model: on its shard of the vocabulary, and on its context rank's share of the tokens."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from torch import Tensor

from rollgrad.head import ExactKL, Logits, TokenStats, View, token_stats
from rollgrad.models import LanguageModel, Prediction
from rollgrad.parallel import RankGroup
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
    """Every rank gets the statistics of all the tokens, so the objective always sees whole completions."""
    ranks = model.sharding.mesh.context
    own = ranks.share(len(targets))

    def own_rows(logits: Logits) -> Logits:
        return logits if ranks.size == 1 else replace(logits, hidden=logits.hidden[own.start : own.stop])

    logits = own_rows(model.logits(prediction))
    stats = token_stats(
        logits.hidden,
        logits.weight,
        targets[own.start : own.stop].to(model.device),
        temperature,
        entropy,
        top_k,
        bias=logits.bias,
        scale=logits.scale,
        softcap=logits.softcap,
        support=support if support is None or ranks.size == 1 else support.select(own),
        views=views,
        exact={name: replace(kl, anchor=own_rows(kl.anchor)) for name, kl in (exact or {}).items()},
        shard=model.sharding.tp_plan.vocab_shard,
        weight_gradient=logits.weight.grad if logits.weight is not None and logits.weight.is_leaf else None,
    )
    return stats if ranks.size == 1 else _concatenated(stats, ranks, len(targets))


def _concatenated(part: Any, ranks: RankGroup, total: int) -> Any:
    if isinstance(part, Tensor):
        return ranks.all_gather_rows(part, total) if part.shape[1:].numel() else part.new_empty(total, 0)
    if isinstance(part, Mapping):
        return {key: _concatenated(value, ranks, total) for key, value in part.items()}
    if is_dataclass(part) and not isinstance(part, type):
        return replace(part, **{f.name: _concatenated(getattr(part, f.name), ranks, total) for f in fields(part)})
    return part
