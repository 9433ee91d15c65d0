"""Checks that a new run can go on from the checkpoint that `branch_from` names."""

from dataclasses import dataclass
from pathlib import Path

from rollgrad.config import Config
from rollgrad.errors import UserError, brief
from rollgrad.storage.changes import Change
from rollgrad.storage.kept_steps import find_step
from rollgrad.storage.run_folder import RunFolder

# They say which tensors a checkpoint holds. Any other key may differ in a branch.
_FIXED = (
    *(f"model.{key}" for key in ("name", "tokenizer", "lora", "quantize", "train_vision")),
    *("update.optimizer", "objective.advantage.critic"),
)


@dataclass(frozen=True)
class Branch:
    folder: RunFolder  # of the other run
    step: int
    changes: list[Change]


def pending_branch(config: Config, folder: RunFolder) -> Branch | None:
    """None if the run is no branch, or has its first checkpoint already."""
    if config.branch_from is None or folder.checkpoint_step() or folder.model_step():
        return None
    try:
        kept = find_step(Path(config.branch_from), mesh=folder.mesh)
    except UserError as error:
        raise UserError(f"branch_from: {error}") from None
    parent, step = kept.folder, kept.step
    if step not in folder.mesh.on_rank_zero(parent.checkpoints.steps):
        raise UserError(f"branch_from: step {step} has no checkpoint. Set model.name={parent.model} in its place.")
    changes = parent.changes(config, step)
    for change in changes:
        has_critic = change.key == "objective.advantage.baseline" and "gae" in (change.before, change.after)
        if has_critic or change.is_under(*_FIXED):
            raise UserError(
                f"branch_from: {parent.path} has {change.key}={brief(change.before)}, and a branch takes over its "
                "weights and optimizer. Change that key back, or start from the weights alone: run `rollgrad export` "
                "with --dtype float32, and name the result in model.name."
            )
    parent.checkpoints.load(step)  # which checks it
    return Branch(parent, step, changes)
