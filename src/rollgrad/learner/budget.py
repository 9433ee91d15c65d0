"""Sizes micro-batches to the free memory. All but `choose_budget` take plain numbers, as the memory estimate has."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from rollgrad.hardware import free_bytes
from rollgrad.learner.micro_batches import TokenBudget, choose_checkpointing, micro_batch_sizes, target_tokens
from rollgrad.models import LanguageModel
from rollgrad.records import Trajectory

# The probe measures activations in float32. Under autocast the norms' and the residual stream's stay so.
_BFLOAT16_SHARE = 2 / 3


@dataclass(frozen=True)
class ActivationMemory:
    """The bytes that a micro-batch may take, and those that it does."""

    free: int  # beside the weights, the gradients and the optimizer's state
    per_token: int
    per_token_checkpointed: int

    def capacity(self, checkpointing: bool) -> int:
        """How many tokens fit."""
        per_token = self.per_token_checkpointed if checkpointing else self.per_token
        # Half, for the backward pass's own temporaries; a power of two, so that a little more or less free memory
        # does not change the batches, and with them the rounding.
        return 1 << max(self.free // (2 * per_token), 64).bit_length() - 1


def token_budget(
    setting: int | Literal["auto"],
    checkpointing: bool | Literal["auto"],
    memory: ActivationMemory,
    device: torch.device,
    context_ranks: int = 1,
) -> TokenBudget:
    """The budget for these values of `update.micro_batch_tokens` and `model.activation_checkpointing`."""
    plain, checkpointed = (memory.capacity(each) * context_ranks for each in (False, True))
    plain_capacity = plain if checkpointing == "auto" else None
    if setting != "auto":
        return TokenBudget(setting, setting, plain_capacity=plain_capacity, is_fixed=True)
    limit = max(plain, checkpointed) if checkpointing == "auto" else checkpointed if checkpointing else plain
    target = target_tokens(device, memory.per_token_checkpointed if checkpointing is True else memory.per_token)
    return TokenBudget(limit, min(target * context_ranks, limit), plain_capacity=plain_capacity)


def largest_micro_batch(
    budget: TokenBudget, prompt_length: int, completion_length: int, group_size: int, prompts: int
) -> tuple[bool, int]:
    """For a step whose sequences all have these lengths: whether `auto` checkpoints, and a micro-batch's tokens."""
    completion = (0,) * completion_length
    groups = [[Trajectory(group, (group,) * prompt_length, completion)] * group_size for group in range(prompts)]
    trajectories = [trajectory for group in groups for trajectory in group]
    checkpointing, budget = choose_checkpointing(trajectories, range(len(trajectories)), budget)
    return checkpointing, max(micro_batch_sizes(trajectories, range(len(trajectories)), budget))


def checkpointed_bytes(activation_bytes: int, hidden_size: int, layers: int) -> int:
    """Of one token's activations, what checkpointing keeps: each layer's input, and the layer being recomputed."""
    return 4 * hidden_size * layers + 2 * activation_bytes // layers if layers else activation_bytes


def choose_budget(
    setting: int | Literal["auto"],
    auto_checkpointing: bool,
    trained: Sequence[LanguageModel],
    frozen: Sequence[LanguageModel],
    reserved: int,
) -> TokenBudget:
    """The same budget on all ranks. `trained` starts with the policy. `reserved` bytes are free now, but not later."""
    policy, mesh = trained[0], trained[0].sharding.mesh
    narrow = policy.device.type == "cuda" and policy.dtype == torch.bfloat16
    logits = 3 * sum(map(_logits_bytes, trained)) + sum(map(_logits_bytes, frozen))
    per_token = checkpointed = logits
    for model in trained:
        activations = max(int(model.profile.activation_bytes * (_BFLOAT16_SHARE if narrow else 1)), 1)
        per_token += activations
        checkpointed += checkpointed_bytes(activations, model.profile.hidden_size, len(model.layers))
    free = min(mesh.world.all_gather_object(free_bytes(policy.device) - reserved))
    can_switch = auto_checkpointing and any(model.layers for model in trained)
    checkpointing: bool | Literal["auto"] = policy.checkpointing or ("auto" if can_switch else False)
    memory = ActivationMemory(free, per_token, checkpointed)
    budget = token_budget(setting, checkpointing, memory, policy.device, mesh.context.size)
    lengths = [model.packable_length for model in (*trained, *frozen) if model.packable_length]
    shares_prompts = all(model.layout == "packed" for model in trained)
    return replace(budget.at_most(min([budget.limit, *lengths])), shares_prompts=shares_prompts)


def _logits_bytes(model: LanguageModel) -> int:
    return 4 * model.profile.vocab_size if model.head is None else 0
