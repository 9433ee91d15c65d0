"""Estimates a run's peak memory on each rank, from the sizes of its models and its sequences."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rollgrad.config import Config
from rollgrad.engines.builtin.scheduler import MAX_SEQUENCES
from rollgrad.errors import UserError, first_line
from rollgrad.hardware import free_bytes
from rollgrad.learner.micro_batches import target_tokens
from rollgrad.models.spec import ModelSpec, model_spec
from rollgrad.records import Prompt

log = logging.getLogger(__name__)

_SLACK = 1.25  # on the activations, for the backward pass's own temporaries
HEAD_BYTES = 100 * 2**20  # `token_stats` needs about this much at any size
_SAMPLED = 256  # evenly spaced prompts whose lengths stand for all


@dataclass(frozen=True)
class MemoryEstimate:
    """The bytes that a run has yet to allocate, by purpose. Sampling and learning never hold theirs at once."""

    persistent: dict[str, int]
    sampling: dict[str, int]
    learning: dict[str, int]
    minimum: int  # the peak with one sequence at a time, to which the batches shrink by themselves

    @property
    def parts(self) -> dict[str, int]:
        """What makes up the peak."""
        larger = max(self.sampling, self.learning, key=lambda parts: sum(parts.values()))
        return {name: size for name, size in (self.persistent | larger).items() if size}

    @property
    def peak(self) -> int:
        return sum(self.parts.values())


def check_memory(
    config: Config,
    policy: ModelSpec,
    prompts: Sequence[Prompt] | None,
    device: torch.device,
    dtype: torch.dtype,
    ranks: int,
) -> MemoryEstimate | None:
    """The estimate for these prompts, if one can be made. It warns if even one sequence at a time will not fit."""
    longest = max(prompt_lengths(prompts)) if prompts else 0
    try:
        memory = estimate(config, policy, longest, device, dtype, ranks)
    except UserError:  # a reference, critic or reward model that will not load either
        raise
    except Exception as error:  # it reads the configs of any models, and the run does not depend on it
        log.info("The memory cannot be estimated: %s", first_line(error))
        return None
    if not policy.weights:
        return None
    if memory.minimum > (free := free_bytes(device)):
        log.warning(
            f"This run needs at least {gigabytes(memory.minimum)}{' on each rank' * (ranks > 1)}, and "
            f"{gigabytes(free)} is free. Use model.lora={{}}, model.activation_checkpointing=true, a lower "
            "sampling.max_new_tokens, fewer anchors, or more ranks."
        )
    return memory


def estimate(
    config: Config, policy: ModelSpec, longest_prompt: int, device: torch.device, dtype: torch.dtype, ranks: int
) -> MemoryEstimate:
    trust, advantage = config.model.trust_remote_code, config.objective.advantage
    critic = None if advantage.critic is None else model_spec(advantage.critic, "objective.advantage.critic", trust)
    trained = policy.trained + (critic.weights if critic else 0)
    classifiers = [reward.model for reward in (*config.rewards, *config.eval.rewards) if isinstance(reward.model, str)]

    def frozen_bytes(model: ModelSpec, trained: int = 0) -> int:
        in_float32 = model.weights if ranks > 1 else min(model.embeddings + trained, model.weights)
        return 4 * in_float32 + dtype.itemsize * (model.weights - in_float32)

    anchors: dict[object, int] = {}
    for name, anchor in config.objective.anchors.items():
        if anchor.model not in ("initial", "base") and (
            isinstance(anchor.model, str) or anchor.model is not config.model.name
        ):
            other = model_spec(anchor.model, f"objective.anchors.{name}.model", trust)
            anchors[anchor.model] = 0 if other.loaded else frozen_bytes(other)
        elif policy.trained == policy.weights or ranks > 1:
            anchors[anchor.model] = frozen_bytes(policy)
        else:
            anchors[anchor.model] = 4 * policy.trained
    weights = 4 * policy.weights if policy.trained == policy.weights else frozen_bytes(policy, policy.trained)
    persistent = {
        "weights": (weights * (not policy.loaded) + (4 * critic.weights if critic else 0)) // ranks,
        "optimizer": 8 * trained * (config.update.optimizer == "adamw") // ranks,
        "anchors": sum(anchors.values()) // ranks,
        "reward models": sum(4 * model_spec(name, "rewards", trust, classifier=True).weights for name in classifiers),
    }

    tensor, new_tokens = config.parallel.tensor, config.sampling.max_new_tokens
    longest, rollout = longest_prompt + new_tokens, config.rollout
    token_bytes = sum(
        _token_bytes(model, dtype, config.model.activation_checkpointing is True) for model in (policy, critic) if model
    )
    setting, step_tokens = (
        config.update.micro_batch_tokens,
        rollout.prompts * (longest_prompt + rollout.group_size * new_tokens),
    )
    tokens = max(min(target_tokens(device, token_bytes) if setting == "auto" else setting, step_tokens), longest)
    token_bytes //= tensor * config.parallel.context
    learning = {
        "gradients": 4 * trained // ranks,
        "weights in bfloat16": 2 * policy.trained * (dtype != torch.float32) // ranks,
        "activations": int(_SLACK * tokens * token_bytes) + HEAD_BYTES,
    }

    kv_bytes = policy.layers * policy.kv_elements * dtype.itemsize // tensor
    sequences = min(rollout.prompts * rollout.group_size * tensor // ranks + 1, MAX_SEQUENCES[device.type])
    cache = kv_bytes * (sequences * new_tokens + min(sequences, rollout.prompts) * longest_prompt)
    copies = device.type == "cpu" or dtype != torch.float32 or rollout.precision or policy.trained < policy.weights
    sampling = {
        "the sampler's weights": policy.weights * (dtype.itemsize * bool(copies) + 4 * (ranks > tensor)) // tensor,
        "KV cache": min(cache, int(rollout.cache_gb * 2**30)) if rollout.cache_gb else cache,
    }
    if rollout.engine != "builtin":
        sampling = {}
    to_learn = sum(learning.values()) - int(_SLACK * (tokens - longest) * token_bytes)
    to_sample = sampling["the sampler's weights"] + kv_bytes * longest if sampling else 0
    return MemoryEstimate(persistent, sampling, learning, sum(persistent.values()) + max(to_learn, to_sample))


def prompt_lengths(prompts: Sequence[Prompt]) -> list[int]:
    return [len(prompts[index].ids) for index in range(0, len(prompts), -(-len(prompts) // _SAMPLED))]


def gigabytes(size: int) -> str:
    return f"{size / 2**30:,.1f} GB" if size >= 2**30 else f"{size / 2**20:,.{int(size < 10 * 2**20)}f} MB"


def _token_bytes(model: ModelSpec, dtype: torch.dtype, checkpointing: bool) -> int:
    """The activations saved for one token: two norms' inputs, and the inputs of attention and of each matmul."""
    layer = 4 * 2 * model.hidden + dtype.itemsize * (4 * model.hidden + model.kv_elements + 3 * model.intermediate)
    return max(4 * model.hidden * model.layers + 2 * layer if checkpointing else layer * model.layers, 1)
