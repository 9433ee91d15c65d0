"""Checks that a configuration's sections fit each other and the command. It does not import torch."""

import math
import os
from collections.abc import Sequence
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path

from rollgrad.config import Config
from rollgrad.config.objective import TEACHER
from rollgrad.config.schema import PRODUCT_LIMITS
from rollgrad.config.sources import TRAIN, Source
from rollgrad.config.vllm import check_sampling
from rollgrad.errors import UserError
from rollgrad.fast_paths import check_switches


def check_for_training(config: Config, ranks: int | None = None) -> None:
    rollout, advantage = config.rollout, config.objective.advantage
    check_switches()
    _check_ranks(config, ranks)
    _check_loaded_models(config)
    _check_quantization(config)
    _check_vllm_sampling(config)
    if config.update.optimizer == "adamw_8bit":
        _check_bitsandbytes("update.optimizer=adamw_8bit")
    if config.sampling.temperature == 0:
        raise UserError(
            "sampling.temperature=0 is greedy, which has no policy gradient. Use a temperature above 0; for greedy "
            "evaluation set eval.sampling.temperature=0."
        )
    if config.update.value_lr is not None and not advantage.uses_critic:
        raise UserError("update.value_lr belongs to PPO. Set algorithm=ppo or remove it.")
    for name, limit in PRODUCT_LIMITS.items():
        if (product := math.prod(attrgetter(*name.split(" x "))(config))) > limit:
            raise UserError(f"{name} is {product:,}, and the limit is {limit:,}. Lower one of them.")
    _check_problems(config)
    _check_teacher(config)
    _check_sources(config)
    if config.checkpoint.best is not None and not config.evaluates:
        raise UserError("checkpoint.best is by a held-out metric, and the run has none. Set data.eval and rewards.")
    if rollout.engine == "replay":
        _check_rewards(config, config.held_out_sources if config.evaluates else [])
        return
    if config.data.train is None and not config.environment.plays:
        raise UserError("data.train is missing. Name a file of prompts, as in data.train=prompts.jsonl.")
    _check_rewards(config, config.training_sources + config.held_out_sources * config.has_held_out)
    if config.data.train is None and (keys := config.changed("passes") + ["rollout.curriculum"] * rollout.curriculum):
        raise UserError(
            f"{keys[0]} needs rows, and here the environment makes the problems. Set data.train, or remove it."
        )
    if config.eval.rewards and not config.has_held_out:
        raise UserError("eval.rewards needs data.eval, the prompts to evaluate on.")
    if config.eval.every is not None and not config.has_held_out:
        raise UserError("eval.every needs data.eval, the prompts to evaluate on.")
    completions = rollout.prompts
    if not config.objective.is_supervised:
        _check_groups(config)
        completions *= rollout.group_size
    if config.update.minibatches > completions:
        raise UserError(f"update.minibatches is more than the {completions} completions of a step. Lower it.")


def _check_groups(config: Config) -> None:
    rollout, advantage = config.rollout, config.objective.advantage
    if rollout.group_size == 1 and not (advantage.uses_critic or advantage.function is not None or config.distills):
        raise UserError(
            "rollout.group_size=1 leaves a completion nothing to be compared with, so every advantage would be 0. "
            "Use 2 or more, or algorithm=ppo."
        )
    if rollout.group_size == 1 and rollout.resample:
        raise UserError("rollout.resample would replace every group of one. Set it to 0, or raise rollout.group_size.")
    if rollout.group_size == 1 and rollout.curriculum:
        raise UserError("rollout.curriculum compares a prompt's completions. Raise rollout.group_size, or remove it.")
    if not config.learns_from_rewards and (keys := rollout.changed("resample", "curriculum")):
        raise UserError(f"rollout.{keys[0]} chooses prompts by their rewards, and this run has none. Remove it.")


def check_for_evaluation(config: Config) -> None:
    check_switches()
    _check_ranks(config)
    _check_loaded_models(config)
    _check_quantization(config)
    _check_vllm_sampling(config)
    _check_problems(config)
    if not config.has_held_out:
        raise UserError("data.eval is missing. Name a file of held-out prompts, as in data.eval=test.jsonl.")
    _check_teacher(config)
    _check_sources(config)
    _check_rewards(config, config.held_out_sources)


