"""The metrics that are taken on the old policy: entropy, KL, concentration, values and mismatch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rollgrad.config.objective import ViewsConfig
from rollgrad.learner.batch import Scored
from rollgrad.learner.reference_models import Anchor
from rollgrad.objective.correction import Correction, mismatch_metrics


def measurements(
    scored: Scored, anchors: Sequence[Anchor], views: ViewsConfig, correction: Correction | None
) -> dict[str, float]:
    """Means over the trained tokens. Where there are none, the main ones are 0."""
    if not scored.tokens:
        return dict.fromkeys(["entropy", "mismatch/mean_abs", *(f"kl/{anchor.name}" for anchor in anchors)], 0.0)
    old = scored.old
    metrics = {"entropy": _mean(old["entropy"])}
    for anchor in anchors:
        if anchor.exact:
            cross_entropy, entropy = _mean(old[f"cross_entropy/{anchor.name}"]), _mean(old[f"entropy/{anchor.name}"])
        else:
            cross_entropy, entropy = (
                -_mean(scored.anchor_logprob[anchor.name]),
                -_mean(old[f"logprob/{views.kl_policy}"]),
            )
        metrics |= {
            f"kl/{anchor.name}": cross_entropy - entropy,
            f"kl/{anchor.name}/cross_entropy": cross_entropy,
            f"kl/{anchor.name}/entropy": entropy,
            f"kl/{anchor.name}/coef": anchor.coef,
        }
    for rank, logprobs in enumerate(old["top_logprobs"].T, 1):
        metrics[f"top_logprob/{rank}"] = _mean(logprobs[logprobs.isfinite()])
    if scored.returns is not None:
        known = scored.returns.isfinite()
        returns, values = scored.returns[known], old["value"][known]
        spread = _mean((returns - _mean(returns)).square())
        unexplained = _mean((returns - values - _mean(returns - values)).square())
        metrics["value/mean"] = _mean(values)
        metrics["value/explained_variance"] = 1 - unexplained / spread if spread else 0.0

    reported = scored.sampler_logprob.isfinite()
    metrics |= mismatch_metrics(scored.mismatch(scored.trained, views.loss), correction)
    metrics["mismatch/missing"] = _mean(~reported)
    for view in ("raw", "tempered"):
        if f"logprob/{view}" in old and not torch.equal(old[f"logprob/{view}"], old[f"logprob/{views.loss}"]):
            metrics[f"mismatch/mean_abs_{view}"] = _mean(scored.mismatch(scored.trained, view).log_ratio.abs())
    return metrics


def _mean(values: Tensor) -> float:
    return float(values.double().mean()) if len(values) else 0.0
