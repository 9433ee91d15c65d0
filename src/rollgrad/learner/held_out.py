"""Measures the policy on held-out trajectories, with no update: SFT's loss, and the KL to each reference model."""

from collections.abc import Sequence

from rollgrad.config.objective import ObjectiveConfig
from rollgrad.learner.batch import Batch
from rollgrad.learner.forward import ModelRunner, exact_kl_modules
from rollgrad.learner.metrics import token_means
from rollgrad.objective.tokens import Needs
from rollgrad.records import Rollout, Trajectory


def measure(
    runner: ModelRunner, objective: ObjectiveConfig, trajectories: Sequence[Trajectory]
) -> tuple[int, dict[str, float]]:
    """The number of action tokens, and the means over them. All ranks call it."""
    batch, views = Batch.of(Rollout(1, tuple(trajectories)), train_truncated=True), objective.views
    if not batch.tokens:
        return 0, {}
    if runner.sampler.filters and runner.anchors and "sampled" in (views.kl_policy, views.anchor):
        batch = runner.retry_on_oom(runner.with_supports, batch)
    batch, outputs = runner.retry_on_oom(runner.with_anchors, batch, False), runner.buffer(batch)
    with runner.offloaded.on_device(exact_kl_modules(runner.anchors)):
        runner.retry_on_oom(runner.compute_old_policy, batch, batch.trained, Needs(views=frozenset(["raw"])), outputs)
    return batch.tokens, token_means(batch, outputs.values, runner.anchors, objective, slice(None))