def checked_samples_file(name: str | os.PathLike[str] | None) -> Path | None:
    if name is None:
        return None
    path = Path(name)
    if path.is_dir() or (path.exists() and path.stat().st_size and not _holds_samples(path)):
        raise UserError(f"{path} holds something other than samples, which would be lost. Name another file.")
    return path


def _holds_samples(path: Path) -> bool:
    with path.open("rb") as file:
        first = file.readline(2**26)
    return first.startswith(b'{"row": ') and b'"success": ' in first


def _check_ranks(config: Config, ranks: int | None = None) -> None:
    ranks, each = ranks or int(os.environ.get("WORLD_SIZE", "1")), config.parallel.tensor * config.parallel.context
    if ranks % each:
        raise UserError(
            f"parallel.tensor x parallel.context is {each}, which does not divide the {ranks} running rank(s). Start "
            f"it as: torchrun --nproc-per-node {each} -m rollgrad ..., or change those keys."
        )


def _check_loaded_models(config: Config) -> None:
    models = {"model.name": config.model.name, "objective.advantage.critic": config.objective.advantage.critic}
    models |= {f"objective.anchors.{name}.model": anchor.model for name, anchor in config.objective.anchors.items()}
    for key, model in models.items():
        if hasattr(model, "parameters") and any(weight.is_meta for weight in model.parameters()):
            raise UserError(f"{key} has weights that are offloaded or on the meta device. Load it without device_map.")


def _check_quantization(config: Config) -> None:
    if config.model.quantize is None:
        return
    _check_bitsandbytes("model.quantize")
    if config.parallel.tensor > 1:
        raise UserError("model.quantize: 4-bit weights cannot be split. Set parallel.tensor=1.")
    if config.rollout.engine == "vllm":
        raise UserError(
            "model.quantize: a vLLM server would sample from other weights than the 4-bit ones that are trained on. "
            "Set rollout.engine=builtin, or remove model.quantize."
        )
    if config.rollout.precision:
        raise UserError("model.quantize: the sampler reads the 4-bit weights themselves. Remove rollout.precision.")


def _check_vllm_sampling(config: Config) -> None:
    for key, sampling in (("sampling", config.sampling), ("eval.sampling", config.eval.sampling)):
        if sampling and config.rollout.engine == "vllm":
            check_sampling(sampling.temperature, sampling.top_p, sampling.min_p, key)


def _check_bitsandbytes(key: str) -> None:
    if find_spec("bitsandbytes") is None:
        raise UserError(f"{key} needs bitsandbytes. Install it: pip install bitsandbytes")


def _check_problems(config: Config) -> None:
    if config.eval.problems is not None and config.data.eval is not None:
        raise UserError("eval.problems takes the place of data.eval. Remove one of them.")
    if config.eval.problems is not None and not config.environment.plays:
        raise UserError("eval.problems needs an environment or agent that makes problems. Use data.eval instead.")


def _check_teacher(config: Config) -> None:
    teacher = config.objective.anchors.get(TEACHER)
    if config.distills and (teacher is None or "model" not in teacher.model_fields_set):
        raise UserError(f"algorithm=distill needs a teacher. Name it: objective.anchors.{TEACHER}.model=NAME.")


def _check_sources(config: Config) -> None:
    environment = config.environment
    if config.objective.is_supervised and environment.plays:
        raise UserError("SFT trains on the data's demonstrations, and plays no episodes. Set environment=null.")
    # Episodes render their chats with the run's own keys.
    keys = ["chat_template_kwargs"] * environment.enabled + ["system_prompt", "chat"] * (
        environment.function is not None
    )
    for source in (*config.training_sources, *config.held_out_sources):
        if differing := [key for key in keys if getattr(source.data, key) != getattr(config.data, key)]:
            raise UserError(
                f"{source.key}.{differing[0]}: episodes have one format for all sources. Set data.{differing[0]} "
                "instead, or put it in the rows."
            )


def _check_rewards(config: Config, sources: Sequence[Source]) -> None:
    if config.environment.plays or config.distills or config.objective.is_supervised:
        return
    for source in (source for source in sources if not source.rewards):
        if source.name is None and (source.split == TRAIN or type(config.data.train) is not dict):
            raise UserError("rewards is empty. Name a function, as in rewards=[reward.py:score].")
        fix = "Set eval.rewards" if source.name is None else f"Set {source.key}.rewards, or `rewards` for all sources"
        raise UserError(f"{source.key} has no rewards. {fix}.")
