"""Builds the parts of a run from its configuration: the policy, the engines and the learner."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rollgrad.config import Config
from rollgrad.config.objective import TEACHER
from rollgrad.config.schema import ModelConfig
from rollgrad.config.sources import EVAL
from rollgrad.data import Mixture
from rollgrad.data.tokenization import longest_prompt
from rollgrad.engines import Engine
from rollgrad.engines.builtin import BuiltinEngine
from rollgrad.fast_paths import log_switches
from rollgrad.hardware import choose_device, choose_dtype, reuse_freed_memory
from rollgrad.head.sampling import Sampler
from rollgrad.learner import Learner
from rollgrad.learner.budget import choose_budget
from rollgrad.learner.critic import load_critic
from rollgrad.learner.forward import ModelRunner
from rollgrad.learner.loss import Loss
from rollgrad.learner.offload import OffloadedWeights
from rollgrad.learner.reference_models import AuxiliaryLoader, load_anchors
from rollgrad.models import LanguageModel
from rollgrad.models.policy import frozen_model, trainable_model
from rollgrad.models.sharding.placement import Placement
from rollgrad.models.vision.probe import with_images
from rollgrad.parallel import Mesh, init_mesh
from rollgrad.preflight.inputs import Inputs
from rollgrad.rollouts.client import EngineClient
from rollgrad.rollouts.collector import Collector
from rollgrad.rollouts.demonstrations import DemonstrationCollector
from rollgrad.rollouts.generator import RolloutGenerator, sampler_of
from rollgrad.rollouts.prompt_stream import Curriculum, PromptStream

_RESET_TOKENS = 4096  # a guess at what an environment may add to a prompt, for the length that a server is given


def build_mesh(config: Config) -> Mesh:
    mesh = init_mesh(choose_device(config.model.device), config.parallel.tensor, config.parallel.context)
    if not mesh.is_rank_zero:  # every rank would say the same
        logging.getLogger("rollgrad").setLevel(logging.ERROR)
    return mesh


def build_placement(config: Config) -> Placement:
    log_switches()
    device = choose_device(config.model.device)
    return Placement(build_mesh(config), device, choose_dtype(config.model.dtype, device))


def build_policy(
    settings: ModelConfig, placement: Placement, seed: int, resources: ExitStack, processor: Any = None
) -> LanguageModel:
    """The model to train. When `resources` close, it is left in dtypes that run without autocast."""
    module, origin = resources.enter_context(
        trainable_model(settings, placement.device, seed, sharded=placement.is_distributed)
    )
    policy = _place(module, settings, placement, settings.activation_checkpointing is True)
    return with_images(replace(policy, origin=origin), processor, "model.name")


@torch.inference_mode(False)  # the probe takes a gradient
def build_frozen_policy(settings: ModelConfig, placement: Placement, processor: Any = None) -> LanguageModel:
    """The model to evaluate."""
    policy = _place(frozen_model(settings, placement.device), settings, placement, False)
    return with_images(policy, processor, "model.name")


def _place(module: Any, settings: ModelConfig, placement: Placement, checkpointing: bool) -> LanguageModel:
    if placement.device.type == "cpu":
        reuse_freed_memory(sharded=placement.is_distributed)
    return placement.place(module, "model.name", owned=isinstance(settings.name, str), checkpointing=checkpointing)


def build_engine(
    config: Config,
    policy: LanguageModel,
    prompts: Mapping[str, Mixture],
    key: str,
    log_folder: Path | None = None,
) -> Engine:
    """The engine that `rollout.engine` names, to sample the data of `key`. A replay evaluates with the builtin one."""
    rollout = config.rollout
    if rollout.engine == "vllm":
        from rollgrad.engines.vllm import VllmEngine  # nothing else needs its HTTP client

        sampling = (config.sampling, config.eval_sampling)
        length = max(longest_prompt(part) for mixture in prompts.values() for part in mixture.parts.values())
        length += max(each.max_new_tokens for each in sampling)
        length += _RESET_TOKENS * config.environment.plays
        length = min(length, policy.context_length or length)
        samplers = [sampler_of(each) for each in sampling]
        return VllmEngine(
            policy,
            rollout.vllm,
            samplers,
            length,
            max_staleness=rollout.max_staleness,
            trust_remote_code=config.model.trust_remote_code,
            log_folder=log_folder,
            records_routing=config.objective.routing_replay,
        )
    # Evaluation scores the policy itself, and not a rounded copy.
    precision = None if key == EVAL else rollout.precision
    return BuiltinEngine(
        policy, precision, rollout.cache_bytes, records_routing=config.objective.routing_replay and key != EVAL
    )


def build_generators(
    inputs: Inputs,
    policy: LanguageModel,
    prompts: Mapping[str, Mixture],
    resources: ExitStack,
    log_folder: Path | None = None,
) -> dict[str, RolloutGenerator]:
    """One for the training prompts and one for the held-out ones, if they are sampled. They share a remote engine."""
    config, generators, client = inputs.config, {}, None
    prompts = {key: each for key, each in prompts.items() if inputs.rewards_by_source(key)}
    for key in prompts:
        if client is None or not client.engine.remote:
            engine, overlap = build_engine(config, policy, prompts, key, log_folder), config.rollout.max_staleness > 0
            client = resources.enter_context(closing(EngineClient(engine, policy.sharding.mesh, overlap=overlap)))
        rewards, sampling = inputs.rewards_by_source(key), inputs.sampling[key]
        generators[key] = RolloutGenerator(client, policy, inputs.tokenizer, rewards, inputs.episodes, sampling)
    return generators


def build_stream(config: Config, prompts: Mixture) -> PromptStream:
    weights = {source.name: source.weight for source in config.training_sources}
    has_curriculum = config.rollout.curriculum and config.learns_from_rewards
    return PromptStream(prompts, weights, config.seed, Curriculum(config.seed) if has_curriculum else None)


def build_collector(
    config: Config, prompts: Mixture, generator: RolloutGenerator | None
) -> Collector | DemonstrationCollector:
    """SFT has no generator."""
    if generator is None:
        return DemonstrationCollector(build_stream(config, prompts), config.rollout.prompts)
    return Collector(generator, build_stream(config, prompts), config.rollout, config.seed)


def build_runner(config: Config, policy: LanguageModel, placement: Placement, tokenizer: Any) -> ModelRunner:
    """For held-out losses without a learner. Of the reference models, it has only a teacher."""
    objective, loader = config.objective, AuxiliaryLoader(policy, placement, tokenizer, config.model.trust_remote_code)
    anchors = load_anchors(
        {TEACHER: objective.anchors[TEACHER]} if config.distills else {}, objective.views, loader, None
    )
    budget = choose_budget(config.update.micro_batch_tokens, False, [policy], [each.model for each in anchors], 0)
    sampler = sampler_of(config.sampling) if config.sampling.temperature else Sampler()
    return ModelRunner(policy, anchors, None, sampler, objective.views, budget, OffloadedWeights())


def build_learner(config: Config, loss: Loss, policy: LanguageModel, placement: Placement, tokenizer: Any) -> Learner:
    loader = AuxiliaryLoader(policy, placement, tokenizer, config.model.trust_remote_code)
    advantage = config.objective.advantage
    critic = load_critic(advantage.critic, loader) if advantage.uses_critic else None
    return Learner(
        policy,
        load_anchors(config.objective.anchors, config.objective.views, loader, critic.model if critic else None),
        critic,
        loss,
        config.update,
        sampler=sampler_of(config.sampling),
        max_new_tokens=config.sampling.max_new_tokens,
        steps=config.steps,
        seed=config.seed,
        auto_checkpointing=config.model.activation_checkpointing == "auto",
    )
