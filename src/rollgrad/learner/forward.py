"""The learner's forward passes, of the policy, the reference models and the critic, a micro-batch at a time."""

import gc
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from torch import Tensor, nn

from rollgrad.config.objective import ViewsConfig
from rollgrad.errors import UserError
from rollgrad.hardware import is_out_of_memory
from rollgrad.head import ExactKL, TokenStats, View
from rollgrad.head.sampling import Sampler
from rollgrad.learner.batch import Batch, OldPolicy
from rollgrad.learner.buffer import MicroBatch, TokenBuffer
from rollgrad.learner.critic import Critic
from rollgrad.learner.micro_batches import (
    TokenBudget,
    batch_tokens,
    choose_checkpointing,
    indivisible_units,
    micro_batches_by_rank,
)
from rollgrad.learner.offload import OffloadedWeights
from rollgrad.learner.reference_models import Anchor
from rollgrad.learner.router_loss import RouterTerm
from rollgrad.models import LanguageModel, Prediction, model_stats
from rollgrad.models.routing.forward import PolicyRouting
from rollgrad.objective.tokens import Needs, Tokens
from rollgrad.records import Support, pack
from rollgrad.records.tensors import map_tensors

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass
class ModelRunner:
    """Runs the models on this data-parallel rank's micro-batches. Every rank gets the results of all."""

    policy: LanguageModel
    anchors: Sequence[Anchor]
    critic: Critic | None
    sampler: Sampler
    views: ViewsConfig
    budget: TokenBudget
    offloaded: OffloadedWeights  # of the reference models
    routing: PolicyRouting = field(default_factory=PolicyRouting)
    _running: MicroBatch | None = None
    _first_budget: TokenBudget | None = None  # once `budget` has been lowered
    _checkpointed: dict[int, LanguageModel] = field(default_factory=dict)  # by the id of the model

    def retry_on_oom(self, work: Callable[..., T], *arguments: object) -> T:
        """Calls `work`, which must be able to start over, with smaller micro-batches until it fits in memory."""
        while True:
            self._running = None
            try:
                return work(*arguments)
            except Exception as error:
                if not is_out_of_memory(error) or self._running is None:
                    raise
            # Outside the handler, whose traceback holds on to the activations.
            gc.collect()
            self._save_memory(self._running)

    def micro_batches(
        self, batch: Batch, members: Iterable[int], *outputs: TokenBuffer, skip: int = 0
    ) -> Iterator[MicroBatch]:
        """This rank's part of one pass over the members. At its end, `outputs` have what any rank wrote to them."""
        ranks, members = self.policy.sharding.mesh.data, list(members)
        checkpointing, budget = choose_checkpointing(batch.trajectories, members, self.budget)
        for parts in micro_batches_by_rank(batch.trajectories, members, budget, ranks.size)[skip:]:
            local = parts[min(ranks.rank, len(parts) - 1)]
            # The router loss also counts the tokens that predict nothing.
            packed = pack([batch.trajectories[member] for member in local], whole=self.routing.loss is not None)
            micro = MicroBatch(local, batch.token_indices(local), packed, ranks.rank >= len(parts), checkpointing)
            self._running = micro
            yield micro
        for output in outputs:
            output.all_gather()
        for model in (self.policy, self.critic and self.critic.model, *(anchor.model for anchor in self.anchors)):
            if model:
                model.sharding.reshard(model.module)

    def buffer(self, batch: Batch) -> TokenBuffer:
        return TokenBuffer(batch.tokens, self.policy.sharding.mesh.data, self.policy.device)

    @torch.no_grad()
    def with_supports(self, batch: Batch) -> Batch:
        """Gives each token whose engine reported no support the one that the old policy would have had."""
        counts = {member: count for member in batch.trained if (count := int(_missing(batch, member).sum()))}
        found: dict[int, tuple[Support, int]] = {}  # with how many sampled tokens lay outside
        for micro in self.micro_batches(batch, counts):
            logits, start = self.policy.logits(self.routing.predict(self.policy, micro.packed).prediction), 0
            derived = self.sampler.support(logits, self.policy.sharding.tp_plan.vocab_shard)
            outside = ~derived.contains(micro.packed.targets)
            for member in micro.members:
                missing = _missing(batch, member)
                indices = torch.arange(len(missing))
                support = derived.select(start + indices)
                if not missing.all() and (given := batch.support([member])):
                    support = Support.concat([given, support]).select(indices + missing * len(indices))
                if not micro.is_dummy:
                    found[member] = support, int(outside[start + indices][missing].sum())
                start += len(indices)
        found = {i: x for part in self.policy.sharding.mesh.data.all_gather_object(found) for i, x in part.items()}
        if not found:
            return batch
        supports = {member: support for member, (support, _) in found.items()}
        added = sum(count for _, count in found.values()) / sum(counts.values())
        return replace(batch, derived_supports=supports, metrics={**batch.metrics, "support/added": added})

    @torch.no_grad()
    def with_anchors(self, batch: Batch, all_logprobs: bool) -> Batch:
        """Adds each reference model's log-probs, and for exact KL the hidden states from which its logits follow."""
        view, anchor_logprob, anchor_hidden = self.views.anchor, dict[str, Tensor](), dict[str, Tensor]()
        temperature = 1.0 if view == "raw" else self.sampler.temperature
        for model in {id(anchor.model): anchor.model for anchor in self.anchors}.values():
            users = [anchor for anchor in self.anchors if anchor.model is model]
            sampled = [a.name for a in users if all_logprobs or not a.exact or a.settings.placement == "reward"]
            exact = [anchor.name for anchor in users if anchor.exact and _stores_hidden(model)]
            if not sampled and not exact:
                continue
            outputs = self.buffer(batch)
            with self.offloaded.on_device([model.module]):
                for micro in self.micro_batches(batch, batch.trained, outputs):
                    prediction = model.predict(micro.packed)
                    results = {"hidden": prediction.hidden.to(model.dtype)} if exact else {}
                    if sampled:
                        support = batch.support(micro.members) if view == "sampled" else None
                        targets, size = micro.packed.targets, model.own_vocab_size
                        stats = model_stats(model, prediction, targets, temperature, support=support, vocabulary=size)
                        results["logprob"] = stats.logprob
                    outputs.write(micro, results)
            anchor_logprob |= dict.fromkeys(sampled, outputs.values.get("logprob"))
            anchor_hidden |= dict.fromkeys(exact, outputs.values.get("hidden"))
        return replace(batch, anchor_logprob=anchor_logprob, anchor_hidden=anchor_hidden)

    @torch.no_grad()
    def compute_old_policy(
        self, batch: Batch, members: Iterable[int], needs: Needs, old: TokenBuffer[OldPolicy]
    ) -> None:
        """Fills in `old` for those of the members that it lacks."""
        for micro in self.micro_batches(batch, (member for member in members if member not in old.filled), old):
            self._run_policy(batch, micro, needs, old)

    @torch.no_grad()
    def router_term(self, batch: Batch, members: Iterable[int]) -> RouterTerm | None:
        """Counts the experts of a mini-batch, but for its first micro-batch, which `forward` adds in time."""
        if self.routing.loss is None:
            return None
        term = RouterTerm(self.routing.loss, self.policy.sharding.mesh.data)
        for micro in self.micro_batches(batch, members, skip=1):
            term.add(micro, self.routing.predict(self.policy, micro.packed, with_load=True).load)
        return term

    def forward(
        self,
        batch: Batch,
        micro: MicroBatch,
        needs: Needs,
        old: TokenBuffer[OldPolicy],
        router: RouterTerm | None = None,
    ) -> Tokens:
        """The input of the loss terms: the current policy on one micro-batch, with gradients, and the batch's data."""
        device, first = self.policy.device, not old.filled.issuperset(micro.members)
        stats, value = self._run_policy(batch, micro, needs, old, router)

        def select(record: T) -> T:
            return map_tensors(lambda tensor: tensor[micro.indices].to(device, non_blocking=True), record)

        if first:  # this pass is the old policy's, and reading its outputs back from `old` would sync the host
            old_logprob_in, old_value = (map_tensors(_detached_copy, x) for x in (stats.logprob_in, value))
        else:
            old_logprob_in = {view: select(old.values.logprob_in[view]) for view in stats.logprob_in}
            old_value = select(old.values.value)
        return Tokens(
            **vars(batch.completions(micro.members, device)),
            ids=micro.packed.targets.to(device, non_blocking=True),
            advantage=select(batch.advantage),
            stats=stats,
            old_logprob_in=old_logprob_in,
            loss_view=self.views.loss,
            anchor_logprob=select(batch.anchor_logprob),
            value=value,
            old_value=old_value,
            returns=select(batch.returns),
        )

    def _run_policy(
        self,
        batch: Batch,
        micro: MicroBatch,
        needs: Needs,
        old: TokenBuffer[OldPolicy],
        router: RouterTerm | None = None,
    ) -> tuple[TokenStats, Tensor | None]:
        """The first pass over a completion is also the old policy's, so it computes what is only logged too."""
        first = not old.filled.issuperset(micro.members)
        if first:
            needs |= self._logged(batch)
        by_size: defaultdict[int | None, dict[str, ExactKL]] = defaultdict(dict)
        for anchor in (anchor for anchor in self.anchors if anchor.name in needs.exact):
            by_size[anchor.model.own_vocab_size][anchor.name] = self._exact_kl(anchor, batch, micro)
        exact = by_size.pop(None, {})
        routed = self.routing.predict(self._for(micro, self.policy), micro.packed, with_load=router is not None)
        if router:
            router.add(micro, routed.load)
        restricted = "sampled" in (*needs.views, *(self.views.kl_policy for _ in exact))
        stats = model_stats(
            self.policy,
            routed.prediction,
            micro.packed.targets,
            self.sampler.temperature,
            entropy=True,
            top_k=needs.top_k,
            support=batch.support(micro.members) if restricted else None,
            views=tuple(sorted(needs.views)),
            exact=exact,
        )
        # A KL to a smaller head is over the ids that both have, so it takes another pass.
        for size, smaller in by_size.items():
            targets, temperature = micro.packed.targets, self.sampler.temperature
            shared = model_stats(self.policy, routed.prediction, targets, temperature, exact=smaller, vocabulary=size)
            stats = replace(stats, exact={**stats.exact, **shared.exact})
        stats = replace(stats, logprob_in={view: stats.logprob_in[view] for view in needs.views})
        value = None
        if critic := self.critic:
            prediction = self._for(micro, critic.model).predict(micro.packed) if critic.model else routed.prediction
            value = critic(prediction.hidden)
        if first:
            assert stats.entropy is not None
            top_logprobs = stats.top_logprobs_in["tempered"]
            outputs = OldPolicy(stats.logprob_in, stats.entropy, top_logprobs, stats.exact, value, routed.disagreement)
            old.write(micro, outputs)
        return stats, value

    def _for(self, micro: MicroBatch, model: LanguageModel) -> LanguageModel:
        """The model, with activation checkpointing if this micro-batch needs it."""
        if micro.checkpointing:
            return self._checkpointed.setdefault(id(model), replace(model, checkpointing=True))
        return model

    def _logged(self, batch: Batch) -> Needs:
        views: set[View] = {"tempered", self.views.kl_policy if self.anchors else "tempered"}
        if batch.is_stale:
            views.add("raw")  # for stale or external samples, to detect a sampler that ignored the temperature
        return Needs(views=frozenset(views), exact=frozenset(anchor.name for anchor in self.anchors if anchor.exact))

    @torch.no_grad()
    def _exact_kl(self, anchor: Anchor, batch: Batch, micro: MicroBatch) -> ExactKL:
        if anchor.name in batch.anchor_hidden:
            hidden = batch.anchor_hidden[anchor.name][micro.indices]
            prediction = Prediction(hidden.to(self.policy.device, non_blocking=True))
        else:
            prediction = anchor.model.predict(micro.packed)
        return ExactKL(anchor.model.logits(prediction), self.views.kl_policy, self.views.anchor)

    def _save_memory(self, failed: MicroBatch) -> None:
        """Halves the micro-batches, or for a lone sequence turns on checkpointing. It raises if it can do neither."""
        tokens = batch_tokens(failed.packed.trajectories, self.budget.shares_prompts)
        can_retry = self.policy.sharding.mesh.world.size == 1  # other ranks are by now waiting within a layer
        self._first_budget = self._first_budget or self.budget
        if len(indivisible_units(failed.packed.trajectories, range(len(failed.members)), self.budget.at_most(1))) == 1:
            what = "sequence" if len(failed.members) == 1 else "episode"
            problem = f"One {what} of {tokens:,} tokens does not fit in memory"
            cures = "sampling.max_new_tokens, use parallel.context, or set model.lora={} with another out."
            if failed.checkpointing or self.policy.checkpointing:
                raise UserError(f"{problem}, even with model.activation_checkpointing. Lower {cures}")
            if not self.policy.layers:
                raise UserError(f"{problem}. Lower {cures}")
            if self.budget.plain_capacity is None or not can_retry:
                raise UserError(f"{problem}. Set model.activation_checkpointing=true, lower {cures}")
            self.budget = replace(self._first_budget, plain_capacity=0)
            log.warning(f"{problem}. It starts over with model.activation_checkpointing=true, for the same gradient.")
            return
        limit = max(min(tokens, self.budget.limit) // 2, 1)
        if not can_retry:
            raise UserError(
                f"A micro-batch of {tokens:,} tokens does not fit in memory. Set update.micro_batch_tokens={limit}; "
                "the run then goes on from its last checkpoint."
            )
        self.budget = self.budget.at_most(limit)
        log.warning(
            f"A micro-batch of {tokens:,} tokens ran out of memory. It starts over with "
            f"update.micro_batch_tokens={limit}, which gives the same gradient."
        )


def exact_kl_modules(anchors: Sequence[Anchor]) -> list[nn.Module]:
    """The parts of the reference models that run with each pass of the policy."""
    models = [anchor.model for anchor in anchors if anchor.exact]
    return [model.hf_model.get_output_embeddings() if _stores_hidden(model) else model.module for model in models]


def _stores_hidden(model: LanguageModel) -> bool:
    """If not, exact KL runs it for each micro-batch: logits are too large to store, and states to all-gather."""
    return model.head is not None and model.sharding.mesh.fsdp.size == 1


def _missing(batch: Batch, member: int) -> Tensor:
    """[tokens] bool: which of a member's trained tokens have no support."""
    support = batch.support([member])
    return torch.ones(int(batch.lengths[member]), dtype=torch.bool) if support is None else support.offsets.diff() == 0


def _detached_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()
