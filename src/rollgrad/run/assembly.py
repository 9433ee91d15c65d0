"""Builds the policy, the samplers and the learner that a configuration describes."""

import logging
from collections.abc import Sequence
from typing import Any

from rollgrad.config import Config
from rollgrad.config.schema import ModelConfig
from rollgrad.errors import UserError
from rollgrad.hardware import choose_device, choose_dtype, reuse_freed_memory
from rollgrad.learner import Learner
from rollgrad.learner.companions import Companions
from rollgrad.learner.critic import Critic
from rollgrad.learner.loss import Loss
from rollgrad.learner.reference_models import load_anchors
from rollgrad.models import LanguageModel
from rollgrad.models.loading import load_policy, load_tokenizer
from rollgrad.models.lora import narrow_frozen_layers
from rollgrad.models.sharding.placement import Placement
from rollgrad.parallel import Mesh, init_mesh
from rollgrad.records import Prompt
from rollgrad.rollouts.client import Builtin, Engine, Vllm, sampler_of

_RESET_TOKENS = 4096  # a guess at what an environment may add to a prompt, for the length that a server is given


def build_mesh(config: Config) -> Mesh:
    mesh = init_mesh(choose_device(config.model.device), config.parallel.tensor, config.parallel.context)
    if not mesh.is_rank_zero:  # every rank would say the same
        logging.getLogger("rollgrad").setLevel(logging.ERROR)
    return mesh


def build_placement(config: Config) -> Placement:
    device = choose_device(config.model.device)
    return Placement(build_mesh(config), device, choose_dtype(config.model.dtype, device))


def build_tokenizer(settings: ModelConfig) -> Any | None:
    if settings.tokenizer is None:
        return load_tokenizer(settings.name, "model.name", settings.trust_remote_code)
    tokenizer = load_tokenizer(settings.tokenizer, "model.tokenizer", settings.trust_remote_code)
    if tokenizer is None:
        raise UserError(f"model.tokenizer: {settings.tokenizer} holds no tokenizer. Name a model that has one.")
    return tokenizer


def build_policy(settings: ModelConfig, placement: Placement, seed: int) -> LanguageModel:
    module = load_policy(settings, placement.dtype, seed, mapped=placement.spread)
    if placement.device.type == "cpu":
        reuse_freed_memory()
    policy = placement.place(module, "model.name", checkpointing=settings.activation_checkpointing)
    # A model that the user handed in keeps its frozen weights as they are, and FSDP takes one dtype.
    if isinstance(settings.name, str) and policy.sharding.skeleton is None:
        narrow_frozen_layers(module, placement.dtype)
    return policy


def build_engines(config: Config, policy: LanguageModel, prompts: Sequence[Sequence[Prompt]]) -> tuple[Engine, Engine]:
    """The one for rollouts, and the one for evaluation, which scores the policy itself and not a rounded copy."""
    rollout = config.rollout
    if rollout.engine != "vllm":
        return Builtin(policy, rollout.precision, rollout.cache_gb), Builtin(policy, None, rollout.cache_gb)
    new_tokens = max(config.sampling.max_new_tokens, config.eval_sampling.max_new_tokens)
    longest = new_tokens + max(len(prompt.ids) for some in prompts for prompt in some)
    longest += _RESET_TOKENS * (config.environment.function is not None)
    engine = Vllm(policy, config, min(longest, policy.context_length or longest))
    return engine, engine


def build_learner(config: Config, loss: Loss, policy: LanguageModel, placement: Placement, tokenizer: Any) -> Learner:
    companions, advantage = (
        Companions(policy, placement, tokenizer, config.model.trust_remote_code),
        config.objective.advantage,
    )
    anchors = load_anchors(config.objective.anchors, companions)
    if advantage.critic is policy.module:
        raise UserError("objective.advantage.critic is the policy itself. Leave it out for a value head on the policy.")
    trunk = (
        None
        if advantage.critic is None
        else companions.load(advantage.critic, "objective.advantage.critic", trainable=True)
    )
    return Learner(
        policy,
        anchors,
        Critic(policy, trunk) if advantage.baseline == "gae" else None,
        loss,
        config.update,
        sampler=sampler_of(config.sampling),
        max_new_tokens=config.sampling.max_new_tokens,
        steps=config.steps,
        seed=config.seed,
    )
