"""The fast side: the learner's own `score` and `update`, watched, with an optimizer step that moves nothing."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from rollgrad.head import TokenStats
from rollgrad.learner import Batch, Learner
from rollgrad.learner.batch import OldPolicy
from rollgrad.learner.buffer import MicroBatch
from rollgrad.learner.loss import Term
from rollgrad.objective.tokens import Tokens
from rollgrad.records import Rollout, pack


@dataclass(frozen=True)
class FastPass:
    """What the learner computed. Per-token tensors are the whole batch's, on the host."""

    batch: Batch
    terms: list[Term]
    old: OldPolicy
    stats: TokenStats
    value: Tensor | None
    micro_batches: list[MicroBatch]


def trained_weights(learner: Learner) -> dict[str, nn.Parameter]:
    parts = {"": learner.policy.hf_model}
    if critic := learner.critic:
        parts |= {"value_head": critic.head} | ({"critic": critic.model.hf_model} if critic.model else {})
    return {name: w for prefix, part in parts.items() for name, w in part.named_parameters(prefix) if w.requires_grad}


def take_gradient(learner: Learner) -> dict[str, Tensor]:
    """Moves the gradient to the host."""
    gradient = {}
    for name, weight in trained_weights(learner).items():
        gradient[name] = torch.zeros(weight.shape) if weight.grad is None else weight.grad.cpu()
        weight.grad = None
    return gradient


def fast_pass(learner: Learner, rollout: Rollout) -> tuple[FastPass, dict[str, Tensor]]:
    """Runs one training step up to the optimizer, and returns it with its gradient. The learner is spent after it."""
    runner, terms = learner.runner, learner.loss.terms(learner.anchors)
    # At least two micro-batches, as in a real step, so that one is added to another.
    runner.budget = runner.budget.at_most(len(pack([t for t in rollout.trajectories if t.actions]).ids) - 1)

    batch = learner.score(rollout)
    # A group's own advantages add up to 0, so the gradients of equal completions would cancel.
    batch = replace(batch, advantage=torch.randn(batch.tokens, generator=torch.Generator().manual_seed(learner.seed)))
    forward, stats, values = runner.forward, runner.buffer(batch), runner.buffer(batch)
    micro_batches: list[MicroBatch] = []
    gradient: dict[str, Tensor] = {}

    def watched_forward(batch: Batch, micro: MicroBatch, *rest: Any) -> Tokens:
        # activation_checkpointing=auto would never act on so small a rollout. Here it does after the first micro-batch.
        if micro_batches and runner.budget.plain_capacity is not None:
            micro = replace(micro, checkpointing=True)
        tokens = forward(batch, micro, *rest)
        stats.write(micro, tokens.stats)
        values.write(micro, tokens.value)
        micro_batches.append(micro)
        return tokens

    def step(*_: object) -> float:
        gradient.update(take_gradient(learner))
        return 0.0

    vars(runner)["forward"], vars(learner.optimizer)["step"] = watched_forward, step
    learner.update(batch)
    old = learner.old_policy(batch)
    assert old is not None
    return FastPass(batch, terms, old, stats.values, values.values, micro_batches), gradient
