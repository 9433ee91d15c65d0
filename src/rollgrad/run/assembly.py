"""Builds the policy, the engine and the learner that a configuration describes."""

from typing import Any

from rollgrad.batching import pack
from rollgrad.config import Config
from rollgrad.config.schema import ModelConfig, RolloutConfig
from rollgrad.engines.builtin import BuiltinEngine
from rollgrad.errors import UserError
from rollgrad.hardware import choose_device, choose_dtype, reuse_freed_memory
from rollgrad.learner import Learner
from rollgrad.learner.anchors import load_anchors
from rollgrad.learner.companions import load_companion
from rollgrad.learner.critic import Critic
from rollgrad.learner.loss import Loss
from rollgrad.models import LanguageModel, probe
from rollgrad.models.adapters import narrow_frozen_layers
from rollgrad.models.loading import load_policy, load_tokenizer
from rollgrad.run.sampling import sampler_of


def build_tokenizer(settings: ModelConfig) -> Any | None:
    if settings.tokenizer is None:
        return load_tokenizer(settings.name, "model.name", settings.trust_remote_code)
    tokenizer = load_tokenizer(settings.tokenizer, "model.tokenizer", settings.trust_remote_code)
    if tokenizer is None:
        raise UserError(f"model.tokenizer: {settings.tokenizer} holds no tokenizer. Name a model that has one.")
    return tokenizer


def build_policy(settings: ModelConfig, seed: int) -> LanguageModel:
    device = choose_device(settings.device)
    dtype = choose_dtype(settings.dtype, device)
    module = load_policy(settings, device, dtype, seed)
    if device.type == "cpu":
        reuse_freed_memory()
    policy = probe(module, dtype, pack, key="model.name", checkpointing=settings.activation_checkpointing)
    if isinstance(settings.name, str):  # a model that the user handed in keeps its frozen weights as they are
        narrow_frozen_layers(module, dtype)
    return policy


def build_engine(policy: LanguageModel, settings: RolloutConfig) -> BuiltinEngine:
    return BuiltinEngine(
        policy, settings.precision, None if settings.cache_gb is None else int(settings.cache_gb * 2**30)
    )


def build_learner(config: Config, loss: Loss, policy: LanguageModel, tokenizer: Any) -> Learner:
    trust, advantage = config.model.trust_remote_code, config.objective.advantage
    anchors = load_anchors(config.objective.anchors, policy, tokenizer, trust)
    trunk = None
    if advantage.critic is policy.module:
        raise UserError("objective.advantage.critic is the policy itself. Leave it out for a value head on the policy.")
    if advantage.critic is not None:
        trunk = load_companion(advantage.critic, "objective.advantage.critic", policy, tokenizer, trust, trainable=True)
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
