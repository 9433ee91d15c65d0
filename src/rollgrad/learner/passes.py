"""Runs the models over a rollout's completions, a micro-batch at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rollgrad.batching import Budget, micro_batches, pack
from rollgrad.config.objective import ViewsConfig
from rollgrad.head import ExactKL, Logits, TokenStats, View, token_stats
from rollgrad.head.sampling import Sampler
from rollgrad.learner.anchors import Anchor
from rollgrad.learner.critic import Critic
from rollgrad.learner.scored import Scored
from rollgrad.models import LanguageModel, Prediction
from rollgrad.objective.tokens import Needs, Tokens
from rollgrad.records import Pack, Support


@dataclass(frozen=True)
class Passes:
    policy: LanguageModel
    anchors: Sequence[Anchor]
    critic: Critic | None
    sampler: Sampler
    views: ViewsConfig
    budget: Budget

    def batches(self, scored: Scored, members: Iterable[int]) -> Iterator[tuple[list[int], Pack]]:
        for batch in micro_batches(scored.examples, members, self.budget):
            yield batch, pack([scored.examples[index] for index in batch])

    @torch.no_grad()
    def derive_supports(self, scored: Scored) -> None:
        """For tokens whose engine did not report one, the support that the old policy would have had."""
        own = {
            index: scored.supports[index] or Support.unrestricted(int(scored.lengths[index]))
            for index in scored.trained
        }
        lacking = {index: support.offsets.diff() == 0 for index, support in own.items()}
        derived = added = 0
        for members, batch in self.batches(scored, (index for index in own if lacking[index].any())):
            found, start = self.sampler.support(self.policy.logits(self.policy.predict(batch))), 0
            outside = ~found.contains(batch.targets)
            for index in members:
                places = torch.arange(len(own[index]))
                choice = torch.where(lacking[index], len(places) + start + places, places)
                scored.supports[index] = Support.concat([own[index], found]).select(choice)
                derived += int(lacking[index].sum())
                added += int(outside[start + places][lacking[index]].sum())
                start += len(places)
        if derived:
            scored.metrics["support/added"] = added / derived

    @torch.no_grad()
    def score_anchors(self, scored: Scored, *, all_logprobs: bool) -> None:
        """Stores each anchor's log-probs, and for exact KL the hidden states from which its logits follow."""
        view = self.views.anchor
        temperature = 1.0 if view == "raw" else self.sampler.temperature
        for model in {id(anchor.model): anchor.model for anchor in self.anchors}.values():
            users = [anchor for anchor in self.anchors if anchor.model is model]
            sampled = [a for a in users if all_logprobs or not a.exact or a.settings.placement == "reward"]
            exact = [anchor for anchor in users if anchor.exact and model.head is not None]
            for members, batch in self.batches(scored, scored.trained if sampled or exact else ()):
                prediction = model.predict(batch)
                for anchor in exact:
                    scored.write(scored.anchor_hidden, anchor.name, members, prediction.hidden.to(model.dtype))
                if sampled:
                    support = scored.support(members) if view == "sampled" else None
                    stats = _stats(model.logits(prediction), batch, temperature, False, 0, support=support)
                    for anchor in sampled:
                        scored.write(scored.anchor_logprob, anchor.name, members, stats.logprob)

    @torch.no_grad()
    def measure(self, scored: Scored, members: Iterable[int], needs: Needs) -> None:
        """Records the old policy for those of these completions that do not have it yet."""
        for batch_members, batch in self.batches(scored, (i for i in members if i not in scored.measured)):
            self._run_policy(scored, batch_members, batch, needs)

    def tokens(self, scored: Scored, members: list[int], batch: Pack, needs: Needs) -> Tokens:
        """The current policy on one micro-batch, with gradients, beside what is stored about it."""
        stats, value = self._run_policy(scored, members, batch, needs)
        device, places = self.policy.device, scored.places(members)

        def stored(tensor: Tensor) -> Tensor:
            return tensor[places].to(device)

        return Tokens(
            **vars(scored.completions(members, device)),
            ids=batch.targets.to(device),
            advantage=stored(scored.advantage),
            stats=stats,
            old_logprob_in={view: stored(scored.old[f"logprob/{view}"]) for view in stats.logprob_in},
            loss_view=self.views.loss,
            anchor_logprob={name: stored(logprob) for name, logprob in scored.anchor_logprob.items()},
            value=value,
            old_value=None if value is None else stored(scored.old["value"]),
            returns=None if scored.returns is None else stored(scored.returns),
        )

    def _run_policy(
        self, scored: Scored, members: list[int], batch: Pack, needs: Needs
    ) -> tuple[TokenStats, Tensor | None]:
        """The first pass over a completion is also the old policy's, so it computes what is only logged too."""
        first = members[0] not in scored.measured
        if first:
            needs |= self._logged(scored)
        exact = {a.name: self._exact_kl(a, scored, members, batch) for a in self.anchors if a.name in needs.exact}
        prediction = self.policy.predict(batch)
        restricted = "sampled" in (*needs.views, *(self.views.kl_policy for _ in exact))
        stats = _stats(
            self.policy.logits(prediction),
            batch,
            self.sampler.temperature,
            True,
            needs.top_k,
            support=scored.support(members) if restricted else None,
            views=sorted(needs.views),
            exact=exact,
        )
        stats = replace(stats, logprob_in={view: stats.logprob_in[view] for view in needs.views})
        value = self.critic(batch, prediction) if self.critic else None
        if first:
            for name, values in _old_policy(stats, value).items():
                scored.write(scored.old, name, members, values)
            scored.measured.update(members)
        return stats, value

    def _logged(self, scored: Scored) -> Needs:
        views: set[View] = {"tempered", self.views.kl_policy if self.anchors else "tempered"}
        if any(trajectory.policy_version != scored.rollout.step - 1 for trajectory in scored.trajectories):
            views.add("raw")  # of another sampler, to tell whether it left out the temperature
        return Needs(views=frozenset(views), exact=frozenset(anchor.name for anchor in self.anchors if anchor.exact))

    @torch.no_grad()
    def _exact_kl(self, anchor: Anchor, scored: Scored, members: list[int], batch: Pack) -> ExactKL:
        if anchor.name in scored.anchor_hidden:
            prediction = Prediction(scored.anchor_hidden[anchor.name][scored.places(members)].to(self.policy.device))
        else:  # its logits do not follow from its hidden states, and are too large to store
            prediction = anchor.model.predict(batch)
        return ExactKL(anchor.model.logits(prediction), self.views.kl_policy, self.views.anchor)


def _stats(logits: Logits, batch: Pack, temperature: float, entropy: bool, top_k: int, **more: Any) -> TokenStats:
    targets = batch.targets.to(logits.hidden.device)
    form: dict[str, Any] = {"bias": logits.bias, "scale": logits.scale, "softcap": logits.softcap}
    if logits.weight is not None and logits.weight.is_leaf:
        form["weight_gradient"] = logits.weight.grad
    return token_stats(logits.hidden, logits.weight, targets, temperature, entropy, top_k, **form, **more)


def _old_policy(stats: TokenStats, value: Tensor | None) -> dict[str, Tensor]:
    assert stats.entropy is not None
    record = {f"logprob/{view}": logprob for view, logprob in stats.logprob_in.items()}
    record |= {"entropy": stats.entropy, "top_logprobs": stats.top_logprobs_in["tempered"]}
    for name, kl in stats.exact.items():
        record |= {f"cross_entropy/{name}": kl.cross_entropy, f"entropy/{name}": kl.entropy}
    return record if value is None else record | {"value": value}
