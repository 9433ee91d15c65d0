"""What a configuration will do, in plain words, before any weight is loaded."""

import logging
from collections.abc import Sequence

import torch

from rollgrad.config import Config
from rollgrad.hardware import free_bytes
from rollgrad.models.spec import ModelSpec
from rollgrad.preflight.memory import Memory, estimate
from rollgrad.records import Prompt

log = logging.getLogger(__name__)

_SAMPLED = 256  # evenly spaced prompts whose lengths stand for all


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def describe_step(config: Config) -> str:
    rollout, update = config.rollout, config.update
    updates = counted(update.minibatches * update.epochs, "update")
    if update.minibatches > 1 or update.epochs > 1:
        batches = "" if update.minibatches == 1 else f" of {update.minibatches:,} mini-batches"
        updates += f" ({counted(update.epochs, 'epoch')}{batches})"
    if rollout.engine == "replay":
        return f"Each step reads its completions from {rollout.path}, and makes {updates}."
    return (
        f"Each step draws {counted(rollout.prompts, 'prompt')} x {rollout.group_size:,} = "
        f"{counted(rollout.prompts * rollout.group_size, 'completion')} of up to "
        f"{counted(config.sampling.max_new_tokens, 'token')}, and makes {updates}."
    )


def prompt_lengths(prompts: Sequence[Prompt]) -> list[int]:
    return [len(prompts[index].ids) for index in range(0, len(prompts), -(-len(prompts) // _SAMPLED))]


def plan_memory(
    config: Config,
    policy: ModelSpec,
    prompts: Sequence[Prompt] | None,
    device: torch.device,
    dtype: torch.dtype,
    ranks: int,
) -> Memory:
    """It warns if even one sequence at a time will not fit."""
    memory = estimate(config, policy, max(prompt_lengths(prompts)) if prompts else 0, device, dtype, ranks)
    if memory.least > (free := free_bytes(device)):
        log.warning(
            f"This run needs at least {gigabytes(memory.least)}{' on each rank' * (ranks > 1)}, and {gigabytes(free)} "
            "is free. Use model.lora={}, model.activation_checkpointing=true, a lower sampling.max_new_tokens, fewer "
            "anchors, or more ranks."
        )
    return memory


def gigabytes(size: int) -> str:
    return f"{size / 2**30:,.1f} GB" if size >= 2**30 else f"{size / 2**20:,.{int(size < 10 * 2**20)}f} MB"
