"""Scores a rollout and updates the policy on it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from statistics import fmean
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from rollgrad.config.schema import UpdateConfig
from rollgrad.head.sampling import Sampler
from rollgrad.learner.advantages import kl_penalty
from rollgrad.learner.batch import Batch, OldPolicy
from rollgrad.learner.budget import choose_budget
from rollgrad.learner.buffer import TokenBuffer
from rollgrad.learner.critic import Critic
from rollgrad.learner.forward import ModelRunner, exact_kl_modules
from rollgrad.learner.loss import Loss, Term
from rollgrad.learner.metrics import old_policy_metrics
from rollgrad.learner.micro_batches import minibatches
from rollgrad.learner.offload import OffloadedWeights
from rollgrad.learner.optimizer import Optimizer, schedule_factor
from rollgrad.learner.reference_models import Anchor
from rollgrad.learner.stopwatch import Stopwatch
from rollgrad.models import LanguageModel
from rollgrad.models.routing.forward import PolicyRouting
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
        auto_checkpointing: bool = False,
    ) -> None:
        """With `auto_checkpointing`, it checkpoints activations where a batch needs that."""
        self.policy, self.anchors, self.critic, self.loss, self.settings = policy, anchors, critic, loss, settings
        self.objective, self.max_new_tokens, self.steps, self.seed = loss.settings, max_new_tokens, steps, seed
        self.sampler, self.auto_checkpointing, self.steps_done = sampler, auto_checkpointing, 0
        self.mesh = policy.sharding.mesh
        self.routing = PolicyRouting.of(
            policy, replay=self.objective.routing_replay, coef=self.objective.router_aux_loss_coef
        )
        self._trained, parts = [policy], {"policy": (policy.module, policy.sharding)}
        if critic:
            parts["value_head"] = critic.head, Sharding(self.mesh)
        if critic and critic.model:
            self._trained.append(critic.model)
            parts["critic"] = critic.model.module, critic.model.sharding
        offloads = settings.offload and policy.device.type == "cuda"
        self.offloaded = OffloadedWeights((a.model for a in anchors), self._trained) if offloads else OffloadedWeights()
        self.optimizer = Optimizer(settings, parts, self.mesh)
        # Kept for as long as a batch lives, so that a second update on it has the old policy of the first.
        self._old_policies: WeakKeyDictionary[Batch, TokenBuffer[OldPolicy]] = WeakKeyDictionary()

    @cached_property
    def runner(self) -> ModelRunner:
        """Made by all ranks at the first step, when the engines have taken their share of the memory."""
        frozen, setting = [anchor.model for anchor in self.anchors], self.settings.micro_batch_tokens
        # An offloaded reference model comes back whole only while there are no gradients.
        updating = self.optimizer.gradient_bytes + self.offloaded.bytes_of(exact_kl_modules(self.anchors))
        reserved = max([updating, *(self.offloaded.bytes_of([model.module]) for model in frozen)])
        budget = choose_budget(setting, self.auto_checkpointing, self._trained, frozen, reserved)
        budget = replace(budget, splits_episodes=not self.loss.pools_tokens)
        models, views = (self.policy, self.anchors, self.critic), self.objective.views
        return ModelRunner(*models, self.sampler, views, budget, self.offloaded, self.routing)

    def score(self, rollout: Rollout) -> Batch:
        """Computes all that is fixed before the update: supports, the reference models' outputs and advantages."""
        views, runner = self.objective.views, self.runner
        batch, watch = Batch.of(rollout, self.objective.train_truncated), Stopwatch(self.policy.device)
        if not batch.tokens:
            return batch
        if replay := self.routing.replay:
            for member in batch.trained:
                replay.check(batch.trajectories[member], rollout.step)
        needs = self.loss.needs(self.loss.terms(self.anchors))
        in_reward = [anchor for anchor in self.anchors if anchor.settings.placement == "reward" and anchor.coef]
        with watch.timed("time/score"):
            used = {*needs.views, *((views.kl_policy, views.anchor) if self.anchors else ())}
            if runner.sampler.filters and "sampled" in used:
                batch = runner.retry_on_oom(runner.with_supports, batch)
            batch = runner.retry_on_oom(runner.with_anchors, batch, bool(self.objective.terms))
            if in_reward or self.critic:
                old = runner.buffer(batch)
                with self.offloaded.on_device(exact_kl_modules(self.anchors)):
                    runner.retry_on_oom(runner.compute_old_policy, batch, batch.trained, needs, old)
                batch = replace(batch, old=old.values)
            batch = self.loss.with_advantages(batch, kl_penalty(batch, in_reward, views.kl_policy))
        return replace(batch, metrics={**batch.metrics, **watch.seconds()})

    def update(self, batch: Batch) -> dict[str, float]:
        """Runs all the epochs and mini-batches of one batch, and returns their metrics."""
        runner, watch = self.runner, Stopwatch(self.policy.device)
        terms, plan = self.loss.terms(self.anchors), self._minibatches(batch)

        old = self._old_policies.setdefault(batch, runner.buffer(batch))
        if batch.old is not None:
            old.adopt(batch.trained, batch.old)
        # The first optimizer step's forward pass gives the old policy for its completions, unless their mean
        # importance weight is needed first. For all the others it is computed now, before the weights change.
        first_minibatch = [] if self.loss.normalizes_weights else next(filter(None, plan), [])
        others = sorted(set(batch.trained) - set(self._with_gradient(batch, first_minibatch, terms)))
        first, total = self.steps_done * len(plan), self.steps * len(plan)
        losses, norms = [], []
        with self.offloaded.on_device(exact_kl_modules(self.anchors)):
            with watch.timed("time/score"):
                runner.retry_on_oom(runner.compute_old_policy, batch, others, self.loss.needs(terms), old)
            for optimizer_step, members in enumerate(plan, first):
                if members:
                    losses.append(runner.retry_on_oom(self._forward_backward, batch, members, terms, old, watch))
                    with watch.timed("time/optimizer"):
                        norms.append(self.optimizer.step(schedule_factor(self.settings, optimizer_step, total)))
        self.optimizer.drop_gradients()  # the engine can use their memory
        self.optimizer.check_overflow(self.steps_done + 1)

        results = self._sum_losses(losses) | {"grad_norm": norms}
        seconds = {"time/score": 0.0, "time/forward": 0.0, "time/backward": 0.0, "time/optimizer": 0.0, **batch.metrics}
        seconds |= {name: seconds[name] + spent for name, spent in watch.seconds().items()}
        finite = {name: [value for value in values if math.isfinite(value)] for name, values in results.items()}
        metrics = {"loss": 0.0, "grad_norm": 0.0} | {name: fmean(values) for name, values in finite.items() if values}
        # On one rank, as it makes several float64 tensors of the whole batch.
        measure = partial(
            old_policy_metrics, batch, self.old_policy(batch), self.anchors, self.objective, self.loss.correction
        )
        metrics |= self.mesh.on_rank_zero(measure) | seconds
        metrics |= {
            "lr": self.settings.lr * schedule_factor(self.settings, first, total),
            "update/tokens": batch.tokens,
            "update/skipped": len(norms) - len(finite["grad_norm"]),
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
            shards = {f"policy.{name}": shard for name, shard in self.offloaded.shards(model).items()}
            initial = {name: shard for name, shard in shards.items() if name in weights}
        return {"weights": weights, "optimizer": self.optimizer.state(), "initial": initial}

    def restore(self, steps_done: int, scalars: Mapping[str, Any]) -> None:
        self.steps_done, self.optimizer.skips_in_a_row = steps_done, scalars["skips_in_a_row"]
        for anchor in self.anchors:
            if anchor.settings.target is not None:  # any other has the coefficient that the config gives now
                anchor.coef = scalars["coefs"].get(anchor.name) or anchor.coef

    def _minibatches(self, batch: Batch) -> list[list[int]]:
        """The members of each optimizer step. Those with no trained token are left out before the shuffle."""
        episodes = batch.episodes_among(batch.trained)
        return [
            [member for index in part for member in episodes[index]]
            for epoch in range(self.settings.epochs)
            for part in minibatches(
                len(episodes), self.settings.minibatches, (self.seed, _SHUFFLE, batch.rollout.step, epoch)
            )
        ]

    @torch.enable_grad()
    def _forward_backward(
        self,
        batch: Batch,
        members: list[int],
        terms: list[Term],
        old: TokenBuffer[OldPolicy],
        watch: Stopwatch,
    ) -> dict[str, Tensor]:
        """Accumulates the gradient of one mini-batch. Returns this rank's part of its losses and clip fractions."""
        loss, view = self.loss, self.objective.views.loss
        count, completions = int(batch.lengths[members].sum()), len(batch.episodes_among(members))
        aggregate = Aggregation(self.objective.aggregate, count, completions, self.max_new_tokens)
        normaliser = 1.0
        if loss.correction and loss.normalizes_weights:
            normaliser = loss.correction.normaliser(batch.mismatch(members, old.values.logprob_in[view]))

        members = self._with_gradient(batch, members, terms)
        with watch.timed("time/forward"):
            router = self.runner.router_term(batch, members)
        with watch.timed("time/optimizer"):
            self.optimizer.zero_gradients()
        by_micro_batch = []
        for micro in self.runner.micro_batches(batch, members, old):
            with watch.timed("time/forward"):
                tokens, weights = self.runner.forward(batch, micro, loss.needs(terms), old, router), torch.ones(())
                if loss.importance_weights:
                    mismatch = batch.mismatch_of(micro.members, tokens.old_logprob)
                    weights = loss.importance_weights(mismatch).detach() / normaliser
                parts = {"loss/policy": aggregate(weights * loss.policy(tokens), tokens)}
                parts |= {f"loss/{term.name}": term.coef * aggregate(term.function(tokens), tokens) for term in terms}
                if router:
                    parts["loss/router"] = router.take_part()
                parts["loss"] = torch.stack(list(parts.values())).sum()
            with watch.timed("time/backward"):
                # The ranks' gradients add up, and every context-parallel rank has this same loss.
                (parts["loss"] * (0 if micro.is_dummy else 1 / self.mesh.context.size)).backward()
            parts |= {f"clip/{bound}": hit.sum() / count for bound, hit in loss.policy.clipped(tokens).items()}
            if not micro.is_dummy:
                by_micro_batch.append(torch.stack(list(parts.values())).detach())
        if not by_micro_batch:
            return {}
        return dict(zip(parts, torch.stack(by_micro_batch).double().sum(0), strict=True))

    def _with_gradient(self, batch: Batch, members: list[int], terms: list[Term]) -> list[int]:
        """The members that need a backward pass. With the policy term alone, an advantage of 0 has no gradient."""
        if terms or self.routing.loss:
            return members
        episodes = (each for each in batch.episodes_among(members) if batch.advantage[batch.token_indices(each)].any())
        return list(chain.from_iterable(episodes))

    def _sum_losses(self, by_step: list[dict[str, Tensor]]) -> dict[str, list[float]]:
        """Each loss at each optimizer step, summed over the ranks. They stay on the device until this one sync."""
        tensors = [part for parts in by_step for part in parts.values()]
        numbers = iter(torch.stack(tensors).tolist() if tensors else ())
        own = [{name: next(numbers) for name in parts} for parts in by_step]
        always = ["loss", "loss/policy", *(f"clip/{bound}" for bound in self.loss.policy.bounds)]
        results: defaultdict[str, list[float]] = defaultdict(list)
        for by_rank in zip(*self.mesh.data.all_gather_object(own), strict=True):
            for name in dict.fromkeys(chain(always, *by_rank)):
                results[name].append(sum(parts.get(name, 0.0) for parts in by_rank))
        return results

    def _adapt_kl_coefficients(self, batch: Batch, metrics: dict[str, float]) -> None:
        completions = len(batch.episodes)
        for anchor in self.anchors:
            kl, target = metrics[f"kl/{anchor.name}"], anchor.settings.target
            if target is not None and batch.tokens and math.isfinite(kl):
                anchor.coef = adapted_coef(anchor.coef, kl, target, completions, anchor.settings.horizon)
