"""Decides where a run goes on from, restores the trainer to it, and says what is not as it was."""

import logging
from dataclasses import replace

from rollgrad.config import Config
from rollgrad.config.sources import TRAIN
from rollgrad.errors import UserError
from rollgrad.run.trainer import Trainer
from rollgrad.storage.changes import CODE, Change
from rollgrad.storage.checkpoints import INITIAL, DamagedCheckpoint, SavedCheckpoint
from rollgrad.storage.logs import METRICS
from rollgrad.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


def on_saved_model(config: Config, folder: RunFolder) -> Config | None:
    """For a run that has trained all its steps and has their weights in model/ alone: the config that loads them."""
    if isinstance(config.model.name, str) and folder.checkpoint_step() < folder.model_step() == folder.last_step(
        config
    ):
        model = config.model.model_copy(update={"name": str(folder.model), "lora": None})
        return config.model_copy(update={"model": model})
    return None


def resume(trainer: Trainer, config: Config, folder: RunFolder, *, from_model: bool) -> bool:
    """Brings the trainer and the folder to the newest sound checkpoint. Returns False if the run has finished.

    With `from_model`, the trainer was built from `on_saved_model`. Nothing is written until all has been checked.
    """
    if (reached := max(folder.checkpoint_step(), folder.model_step())) > config.steps:
        raise UserError(f"{folder.path} is already at step {reached}. Raise steps, or set another out.")
    saved, damaged = (None, {}) if from_model else _newest_sound_checkpoint(folder)
    last_step = folder.last_step(config)
    step = last_step if from_model else saved.step if saved else 0
    if folder.model_step() > step and (not step or folder.settings()["checkpoint.every"] is None):
        raise UserError(f"{folder.path} holds a trained model with no checkpoint to go on from. {_fork(folder)}")
    changes = folder.changes(config, step)
    is_branch = 0 < step == folder.branch_step()
    if saved:
        trainer.restore(_without_stale_parts(saved, changes, config), is_branch=is_branch)
    logged = [row["step"] for row in folder.rows(METRICS)]
    if (last := max(logged, default=0)) < step:
        log.warning("%s has lost its lines from step %d to %d.", folder.path / METRICS, last + 1, step)
    has_finished = step == last_step == folder.finished_step()
    if (has_finished or from_model) and (file := folder.altered_weights()):
        fix = "" if from_model else f" Move {folder.model} away, and the same command saves it again."
        log.warning("%s is not as it was saved, so it may be damaged.%s", file, fix)
    if has_finished:
        extend = "raise steps" if step == config.steps else "remove the callback that ended it"
        edits = "".join(f" Since they were made, {change}." for change in changes if change.affects_training)
        log.warning(
            "Nothing was trained: %s has finished, and these are its earlier results.%s Set another out to train "
            "anew%s.",
            *(folder.path, edits, "" if from_model else f", or {extend} to extend it"),
        )
        return False

    for damaged_step, error in damaged.items():
        aside = folder.checkpoints.set_aside(damaged_step)
        log.warning("%s It is now called %s, and the run goes on from step %d.", error, aside.name, step)
    if step:
        log.info("Resuming from step %d.", step)
    elif logged:
        log.warning("%s has no checkpoint, so its %d steps are trained again from the start.", folder.path, len(logged))
    if is_branch and changes:
        keys = dict.fromkeys(".".join(change.key.partition("[")[0].split(".")[:2]) for change in changes)
        log.warning("The branch goes on from step %d, with changes to %s.", step, ", ".join(keys))
    for change in () if is_branch else changes:
        level = logging.WARNING if change.affects_training else logging.INFO
        log.log(level, "The run goes on from step %d, and %s.", step, change)
    if saved and config.update.schedule != "constant" and saved.metadata["steps"] != config.steps:
        log.warning(
            "The %s schedule decayed over %d steps and now decays over %d, so the learning rate jumps.",
            *(config.update.schedule, saved.metadata["steps"], config.steps),
        )
    if saved and INITIAL not in saved.kinds and not isinstance(config.model.name, str) and _has_initial(trainer):
        log.warning("The checkpoint lacks the weights of step 0, so the anchor is the model as it was passed in now.")
    folder.begin(config, step, changes)
    return True


def _newest_sound_checkpoint(folder: RunFolder) -> tuple[SavedCheckpoint | None, dict[int, DamagedCheckpoint]]:
    """Also the damaged ones after it, by step. To start again from nothing is left to the user."""
    damaged: dict[int, DamagedCheckpoint] = {}
    for step in reversed(folder.mesh.on_rank_zero(folder.checkpoints.steps)):
        try:
            return folder.checkpoints.load(step), damaged
        except DamagedCheckpoint as error:
            damaged[step] = error
    if damaged:
        start_again = f"Move {folder.checkpoints.folder} away to train again from the start."
        fix = _fork(folder) if folder.model_step() else start_again
        raise UserError(f"{' '.join(map(str, damaged.values()))} There is no checkpoint before that. {fix}")
    return None, {}


def _fork(folder: RunFolder) -> str:
    return f"To train on from its weights, set another out and model.name={folder.model}."


def _has_initial(trainer: Trainer) -> bool:
    sources = [anchor.model for anchor in trainer.config.objective.anchors.values()]
    return any(source == "initial" or source is trainer.config.model.name for source in sources)


def _without_stale_parts(saved: SavedCheckpoint, changes: list[Change], config: Config) -> SavedCheckpoint:
    """Leaves out the state that would keep an old setting in force."""

    def changed(*keys: str) -> bool:
        return any(change.affects_training and change.is_under(*keys) for change in changes)

    metadata = dict(saved.metadata)
    coefs = metadata["learner"]["coefs"]  # as a KL target has adapted them
    coefs = {name: coef for name, coef in coefs.items() if not changed(f"objective.anchors.{name}.coef")}
    metadata["learner"] = metadata["learner"] | {"coefs": coefs}
    ahead = metadata["collector"] and metadata["collector"]["ahead"]  # rollouts that were sampled for later steps
    if ahead and changed(
        "sampling", "rollout", "environment", f"{CODE}environment", "data", "seed", "objective.surrogate"
    ):
        metadata["collector"] = metadata["collector"] | {"position": ahead[0]["position"], "ahead": []}
    if changed("data.too_long") or (config.data.too_long == "drop" and changed("sampling.max_new_tokens")):
        log.warning("Other prompts may now be dropped as too long, so %s is not compared with what it was.", TRAIN)
        metadata["inputs"] = {key: None if key.startswith(TRAIN) else x for key, x in metadata["inputs"].items()}
        metadata["collector"] = metadata["collector"] and metadata["collector"] | {"curriculum": None}
    return replace(saved, metadata=metadata)
