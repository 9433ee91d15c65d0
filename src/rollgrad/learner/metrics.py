"""The metrics that are measured on the old policy: entropy, KL, top-k log-probs, values and sampler mismatch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rollgrad.config.objective import ObjectiveConfig
from rollgrad.learner.batch import Batch, OldPolicy
from rollgrad.learner.reference_models import Anchor
from rollgrad.metric_names import of_source
from rollgrad.objective.correction import Correction, mismatch_metrics


def old_policy_metrics(
    batch: Batch,
    old: OldPolicy | None,
    anchors: Sequence[Anchor],
    objective: ObjectiveConfig,
    correction: Correction | None,
) -> dict[str, float]:
    """Means over the trained tokens. With no trained token there is no old policy, and the main ones are 0."""
    if old is None:
        return dict.fromkeys(["entropy", "mismatch/mean_abs", *(f"kl/{anchor.name}" for anchor in anchors)], 0.0)
    metrics, views = {"entropy": _mean(old.entropy)}, objective.views
    for anchor in anchors:
        cross_entropy, entropy = map(_mean, _kl_parts(batch, old, anchor, objective))
        metrics |= {
            f"kl/{anchor.name}": cross_entropy - entropy,
            f"kl/{anchor.name}/cross_entropy": cross_entropy,
            f"kl/{anchor.name}/entropy": entropy,
            f"kl/{anchor.name}/coef": anchor.coef,
        }
    for rank, logprobs in enumerate(old.top_logprobs.T, 1):
        metrics[f"top_logprob/{rank}"] = _mean(logprobs[logprobs.isfinite()])
    if batch.returns is not None and old.value is not None:
        known = batch.returns.isfinite()
        returns, values = batch.returns[known], old.value[known]
        variance = _mean((returns - _mean(returns)).square())
        unexplained = _mean((returns - values - _mean(returns - values)).square())
        metrics["value/mean"] = _mean(values)
        metrics["value/explained_variance"] = 1 - unexplained / variance if variance else 0.0

    for source in sorted({t.source for t in batch.trajectories if t.source is not None}):
        if members := [member for member in batch.trained if batch.trajectories[member].source == source]:
            metrics |= of_source(source, token_means(batch, old, anchors, objective, batch.token_indices(members)))

    reported = batch.sampler_logprob.isfinite()
    if objective.is_supervised and not reported.any():  # there was no sampler
        return metrics
    metrics |= mismatch_metrics(batch.mismatch(batch.trained, old.logprob_in[views.loss]), correction)
    metrics["mismatch/missing"] = _mean(~reported)
    if (disagreement := old.routing_disagreement) is not None:
        recorded = disagreement[disagreement.isfinite()]
        metrics["mismatch/routing"], metrics["mismatch/routing_tokens"] = _mean(recorded), _mean(recorded > 0)
        metrics["mismatch/routing_missing"] = _mean(disagreement.isnan())
    for view in ("raw", "tempered"):
        if (logprob := old.logprob_in.get(view)) is not None and not torch.equal(logprob, old.logprob_in[views.loss]):
            metrics[f"mismatch/mean_abs_{view}"] = _mean(batch.mismatch(batch.trained, logprob).log_ratio.abs())
    return metrics


def token_means(
    batch: Batch, old: OldPolicy, anchors: Sequence[Anchor], objective: ObjectiveConfig, tokens: Tensor | slice
) -> dict[str, float]:
    """Over some of the trained tokens: SFT's cross-entropy as `loss`, each KL, and the entropy."""
    means = {"loss": -_mean(old.logprob_in["raw"][tokens])} if objective.is_supervised else {}
    for anchor in anchors:
        cross_entropy, entropy = _kl_parts(batch, old, anchor, objective)
        means[f"kl/{anchor.name}"] = _mean(cross_entropy[tokens]) - _mean(entropy[tokens])
    return means | {"entropy": _mean(old.entropy[tokens])}


def _kl_parts(batch: Batch, old: OldPolicy, anchor: Anchor, objective: ObjectiveConfig) -> tuple[Tensor, Tensor]:
    """[tokens] each: the cross-entropy and the entropy, both exact or both of the sampled token."""
    if anchor.exact:
        return old.exact_kl[anchor.name].cross_entropy, old.exact_kl[anchor.name].entropy
    return -batch.anchor_logprob[anchor.name], -old.logprob_in[objective.views.kl_policy]


def _mean(values: Tensor) -> float:
    return float(values.double().mean()) if len(values) else 0.0
