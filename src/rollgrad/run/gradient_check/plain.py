"""The plain side: one sequence at a time through each model's own forward, with full logits and torch's autograd.

It shares the objective's pure functions with the learner and the widening of frozen weights. It shares no
kernel or batching.

The objective has thresholds (SimKO's forks and top K, clips, masks, any in the user's terms) that rounding can cross.
So each number that enters it is compared with the fast side's, and then takes that value while it keeps its own
gradient. Both sides decide alike, and a wrong number shows in the comparison of the outputs.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from inspect import signature

import numpy as np
import torch
from torch import Tensor, nn

from rollgrad.head import KLStats, TokenStats, View
from rollgrad.learner import Batch, Learner
from rollgrad.models import LanguageModel
from rollgrad.models.patches.recurrence_interface import reference_recurrence
from rollgrad.models.routing.balance import RouterLoss
from rollgrad.models.vision.own_forward import own_inputs
from rollgrad.objective.losses import Aggregation
from rollgrad.objective.tokens import Tokens
from rollgrad.records import Support, Trajectory
from rollgrad.run.gradient_check.fast import FastPass

Outputs = dict[str, list[Tensor]]  # per-token numbers by what they are, a tensor for each completion

_LOGPROB_FLOOR = -1e9  # keeps 0 * -inf from being NaN
_JITTER = 2.0**-22  # two units in float32's last place


def has_reduced_matmuls() -> bool:
    """Whether float32 matmuls may round their inputs, as under TF32."""
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    return any(backend.fp32_precision in ("tf32", "bf16") for backend in backends)


@contextmanager
def exact_matmuls() -> Iterator[None]:
    if not has_reduced_matmuls():
        yield
        return
    try:
        before = torch.get_float32_matmul_precision()
    except RuntimeError:  # TF32 was turned on through torch's newer interface
        before = "high"
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


@dataclass(frozen=True)
class PlainModels:
    """Runs a learner's models plainly.

    It computes in exact float32, or, if `noisy`, in the run's own arithmetic from embeddings that differ in their last
    bits. The two then differ by just what rounding does to this model on this rollout.
    """

    learner: Learner
    noisy: bool

    @torch.no_grad()
    def sampled_logprobs(self, trajectory: Trajectory) -> Tensor:
        """[actions]: what an exact sampler reports."""
        support = trajectory.support and trajectory.support.select(trajectory.actions)
        with self._arithmetic():
            logprobs = self._views(self._forward(self.learner.policy, trajectory)[0], trajectory, support)["sampled"]
        return logprobs.gather(1, _targets(trajectory, logprobs.device)[:, None])[:, 0].cpu()

    @torch.enable_grad()
    def backward(self, fast: FastPass) -> tuple[Outputs, Outputs]:
        """Leaves the gradient of the batch's loss in the weights. Returns its own outputs and the fast side's."""
        learner, batch, loss = self.learner, fast.batch, self.learner.loss
        aggregate = Aggregation(loss.settings.aggregate, batch.tokens, len(batch.trained), learner.max_new_tokens)
        old_logprob, normaliser = fast.old.logprob_in[loss.settings.views.loss], 1.0
        if loss.correction and loss.normalizes_weights:
            normaliser = loss.correction.normaliser(batch.mismatch(batch.trained, old_logprob))
        outputs: tuple[Outputs, Outputs] = {}, {}
        for member, anchor_logits in zip(batch.trained, self._anchor_logits(batch), strict=True):
            with self._arithmetic():
                tokens = self._tokens(fast, member, anchor_logits, outputs)
                total = loss.policy(tokens)
                if loss.importance_weights:
                    weights = loss.importance_weights(batch.mismatch([member], old_logprob, total.device))
                    total = total * weights.detach() / normaliser
                for term in fast.terms:
                    total = total + term.coef * term.function(tokens)
                aggregate(total, tokens).backward()
        if router_loss := learner.routing.loss:
            with self._arithmetic():
                self._router_backward(router_loss, [batch.trajectories[member] for member in batch.trained])
        return outputs

    def _router_backward(self, loss: RouterLoss, trajectories: list[Trajectory]) -> None:
        def probabilities(t: Trajectory) -> Tensor:
            """[tokens * routers, experts]. `_forward` leaves out the last token, so it is given one more."""
            logits: list[Tensor] = []
            with loss.capturing(logits):
                self._forward(self.learner.policy, replace(t, completion_ids=(*t.completion_ids, 0), action_mask=None))
            return torch.cat([x.flatten(0, -2) for x in logits if x.shape[:-1].numel() == t.length]).float().softmax(1)

        with torch.no_grad():
            every = torch.cat([probabilities(trajectory) for trajectory in trajectories])
        rows, experts = every.shape
        frequencies = every.topk(loss.top_k).indices.flatten().bincount(minlength=experts) / rows
        for trajectory in trajectories:
            (loss.coef * experts * (frequencies * probabilities(trajectory)).sum() / rows).backward()

    @torch.no_grad()
    def _anchor_logits(self, batch: Batch) -> list[dict[str, Tensor]]:
        """For each trained completion, by anchor, on the host. An offloaded anchor may not fit beside the gradient."""
        by_member: list[dict[str, Tensor]] = [{} for _ in batch.trained]
        for anchor in self.learner.anchors:
            with self._arithmetic(), self.learner.offloaded.on_device([anchor.model.module]):
                for member, logits in zip(batch.trained, by_member, strict=True):
                    logits[anchor.name] = self._forward(anchor.model, batch.trajectories[member])[0].cpu()
        return by_member

    def _tokens(
        self, fast: FastPass, member: int, anchor_logits: dict[str, Tensor], outputs: tuple[Outputs, Outputs]
    ) -> Tokens:
        """The objective's input for one completion."""
        learner, batch, device = self.learner, fast.batch, self.learner.policy.device
        trajectory, support, views = batch.trajectories[member], batch.support([member]), learner.objective.views
        targets = _targets(trajectory, device)

        def rows(whole: Tensor) -> Tensor:
            return whole[batch.span(member)].to(device)

        def pinned(name: str, own: Tensor, theirs: Tensor) -> Tensor:
            outputs[0].setdefault(name, []).append(own.detach().cpu())
            outputs[1].setdefault(name, []).append(theirs[batch.span(member)])
            own = own.float().where(own.isfinite(), 0)
            return rows(theirs) + (own - own.detach())

        def of_targets(logprobs: Tensor) -> Tensor:
            return logprobs.gather(1, targets[:, None])[:, 0]

        logits, hidden = self._forward(learner.policy, trajectory)
        logprobs, top_ids = self._views(logits, trajectory, support), rows(fast.stats.top_ids)
        # Where candidates tie, the fast side's choice is as good as any.
        best = logprobs["tempered"].detach().topk(top_ids.shape[1]).values
        shortfall = (best - logprobs["tempered"].detach().gather(1, top_ids)) / best.abs().clamp(min=1)
        pinned("the ranking of the top K", shortfall.nan_to_num(0), torch.zeros(fast.stats.top_ids.shape))

        exact, anchor_logprob = {}, {}
        for anchor in learner.anchors:
            size = anchor.model.own_vocab_size  # of a smaller head: both sides are then over the ids that it has
            other = self._views(anchor_logits[anchor.name][:, :size].to(device), trajectory, None if size else support)[
                views.anchor
            ]
            if (reported := batch.anchor_logprob.get(anchor.name)) is not None:
                own = other.gather(1, targets.clamp(max=other.shape[1] - 1)[:, None])[:, 0]
                anchor_logprob[anchor.name] = pinned(f"the log-probs of {anchor.name}", own, reported)
            if kl := fast.stats.exact.get(anchor.name):
                name, own = f"the exact KL to {anchor.name}", logprobs[views.kl_policy]
                own = own if size is None else own[:, :size].log_softmax(1)
                exact[anchor.name] = KLStats(
                    pinned(name, _cross_entropy(own, other), kl.cross_entropy),
                    pinned(name, _cross_entropy(own, own), kl.entropy),
                )

        value = old_value = None
        if critic := learner.critic:
            assert fast.value is not None and fast.old.value is not None
            own = critic.head((self._forward(critic.model, trajectory)[1] if critic.model else hidden).float())[:, 0]
            value, old_value = pinned("the values", own, fast.value), pinned("the values", own.detach(), fast.old.value)

        logprob_in, top_in, old_in = dict[View, Tensor](), dict[View, Tensor](), dict[View, Tensor]()
        for view, reported in fast.stats.logprob_in.items():
            own, top = of_targets(logprobs[view]), logprobs[view].gather(1, top_ids)
            logprob_in[view] = pinned("the log-probs", own, reported)
            old_in[view] = pinned("the log-probs", own.detach(), fast.old.logprob_in[view])
            top_in[view] = pinned("the top K log-probs", top, fast.stats.top_logprobs_in[view])
        # The learner applies the support only if something asks for that view.
        default = logprobs["sampled" if "sampled" in (*logprob_in, exact and views.kl_policy) else "tempered"]
        assert fast.stats.entropy is not None
        stats = TokenStats(
            logprob=pinned("the log-probs", of_targets(default), fast.stats.logprob),
            entropy=pinned("the entropy", _cross_entropy(*[logprobs["tempered"]] * 2), fast.stats.entropy),
            top_logprobs=pinned("the top K log-probs", default.gather(1, top_ids), fast.stats.top_logprobs),
            top_ids=top_ids,
            logprob_in=logprob_in,
            top_logprobs_in=top_in,
            exact=exact,
        )
        return Tokens(
            completion=torch.zeros_like(targets),
            lengths=targets.new_tensor([len(targets)]),
            ids=targets,
            advantage=rows(batch.advantage),
            stats=stats,
            old_logprob_in=old_in,
            loss_view=views.loss,
            anchor_logprob=anchor_logprob,
            value=value,
            old_value=old_value,
            returns=None if batch.returns is None else rows(batch.returns),
        )

    def _arithmetic(self) -> AbstractContextManager[None]:
        return nullcontext() if self.noisy else exact_matmuls()

    def _forward(self, model: LanguageModel, trajectory: Trajectory) -> tuple[Tensor, Tensor]:
        """The float64 logits and the hidden states that predict the trajectory's actions."""
        module, length = model.hf_model, len(trajectory.completion_ids)
        ids = torch.tensor([trajectory.prompt_ids + trajectory.completion_ids[:-1]], device=model.device)
        options = {"logits_to_keep": length} if "logits_to_keep" in signature(module.forward).parameters else {}
        states: list[Tensor] = []
        model = model if self.noisy else replace(model, dtype=torch.float32)
        with model.widened(), model.autocast(), reference_recurrence(module), ExitStack() as stack:
            if self.noisy:
                stack.enter_context(module.get_input_embeddings().register_forward_hook(_jitter))
            if model.packable_length is not None:  # dynamic RoPE remembers its longest input until it sees a short one
                module(input_ids=ids[:, :1], use_cache=False)
            inputs = stack.enter_context(own_inputs(module, model.processor, trajectory.images, ids))
            if (replay := self.learner.routing.replay) and module is self.learner.policy.hf_model:
                recorded = replay.recorded([trajectory], [np.arange(ids.shape[1])], ids.shape[1])
                stack.enter_context(replay.steering(torch.from_numpy(recorded).to(model.device), {}))
            if model.head is not None:  # the critic reads the LM head's input where that is known to be linear
                lm_head = module.get_output_embeddings()
                stack.enter_context(lm_head.register_forward_pre_hook(lambda _, given: states.append(given[0])))
            output = module(**inputs, output_hidden_states=model.head is None, return_dict=True, **options)
        hidden = states[0] if states else output.hidden_states[-1]
        return output.logits[0, -length:][trajectory.actions].double(), hidden[0, -length:][trajectory.actions]

    def _views(self, logits: Tensor, trajectory: Trajectory, support: Support | None) -> dict[View, Tensor]:
        """The [actions, vocabulary] log-probs in each view."""
        tempered, outside = (
            logits / self.learner.sampler.temperature,
            torch.zeros(logits.shape, dtype=torch.bool),
        )
        for row, action in enumerate(trajectory.actions):
            if support is not None and len(ids := support.ids(row)):
                outside[row] = True
                outside[row, ids] = outside[row, trajectory.completion_ids[action]] = False
        sampled = tempered.masked_fill(outside.to(logits.device), -torch.inf)
        return {"raw": logits.log_softmax(1), "tempered": tempered.log_softmax(1), "sampled": sampled.log_softmax(1)}


def _targets(trajectory: Trajectory, device: torch.device) -> Tensor:
    return torch.tensor([trajectory.completion_ids[action] for action in trajectory.actions], device=device)


def _cross_entropy(logprobs: Tensor, others: Tensor) -> Tensor:
    return -(logprobs.exp() * others.clamp(min=_LOGPROB_FLOOR)).sum(1)


def _jitter(module: nn.Module, inputs: object, embeddings: Tensor) -> Tensor:
    return embeddings * (1 + _JITTER * torch.randn_like(embeddings))
