"""Scores a rollout and updates the policy on it."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any
from weakref import WeakKeyDictionary

import torch

from rollgrad.config.schema import UpdateConfig
from rollgrad.hardware import timed
from rollgrad.head.sampling import Sampler
from rollgrad.learner.advantages import kl_penalty
from rollgrad.learner.batch import Batch, OldPolicy
from rollgrad.learner.buffer import TokenBuffer
from rollgrad.learner.critic import Critic
from rollgrad.learner.forward import ModelRunner
from rollgrad.learner.loss import Loss, Term
from rollgrad.learner.metrics import old_policy_metrics
from rollgrad.learner.micro_batches import choose_budget, minibatches
from rollgrad.learner.optimizer import Optimizer, schedule_factor
from rollgrad.learner.reference_models import Anchor
from rollgrad.models import LanguageModel
from rollgrad.models.sharding.layout import Sharding
from rollgrad.objective.losses import Aggregation, adapted_coef
from rollgrad.parallel import TensorShard
from rollgrad.records import Rollout

_SHUFFLE = 2  # which of the seed's streams


class Learner:
    """Trains the policy: `score` turns a rollout into a batch, and `update` takes the optimizer steps on it."""

    def __init__(
        self,
        policy: LanguageModel,
        anchors: Sequence[Anchor],
        critic: Critic | None,
        loss: Loss,
        settings: UpdateConfig,
        *,
        sampler: Sampler,
        max_new_tokens: int,
        steps: int,
        seed: int,
    ) -> None:
        self.policy, self.anchors, self.critic, self.loss, self.settings = policy, anchors, critic, loss, settings
        self.objective, self.max_new_tokens, self.steps, self.seed = loss.settings, max_new_tokens, steps, seed
        self.steps_done = 0
        self.mesh = policy.sharding.mesh
        trained, parts = [policy], {"policy": (policy.module, policy.sharding)}
        if critic:
            parts["value_head"] = critic.head, Sharding(self.mesh)
        if critic and critic.model:
            trained.append(critic.model)
            parts["critic"] = critic.model.module, critic.model.sharding
        self.optimizer = Optimizer(settings, parts, self.mesh)
        frozen = [anchor.model for anchor in anchors]
        budget = choose_budget(settings.micro_batch_tokens, trained, frozen, self.optimizer.gradient_bytes)
        self.runner = ModelRunner(policy, anchors, critic, sampler, self.objective.views, budget)
        # Kept for as long as a batch lives, so that a second update on it has the old policy of the first.
        self._old_policies: WeakKeyDictionary[Batch, TokenBuffer[OldPolicy]] = WeakKeyDictionary()

    def score(self, rollout: Rollout) -> Batch:
        """Computes all that is fixed before the update: supports, the reference models' outputs and advantages."""
        views, runner = self.objective.views, self.runner
        batch, seconds = Batch.of(rollout, self.objective.train_truncated), dict[str, float]()
        if not batch.tokens:
            return batch
        needs = self.loss.needs(self.loss.terms(self.anchors))
        in_reward = [anchor for anchor in self.anchors if anchor.settings.placement == "reward" and anchor.coef]
        with timed(seconds, "time/score", self.policy.device):
            used = {*needs.views, *((views.kl_policy, views.anchor) if self.anchors else ())}
            if runner.sampler.filters and "sampled" in used:
                batch = runner.retry_on_oom(runner.with_supports, batch)
            batch = runner.retry_on_oom(runner.with_anchors, batch, bool(self.objective.terms))
            if in_reward or self.critic:
                old = runner.buffer(batch)
                runner.retry_on_oom(runner.compute_old_policy, batch, batch.trained, needs, old)
                batch = replace(batch, old=old.values)
            batch = self.loss.with_advantages(batch, kl_penalty(batch, in_reward, views.kl_policy))
        return replace(batch, metrics={**batch.metrics, **seconds})

    def update(self, batch: Batch) -> dict[str, float]:
        """Runs all the epochs and mini-batches of one batch, and returns their metrics."""
        runner, device = self.runner, self.policy.device
        terms, plan = self.loss.terms(self.anchors), self._minibatches(batch)
        seconds = {"time/score": 0.0, "time/forward": 0.0, "time/backward": 0.0, "time/optimizer": 0.0, **batch.metrics}

        old = self._old_policies.setdefault(batch, runner.buffer(batch))
        if batch.old is not None:
            old.values, old.filled = batch.old, set(batch.trained)
        # The first optimizer step's forward pass gives the old policy for its completions, unless their mean
        # importance weight is needed first. For all the others it is computed now, before the weights change.
        first_minibatch = [] if self.loss.normalizes_weights else next(filter(None, plan), [])
        others = sorted(set(batch.trained) - set(_with_gradient(batch, first_minibatch, terms)))
        with timed(seconds, "time/score", device):
            runner.retry_on_oom(runner.compute_old_policy, batch, others, self.loss.needs(terms), old)

        first, total = self.steps_done * len(plan), self.steps * len(plan)
        results: defaultdict[str, list[float]] = defaultdict(list)
        for optimizer_step, members in enumerate(plan, first):
            if members:
                losses = runner.retry_on_oom(self._forward_backward, batch, members, terms, old, seconds)
                with timed(seconds, "time/optimizer", device):
                    losses["grad_norm"] = self.optimizer.step(schedule_factor(self.settings, optimizer_step, total))
                for name, value in losses.items():
                    results[name].append(value)
        self.optimizer.drop_gradients()  # the engine can use their memory
        self.optimizer.check_overflow(self.steps_done + 1)

        finite = {name: [value for value in values if math.isfinite(value)] for name, values in results.items()}
        metrics = {"loss": 0.0, "grad_norm": 0.0} | {name: fmean(values) for name, values in finite.items() if values}
        views, correction = self.objective.views, self.loss.correction
        metrics |= old_policy_metrics(batch, self.old_policy(batch), self.anchors, views, correction) | seconds
        metrics |= {
            "lr": self.settings.lr * schedule_factor(self.settings, first, total),
            "update/tokens": batch.tokens,
            "update/skipped": len(results["grad_norm"]) - len(finite.get("grad_norm", [])),
        }
        self._adapt_kl_coefficients(batch, metrics)
        self.steps_done += 1
        return metrics

    def old_policy(self, batch: Batch) -> OldPolicy | None:
        """The old policy's outputs on a batch that `update` has had. None if it has no trained token."""
        return self._old_policies[batch].values

    def scalars(self) -> dict[str, Any]:
        """The part of its state that JSON holds. `steps_done` and `tensors` are the rest."""
        coefs = {anchor.name: anchor.coef for anchor in self.anchors}
        return {"coefs": coefs, "skips_in_a_row": self.optimizer.skips_in_a_row}

    def tensors(self) -> dict[str, dict[str, TensorShard]]:
        # The `initial` anchor too, as `model.name` may no longer hold its weights when a run resumes.
        weights, initial = self.optimizer.shards, {}
        for model in [anchor.model for anchor in self.anchors if anchor.settings.model == "initial"][:1]:
            shards = {f"policy.{name}": shard for name, shard in model.sharding.shards(model.module).items()}
            initial = {name: shard for name, shard in shards.items() if name in weights}
        return {"weights": weights, "optimizer": self.optimizer.state(), "initial": initial}

    def restore(self, steps_done: int, scalars: Mapping[str, Any]) -> None:
        self.steps_done, self.optimizer.skips_in_a_row = steps_done, scalars["skips_in_a_row"]
        for anchor in self.anchors:
            if anchor.settings.target is not None:  # any other has the coefficient that the config gives now
                anchor.coef = scalars["coefs"].get(anchor.name) or anchor.coef

    def _minibatches(self, batch: Batch) -> list[list[int]]:
        """The members of each optimizer step. Those with no trained token are left out before the shuffle."""
        return [
            [batch.trained[index] for index in part]
            for epoch in range(self.settings.epochs)
            for part in minibatches(
                len(batch.trained), self.settings.minibatches, (self.seed, _SHUFFLE, batch.rollout.step, epoch)
            )
        ]

    @torch.enable_grad()
    def _forward_backward(
        self,
        batch: Batch,
        members: list[int],
        terms: list[Term],
        old: TokenBuffer[OldPolicy],
        seconds: dict[str, float],
    ) -> dict[str, float]:
        """Accumulates the gradient of one mini-batch. Returns its loss, the loss's terms and the clip fractions."""
        loss, view, device = self.loss, self.objective.views.loss, self.policy.device
        count = int(batch.lengths[members].sum())
        aggregate = Aggregation(self.objective.aggregate, count, len(members), self.max_new_tokens)
        normaliser = 1.0
        if loss.correction and loss.normalizes_weights:
            normaliser = loss.correction.normaliser(batch.mismatch(members, old.values.logprob_in[view]))

        with timed(seconds, "time/optimizer", device):
            self.optimizer.zero_gradients()
        sums = Counter[str](dict.fromkeys(["loss", "loss/policy", *(f"clip/{b}" for b in loss.policy.bounds)], 0))
        for micro in self.runner.micro_batches(batch, _with_gradient(batch, members, terms), old):
            with timed(seconds, "time/forward", device):
                tokens, weights = self.runner.forward(batch, micro, loss.needs(terms), old), torch.ones(())
                if loss.importance_weights:
                    mismatch = batch.mismatch(micro.members, old.values.logprob_in[view], device)
                    weights = loss.importance_weights(mismatch).detach() / normaliser
                parts = {"loss/policy": aggregate(weights * loss.policy(tokens), tokens)}
                parts |= {f"loss/{term.name}": term.coef * aggregate(term.function(tokens), tokens) for term in terms}
                parts["loss"] = torch.stack(list(parts.values())).sum()
            with timed(seconds, "time/backward", device):
                # The ranks' gradients add up, and every context-parallel rank has this same loss.
                (parts["loss"] * (0 if micro.is_dummy else 1 / self.mesh.context.size)).backward()
            parts |= {f"clip/{bound}": hit.sum() / count for bound, hit in loss.policy.clipped(tokens).items()}
            sums.update({name: part.item() for name, part in parts.items() if not micro.is_dummy})
        by_rank = self.mesh.data.all_gather_object(sums)
        return {name: sum(rank[name] for rank in by_rank) for rank in by_rank for name in rank}

    def _adapt_kl_coefficients(self, batch: Batch, metrics: dict[str, float]) -> None:
        completions = len(batch.trajectories)
        for anchor in self.anchors:
            kl, target = metrics[f"kl/{anchor.name}"], anchor.settings.target
            if target is not None and batch.tokens and math.isfinite(kl):
                anchor.coef = adapted_coef(anchor.coef, kl, target, completions, anchor.settings.horizon)


def _with_gradient(batch: Batch, members: list[int], terms: list[Term]) -> list[int]:
    """The members that need a backward pass. With the policy term alone, an advantage of 0 has no gradient."""
    return members if terms else [member for member in members if batch.advantage[batch.span(member)].any()]
