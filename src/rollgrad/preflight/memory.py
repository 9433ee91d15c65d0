"""Estimates a run's peak memory on each rank, from the sizes of its models and its sequences."""

from dataclasses import dataclass

import torch

from rollgrad.config import Config
from rollgrad.learner.budget import useful_rows
from rollgrad.models.spec import ModelSpec, model_spec

_SLACK = 1.25  # on the activations, for the backward pass's own temporaries
_HEAD_BYTES = 100 * 2**20  # `token_stats` needs about this much at any size
_MOST_ROWS = {"cpu": 128, "cuda": 512}  # in the builtin engine's batch


@dataclass(frozen=True)
class Memory:
    """Bytes that are yet to be taken, by what they are for. Sampling and learning take turns."""

    lasting: dict[str, int]
    sampling: dict[str, int]
    learning: dict[str, int]
    least: int  # the peak with one sequence at a time, to which the batches shrink by themselves

    @property
    def parts(self) -> dict[str, int]:
        """Of the peak."""
        larger = max(self.sampling, self.learning, key=lambda parts: sum(parts.values()))
        return {name: size for name, size in (self.lasting | larger).items() if size}

    @property
    def peak(self) -> int:
        return sum(self.parts.values())


def estimate(
    config: Config, policy: ModelSpec, longest_prompt: int, device: torch.device, dtype: torch.dtype, ranks: int
) -> Memory:
    trust, advantage = config.model.trust_remote_code, config.objective.advantage
    critic = None if advantage.critic is None else model_spec(advantage.critic, "objective.advantage.critic", trust)
    trained = policy.trained + (critic.weights if critic else 0)
    judges = [reward.model for reward in (*config.rewards, *config.eval.rewards) if isinstance(reward.model, str)]

    def frozen_bytes(model: ModelSpec, trained: int = 0) -> int:
        wide = model.weights if ranks > 1 else min(model.embeddings + trained, model.weights)
        return 4 * wide + dtype.itemsize * (model.weights - wide)

    anchors: dict[object, int] = {}
    for name, anchor in config.objective.anchors.items():
        if anchor.model not in ("initial", "base"):
            other = model_spec(anchor.model, f"objective.anchors.{name}.model", trust)
            anchors[anchor.model] = 0 if other.loaded else frozen_bytes(other)
        elif policy.trained == policy.weights or ranks > 1:
            anchors[anchor.model] = frozen_bytes(policy)
        else:
            anchors[anchor.model] = 4 * policy.trained
    weights = 4 * policy.weights if policy.trained == policy.weights else frozen_bytes(policy, policy.trained)
    lasting = {
        "weights": (weights * (not policy.loaded) + (4 * critic.weights if critic else 0)) // ranks,
        "optimizer": 8 * trained * (config.update.optimizer == "adamw") // ranks,
        "anchors": sum(anchors.values()) // ranks,
        "reward models": sum(4 * model_spec(name, "rewards", trust, classifier=True).weights for name in judges),
    }

    tensor, new_tokens = config.parallel.tensor, config.sampling.max_new_tokens
    longest, rollout = longest_prompt + new_tokens, config.rollout
    row_bytes = sum(
        _row_bytes(model, dtype, config.model.activation_checkpointing) for model in (policy, critic) if model
    )
    setting, most = (
        config.update.micro_batch_tokens,
        rollout.prompts * (longest_prompt + rollout.group_size * new_tokens),
    )
    rows = max(min(useful_rows(device, row_bytes) if setting == "auto" else setting, most), longest)
    row_bytes //= tensor * config.parallel.context
    learning = {
        "gradients": 4 * trained // ranks,
        "weights in bfloat16": 2 * policy.trained * (dtype != torch.float32) // ranks,
        "activations": int(_SLACK * rows * row_bytes) + _HEAD_BYTES,
    }

    token_bytes = policy.layers * policy.kv_elements * dtype.itemsize // tensor
    sequences = min(rollout.prompts * rollout.group_size * tensor // ranks + 1, _MOST_ROWS[device.type])
    cache = token_bytes * (sequences * new_tokens + min(sequences, rollout.prompts) * longest_prompt)
    copies = device.type == "cpu" or dtype != torch.float32 or rollout.precision or policy.trained < policy.weights
    sampling = {
        "the sampler's weights": policy.weights * (dtype.itemsize * bool(copies) + 4 * (ranks > tensor)) // tensor,
        "KV cache": min(cache, int(rollout.cache_gb * 2**30)) if rollout.cache_gb else cache,
    }
    if rollout.engine != "builtin":
        sampling = {}
    to_learn = sum(learning.values()) - int(_SLACK * (rows - longest) * row_bytes)
    to_sample = sampling["the sampler's weights"] + token_bytes * longest if sampling else 0
    return Memory(lasting, sampling, learning, sum(lasting.values()) + max(to_learn, to_sample))


def _row_bytes(model: ModelSpec, dtype: torch.dtype, checkpointing: bool) -> int:
    """What the backward pass keeps of a token: two norms' inputs, and the inputs of attention and of each product."""
    layer = 4 * 2 * model.hidden + dtype.itemsize * (4 * model.hidden + model.kv_elements + 3 * model.intermediate)
    return max(4 * model.hidden * model.layers + 2 * layer if checkpointing else layer * model.layers, 1)
