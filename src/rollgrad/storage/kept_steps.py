"""Finds the step of a run that a user names, among those whose weights are still on disk."""

import re
from dataclasses import dataclass
from pathlib import Path

from rollgrad.errors import UserError, brief
from rollgrad.parallel import Mesh
from rollgrad.storage.logs import RUN_FILE
from rollgrad.storage.run_folder import RunFolder


@dataclass(frozen=True)
class KeptStep:
    """Its weights are in a checkpoint, in model/, or in both."""

    folder: RunFolder
    step: int


def find_step(path: Path, step: int | str | None = None, mesh: Mesh | None = None) -> KeptStep:
    """`path` is a run's folder or one of its checkpoints. `step` is a number, `best`, or `last`, as None is."""
    run = path
    if path.parent.name == "checkpoints" and not (path / RUN_FILE).exists():
        if step is not None:
            raise UserError(f"{path} is one step already. Name its run, {path.parent.parent}, or remove the step.")
        run, step = path.parent.parent, path.name.removeprefix("step-")
    if not (run / RUN_FILE).is_file():
        hint = f" Did you mean {run.parent}?" if (run.parent / RUN_FILE).is_file() else ""
        raise UserError(f"{run} holds no run. Name the `out` of one, or a checkpoint inside it.{hint}")
    folder = RunFolder(run, mesh)
    kept = sorted({*folder.mesh.on_rank_zero(folder.checkpoints.steps), folder.model_step()} - {0})
    if not kept:
        raise UserError(f"{run} has no checkpoint or model yet. Train it further.")
    if step == "best":
        return KeptStep(folder, _best_step(folder))
    if step not in (None, "last") and not re.fullmatch(r"\d{1,18}", str(step)):
        raise UserError(f"{brief(step)} is no step. Give a number, best or last.")
    if (number := kept[-1] if step in (None, "last") else int(str(step))) not in kept:
        raise UserError(f"{run} has not kept step {number}. Choose from: {', '.join(map(str, kept))}.")
    return KeptStep(folder, number)


def _best_step(folder: RunFolder) -> int:
    if (metric := folder.settings()["checkpoint.best"]) is None:
        raise UserError(
            f"{folder.path} was trained without checkpoint.best. To choose among the steps that it has kept, set that "
            "key in its config.yaml to a held-out metric, such as pass@1."
        )
    if not (steps := folder.best_steps(str(metric), also=folder.model_step())):
        raise UserError(f"{folder.path} has kept no step with a held-out {metric}. Give the step's number.")
    return steps[0]
