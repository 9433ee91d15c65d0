"""Scores a rollout and updates the policy on it."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import torch

from rollgrad.config.schema import UpdateConfig
from rollgrad.hardware import timed
from rollgrad.head.sampling import Sampler
from rollgrad.learner.advantages import assign_by_gae, assign_by_group, reward_penalties
from rollgrad.learner.batch import Scored
from rollgrad.learner.budget import choose_budget
from rollgrad.learner.critic import Critic
from rollgrad.learner.forward import Passes
from rollgrad.learner.loss import Loss, Term
from rollgrad.learner.metrics import measurements
from rollgrad.learner.micro_batches import minibatches
from rollgrad.learner.optimizer import Optimizer, schedule_factor
from rollgrad.learner.reference_models import Anchor
from rollgrad.models import LanguageModel
from rollgrad.models.sharding.layout import Sharding
from rollgrad.objective.aggregation import Reduction
from rollgrad.objective.anchors import adapted_coef
from rollgrad.parallel import TensorShard
from rollgrad.records import Rollout

_SHUFFLE = 2  # which of the seed's streams


class Learner:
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
        self.passes = Passes(policy, anchors, critic, sampler, self.objective.views, budget)

    def score(self, rollout: Rollout) -> Scored:
        """Everything that is fixed before the first update: supports, the anchors' log-probs and the advantages."""
        objective, views, passes = self.objective, self.objective.views, self.passes
        scored = Scored(rollout, objective.train_truncated)
        if not scored.tokens:
            return scored
        needs = self.loss.needs(self.loss.terms(self.anchors))
        in_reward = [anchor for anchor in self.anchors if anchor.settings.placement == "reward" and anchor.coef]
        with timed(scored.metrics, "time/score", self.policy.device):
            used = {*needs.views, *((views.kl_policy, views.anchor) if self.anchors else ())}
            if passes.sampler.filters and "sampled" in used:
                passes.within_memory(partial(passes.derive_supports, scored))
            passes.within_memory(partial(passes.score_anchors, scored, all_logprobs=bool(objective.terms)))
            if in_reward or self.critic:
                passes.within_memory(partial(passes.measure, scored, scored.trained, needs))
            penalty = reward_penalties(scored, in_reward, views.kl_policy)
            if self.critic:
                assign_by_gae(scored, penalty, objective.advantage)
            else:
                assign_by_group(scored, penalty, self.loss.advantage)
        return scored

    def update(self, scored: Scored) -> dict[str, float]:
        """All the epochs and mini-batches of one rollout. Returns their metrics."""
        terms = self.loss.terms(self.anchors)
        plan = self._plan(scored)
        seconds = {"time/score": 0.0, "time/forward": 0.0, "time/backward": 0.0, "time/optimizer": 0.0} | scored.metrics

        # The first optimizer step's own forward pass gives the old policy for its completions, unless their mean
        # weight is needed first. All the others have to be measured before it changes the weights.
        normalizes = self.objective.correction is not None and self.objective.correction.normalize
        free = set() if normalizes else set(_with_gradient(scored, next(filter(None, plan), []), terms))
        with timed(seconds, "time/score", self.policy.device):
            others = [index for index in scored.trained if index not in free]
            self.passes.within_memory(partial(self.passes.measure, scored, others, self.loss.needs(terms)))

        first, total = self.steps_done * len(plan), self.steps * len(plan)
        results: defaultdict[str, list[float]] = defaultdict(list)
        for offset, members in enumerate(plan):
            if members:
                accumulate = partial(self._accumulate_gradients, scored, members, terms, seconds)
                for name, value in self.passes.within_memory(accumulate).items():
                    results[name].append(value)
                with timed(seconds, "time/optimizer", self.policy.device):
                    results["grad_norm"].append(
                        self.optimizer.step(schedule_factor(self.settings, first + offset, total))
                    )
        self.optimizer.drop_gradients()  # the sampler can use their memory

        finite = {name: [value for value in values if math.isfinite(value)] for name, values in results.items()}
        metrics = {"loss": 0.0, "grad_norm": 0.0} | {name: fmean(values) for name, values in finite.items() if values}
        metrics |= measurements(scored, self.anchors, self.objective.views, self.loss.correction) | seconds
        metrics |= {
            "lr": self.settings.lr * schedule_factor(self.settings, first, total),
            "update/tokens": scored.tokens,
            "update/skipped": len(results["grad_norm"]) - len(finite.get("grad_norm", [])),
        }
        self._adapt_coefficients(scored, metrics)
        self.steps_done += 1
        return metrics

    def numbers(self) -> dict[str, Any]:
        """With `steps_done` and `tensors`, all in which it differs from a new learner."""
        coefs = {anchor.name: anchor.coef for anchor in self.anchors}
        return {"coefs": coefs, "skips_in_a_row": self.optimizer.skips_in_a_row}

    def tensors(self) -> dict[str, dict[str, TensorShard]]:
        # The `initial` anchor too, as `model.name` may no longer hold its weights when a run resumes.
        weights, initial = self.optimizer.shards, {}
        for model in [anchor.model for anchor in self.anchors if anchor.settings.model == "initial"][:1]:
            shards = {f"policy.{name}": shard for name, shard in model.sharding.shards(model.module).items()}
            initial = {name: shard for name, shard in shards.items() if name in weights}
        return {"weights": weights, "optimizer": self.optimizer.state(), "initial": initial}

    def restore(self, steps_done: int, numbers: Mapping[str, Any]) -> None:
        self.steps_done, self.optimizer.skips_in_a_row = steps_done, numbers["skips_in_a_row"]
        for anchor in self.anchors:
            anchor.coef = numbers["coefs"][anchor.name]

    def _plan(self, scored: Scored) -> list[list[int]]:
        """The completions of each optimizer step. Those with no trained token are left out before the shuffle."""
        return [
            [scored.trained[place] for place in part]
            for epoch in range(self.settings.epochs)
            for part in minibatches(
                len(scored.trained), self.settings.minibatches, (self.seed, _SHUFFLE, scored.rollout.step, epoch)
            )
        ]

    @torch.enable_grad()
    def _accumulate_gradients(
        self, scored: Scored, members: list[int], terms: list[Term], seconds: dict[str, float]
    ) -> dict[str, float]:
        """The gradient of one optimizer step's loss. Returns that loss, its terms, and the shares that were clipped."""
        loss, view, device = self.loss, self.objective.views.loss, self.policy.device
        count = int(scored.lengths[members].sum())
        reduce = Reduction(self.objective.aggregate, count, len(members), self.max_new_tokens)
        normaliser = 1.0
        if loss.correction and self.objective.correction and self.objective.correction.normalize:
            normaliser = loss.correction.normaliser(scored.mismatch(members, view))

        with timed(seconds, "time/optimizer", device):
            self.optimizer.zero_gradients()
        sums: Counter[str] = Counter(
            dict.fromkeys(["loss", "loss/policy", *(f"clip/{b}" for b in loss.policy.bounds)], 0)
        )
        for batch in self.passes.batches(scored, _with_gradient(scored, members, terms)):
            with timed(seconds, "time/forward", device):
                tokens, weights = self.passes.tokens(scored, batch, loss.needs(terms)), torch.ones(())
                if loss.weights:
                    weights = loss.weights(scored.mismatch(batch.members, view, device)).detach() / normaliser
                shares = {"loss/policy": reduce(weights * loss.policy(tokens), tokens)}
                shares |= {f"loss/{term.name}": term.coef * reduce(term.function(tokens), tokens) for term in terms}
                shares["loss"] = torch.stack(list(shares.values())).sum()
            with timed(seconds, "time/backward", device):
                # The ranks' gradients add up, and every context rank has this same loss.
                (shares["loss"] * (batch.own / self.mesh.context.size)).backward()
            shares |= {f"clip/{bound}": hit.sum() / count for bound, hit in loss.policy.clipped(tokens).items()}
            sums.update({name: share.item() for name, share in shares.items() if batch.own})
        parts = self.mesh.data.all_gather_object(sums)
        return {name: sum(part[name] for part in parts) for part in parts for name in part}

    def _adapt_coefficients(self, scored: Scored, metrics: dict[str, float]) -> None:
        completions = len(scored.trajectories)
        for anchor in self.anchors:
            kl, target = metrics[f"kl/{anchor.name}"], anchor.settings.target
            if target is not None and scored.tokens and math.isfinite(kl):
                anchor.coef = adapted_coef(anchor.coef, kl, target, completions, anchor.settings.horizon)


def _with_gradient(scored: Scored, members: list[int], terms: list[Term]) -> list[int]:
    """With the policy term alone, a completion whose advantage is 0 has a gradient of exactly 0."""
    return members if terms else [index for index in members if scored.advantage[scored.span(index)].any()]
