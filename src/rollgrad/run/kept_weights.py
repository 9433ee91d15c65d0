"""Loads the policy of a step that a run has kept. A checkpoint has only the weights that train."""

import logging
from contextlib import ExitStack
from typing import Any

from pydantic import ValidationError

from rollgrad.config.saving import NOT_STORED
from rollgrad.config.schema import ModelConfig
from rollgrad.config.yaml_text import parse_yaml
from rollgrad.errors import UserError
from rollgrad.models import LanguageModel
from rollgrad.models.sharding.placement import Placement
from rollgrad.run.assembly import build_policy
from rollgrad.run.migration import current_names, may_adapt_experts
from rollgrad.storage.fingerprints import FROZEN
from rollgrad.storage.kept_steps import KeptStep
from rollgrad.storage.logs import CONFIG_FILE

log = logging.getLogger(__name__)


def stored_settings(kept: KeptStep) -> ModelConfig:
    """The run's `model` section. A model or tokenizer that was in no folder has a placeholder for its name."""
    kept.folder.settings()  # which refuses a missing or damaged file
    file = kept.folder.path / CONFIG_FILE
    try:
        return ModelConfig.model_validate(parse_yaml(file.read_text("utf-8"), str(file))["model"])
    except ValidationError:
        raise UserError(f"{file} is damaged in its section `model`. Restore it.") from None


def settings_for(kept: KeptStep) -> ModelConfig:
    """Those of a model that lacks only the step's trained weights: the run's model/, or else what it began with."""
    settings, folder = stored_settings(kept), kept.folder
    if folder.model_step() and folder.altered_weights() is None:
        return settings.model_copy(update={"name": str(folder.model), "tokenizer": None, "lora": None})
    if kept.step not in folder.mesh.on_rank_zero(folder.checkpoints.steps):
        raise UserError(f"{folder.altered_weights()} is not as it was saved, and step {kept.step} has no checkpoint.")
    for key, name in (("name", settings.name), ("tokenizer", settings.tokenizer or "")):
        if name.endswith(NOT_STORED):
            raise UserError(
                f"model.{key} of {folder.path} was passed from Python, and is in no folder. {_finish(kept)}"
            )
    if settings.lora and not may_adapt_experts(folder.checkpoints):
        return settings.model_copy(update={"lora": settings.lora.model_copy(update={"experts": False})})
    return settings


def load_step(
    kept: KeptStep, settings: ModelConfig, placement: Placement, resources: ExitStack, processor: Any = None
) -> LanguageModel:
    """`settings` are from `settings_for`. It reads a checkpoint of any number of ranks, into any."""
    folder, from_model = kept.folder, settings.name == str(kept.folder.model)
    saved = None if from_model and kept.step == folder.model_step() else folder.checkpoints.load(kept.step)
    policy = build_policy(settings, placement, 0, resources, processor)
    origin, inputs = policy.origin, folder.checkpoints.fingerprints()
    if origin.frozen_digest and inputs.get(FROZEN) not in (origin.frozen_digest, origin.text_digest, None):
        raise UserError(f"{origin.base} is not the base that {folder.path} was trained on. Put those weights back.")
    if saved is None:
        return policy
    renamed = current_names({"policy": policy.module})
    shards = {f"policy.{name}": shard for name, shard in policy.sharding.shards(policy.module).items()}

    def current_name(stored: str) -> str | None:
        if stored in shards:
            return stored
        return renamed(stored.replace("_orig_mod.", "")) if stored.startswith("policy.") else None

    names = set(filter(None, map(current_name, saved.weight_names())))
    if not names <= shards.keys():
        fix = "Use the last step" if from_model else _finish(kept).rstrip(".")
        raise UserError(f"The weights of step {kept.step} do not fit {settings.name}. {fix}.")
    if inputs.get("model.name") and not from_model and len(names) < len(shards):
        log.warning(
            f"The model was passed from Python, so its frozen weights are taken to be those of {settings.name}."
        )
    saved.read_into({"weights": {name: shards[name] for name in names}}, current_name)
    return policy


def _finish(kept: KeptStep) -> str:
    return f"Let its program write model/ first: run it again with steps={kept.folder.checkpoint_step()}."
