"""Runs the models over a rollout's completions, a micro-batch at a time on each data rank."""

import gc
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from rollgrad.config.objective import ViewsConfig
from rollgrad.errors import UserError
from rollgrad.hardware import is_out_of_memory
from rollgrad.head import ExactKL, TokenStats, View
from rollgrad.head.sampling import Sampler
from rollgrad.learner.batch import Scored
from rollgrad.learner.critic import Critic
from rollgrad.learner.micro_batches import Budget, rounds
from rollgrad.learner.reference_models import Anchor
from rollgrad.models import LanguageModel, Prediction
from rollgrad.models.statistics import model_stats
from rollgrad.objective.tokens import Needs, Tokens
from rollgrad.records import PackedBatch, Support, pack

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class MicroBatch:
    members: list[int]
    pack: PackedBatch
    own: bool  # False: another rank's, run only to keep in step with it, and counted for nothing


@dataclass
class Passes:
    policy: LanguageModel
    anchors: Sequence[Anchor]
    critic: Critic | None
    sampler: Sampler
    views: ViewsConfig
    budget: Budget
    _running: PackedBatch | None = None

    def within_memory(self, work: Callable[[], T]) -> T:
        """Repeats `work`, which must be able to start over, with smaller micro-batches until it fits."""
        while True:
            self._running = None
            try:
                return work()
            except Exception as error:
                if not is_out_of_memory(error) or self._running is None:
                    raise
            # Outside the handler, whose traceback holds on to the activations.
            gc.collect()
            self._shrink(self._running)

    def _shrink(self, failed: PackedBatch) -> None:
        packed = self.budget.shares_prompts
        rows = (
            len(failed.ids)
            if packed
            else len(failed.trajectories) * max(example.length for example in failed.trajectories)
        )
        if len(failed.trajectories) == 1:
            raise UserError(
                f"One sequence of {rows:,} tokens does not fit in memory. Set model.activation_checkpointing=true or "
                "model.lora={}, lower sampling.max_new_tokens, or use parallel.context."
            )
        limit = max(min(rows, self.budget.limit) // 2, 1)
        if self.policy.sharding.mesh.world.size > 1:  # the others are by now waiting for this one, within a layer
            raise UserError(
                f"A micro-batch of {rows:,} tokens does not fit in memory. Set update.micro_batch_tokens={limit}; the "
                "run then goes on from its last checkpoint."
            )
        self.budget = replace(self.budget, limit=limit, target=min(self.budget.target, limit))
        log.warning(
            f"A micro-batch of {rows:,} tokens ran out of memory. It starts over with "
            f"update.micro_batch_tokens={limit}, which gives the same gradient."
        )

    def batches(self, scored: Scored, members: Iterable[int]) -> Iterator[MicroBatch]:
        """This rank's part of one pass. When it ends, every rank has what any of them wrote to `scored` during it."""
        ranks, written = self.policy.sharding.mesh.data, []
        for batches in rounds(scored.trajectories, members, self.budget, ranks.size):
            chosen = batches[min(ranks.rank, len(batches) - 1)]
            batch = MicroBatch(
                chosen, pack([scored.trajectories[index] for index in chosen]), ranks.rank < len(batches)
            )
            self._running = batch.pack
            yield batch
            entries = scored.take_written()
            written += entries if batch.own and ranks.size > 1 else []
        scored.adopt(entry for entries in ranks.all_gather_object(written) for entry in entries)
        for model in (self.policy, self.critic and self.critic.model, *(anchor.model for anchor in self.anchors)):
            if model:
                model.sharding.release(model.module)

    @torch.no_grad()
    def derive_supports(self, scored: Scored) -> None:
        """For tokens whose engine did not report one, the support that the old policy would have had."""
        own = {i: scored.supports[i] or Support.unrestricted(int(scored.lengths[i])) for i in scored.trained}
        lacking = {index: support.offsets.diff() == 0 for index, support in own.items()}
        found: dict[int, tuple[Support, int]] = {}  # with how many sampled tokens lay outside
        for batch in self.batches(scored, (index for index in own if lacking[index].any())):
            logits, start = self.policy.logits(self.policy.predict(batch.pack)), 0
            derived = self.sampler.support(logits, self.policy.sharding.tp_plan.vocab_shard)
            outside = ~derived.contains(batch.pack.targets)
            for index in batch.members:
                places = torch.arange(len(own[index]))
                choice = torch.where(lacking[index], len(places) + start + places, places)
                support = Support.concat([own[index], derived]).select(choice)
                found[index] = support, int(outside[start + places][lacking[index]].sum())
                start += len(places)
        found = {
            index: x for part in self.policy.sharding.mesh.data.all_gather_object(found) for index, x in part.items()
        }
        for index, (support, _) in found.items():
            scored.supports[index] = support
        if found:
            added = sum(count for _, count in found.values())
            scored.metrics["support/added"] = added / sum(int(lacking[index].sum()) for index in found)

    @torch.no_grad()
    def score_anchors(self, scored: Scored, *, all_logprobs: bool) -> None:
        """Stores each anchor's log-probs, and for exact KL the hidden states from which its logits follow."""
        view = self.views.anchor
        temperature = 1.0 if view == "raw" else self.sampler.temperature
        for model in {id(anchor.model): anchor.model for anchor in self.anchors}.values():
            users = [anchor for anchor in self.anchors if anchor.model is model]
            sampled = [a for a in users if all_logprobs or not a.exact or a.settings.placement == "reward"]
            # Otherwise it runs beside the policy: its logits are too large to store, or its states to send around.
            stores = model.head is not None and model.sharding.mesh.fsdp.size == 1
            exact = [anchor for anchor in users if anchor.exact and stores]
            for batch in self.batches(scored, scored.trained if sampled or exact else ()):
                prediction = model.predict(batch.pack)
                for anchor in exact:
                    scored.write("anchor_hidden", anchor.name, batch.members, prediction.hidden.to(model.dtype))
                if sampled:
                    support = scored.support(batch.members) if view == "sampled" else None
                    stats = model_stats(model, prediction, batch.pack.targets, temperature, support=support)
                    for anchor in sampled:
                        scored.write("anchor_logprob", anchor.name, batch.members, stats.logprob)

    @torch.no_grad()
    def measure(self, scored: Scored, members: Iterable[int], needs: Needs) -> None:
        """Records the old policy for those of these completions that do not have it yet."""
        for batch in self.batches(scored, (index for index in members if index not in scored.measured)):
            self._run_policy(scored, batch, needs)

    def tokens(self, scored: Scored, batch: MicroBatch, needs: Needs) -> Tokens:
        """The current policy on one micro-batch, with gradients, beside what is stored about it."""
        stats, value = self._run_policy(scored, batch, needs)
        device, places = self.policy.device, scored.places(batch.members)

        def stored(tensor: Tensor) -> Tensor:
            return tensor[places].to(device)

        return Tokens(
            **vars(scored.completions(batch.members, device)),
            ids=batch.pack.targets.to(device),
            advantage=stored(scored.advantage),
            stats=stats,
            old_logprob_in={view: stored(scored.old[f"logprob/{view}"]) for view in stats.logprob_in},
            loss_view=self.views.loss,
            anchor_logprob={name: stored(logprob) for name, logprob in scored.anchor_logprob.items()},
            value=value,
            old_value=None if value is None else stored(scored.old["value"]),
            returns=None if scored.returns is None else stored(scored.returns),
        )

    def _run_policy(self, scored: Scored, batch: MicroBatch, needs: Needs) -> tuple[TokenStats, Tensor | None]:
        """The first pass over a completion is also the old policy's, so it computes what is only logged too."""
        first = not scored.measured.issuperset(batch.members)
        if first:
            needs |= self._logged(scored)
        exact = {a.name: self._exact_kl(a, scored, batch) for a in self.anchors if a.name in needs.exact}
        prediction = self.policy.predict(batch.pack)
        restricted = "sampled" in (*needs.views, *(self.views.kl_policy for _ in exact))
        stats = model_stats(
            self.policy,
            prediction,
            batch.pack.targets,
            self.sampler.temperature,
            entropy=True,
            top_k=needs.top_k,
            support=scored.support(batch.members) if restricted else None,
            views=tuple(sorted(needs.views)),
            exact=exact,
        )
        stats = replace(stats, logprob_in={view: stats.logprob_in[view] for view in needs.views})
        value = self.critic(batch.pack, prediction) if self.critic else None
        if first:
            for name, values in _old_policy(stats, value).items():
                scored.write("old", name, batch.members, values)
        return stats, value

    def _logged(self, scored: Scored) -> Needs:
        views: set[View] = {"tempered", self.views.kl_policy if self.anchors else "tempered"}
        if any(trajectory.policy_version != scored.rollout.step - 1 for trajectory in scored.trajectories):
            views.add("raw")  # of another sampler, to tell whether it left out the temperature
        return Needs(views=frozenset(views), exact=frozenset(anchor.name for anchor in self.anchors if anchor.exact))

    @torch.no_grad()
    def _exact_kl(self, anchor: Anchor, scored: Scored, batch: MicroBatch) -> ExactKL:
        if anchor.name in scored.anchor_hidden:
            hidden = scored.anchor_hidden[anchor.name][scored.places(batch.members)]
            prediction = Prediction(hidden.to(self.policy.device))
        else:
            prediction = anchor.model.predict(batch.pack)
        return ExactKL(anchor.model.logits(prediction), self.views.kl_policy, self.views.anchor)


def _old_policy(stats: TokenStats, value: Tensor | None) -> dict[str, Tensor]:
    assert stats.entropy is not None
    record = {f"logprob/{view}": logprob for view, logprob in stats.logprob_in.items()}
    record |= {"entropy": stats.entropy, "top_logprobs": stats.top_logprobs_in["tempered"]}
    for name, kl in stats.exact.items():
        record |= {f"cross_entropy/{name}": kl.cross_entropy, f"entropy/{name}": kl.entropy}
    return record if value is None else record | {"value": value}
