"""Gives each combination its folder under `out`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollgrad.config import Config
from rollgrad.config.saving import SECRET, plain_data
from rollgrad.config.yaml_text import parse_yaml
from rollgrad.errors import UserError
from rollgrad.storage.logs import CONFIG_FILE, RUN_FILE
from rollgrad.storage.run_folder import RunFolder
from rollgrad.sweep.plan import Combination, named_keys, refuse_if_none_can_run


def assign_folders(combinations: Sequence[Combination], out: Path) -> list[Combination]:
    """Sets each run's `out`. A run that began under another name, in a sweep over other keys, keeps its folder."""
    if (out / RUN_FILE).exists():
        raise UserError(f"out: {out} holds a single run. A sweep needs a folder of its own: set another out.")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"out: cannot make the folder {out}: {error.strerror}. Set another out.") from None
    unclaimed, assigned = _stored_configs(out, exclude={run.name for run in combinations}), []
    for run in combinations:
        if config := run.config:
            problem = _conflict(out / run.name, config)
            is_new = problem or not (out / run.name).exists()
            if is_new and (earlier := _same_run(run, config, out, unclaimed)):
                del unclaimed[earlier]
                run, problem = replace(run, name=earlier), ""
            config = config.model_copy(update={"out": str(out / run.name)})
            run = replace(run, config=None if problem else config, problem=problem)
        assigned.append(run)
    refuse_if_none_can_run(assigned)
    return assigned


def is_finished(config: Config) -> bool:
    with suppress(UserError):
        return RunFolder(Path(config.out)).finished_step() == config.steps
    return False


def _conflict(folder: Path, config: Config) -> str:
    try:
        RunFolder(folder).check(config)
    except (UserError, OSError) as error:
        return str(error)
    return ""


def _stored_configs(out: Path, exclude: set[str]) -> dict[str, Any]:
    stored = {}
    for file in sorted(out.glob(f"*/{CONFIG_FILE}")):
        if file.parent.name not in exclude:
            with suppress(ValueError, OSError):
                stored[file.parent.name] = parse_yaml(file.read_text("utf-8"), str(file))
    return stored


def _same_run(run: Combination, config: Config, out: Path, unclaimed: Mapping[str, Any]) -> str | None:
    if any(SECRET in choice.label for choice in run.choices):  # no stored configuration tells its values apart
        return None
    wanted = plain_data(config)
    for name, stored in unclaimed.items():
        # A resume lets some keys change, such as `steps`. In a sweep over them, they tell runs apart.
        keys = [*named_keys(name), *(choice.key for choice in run.choices)]
        if all(_lookup(stored, key) == _lookup(wanted, key) for key in keys) and not _conflict(out / name, config):
            return name
    return None


def _lookup(data: Any, key: str) -> Any:
    for part in key.split("."):
        data = data.get(part) if isinstance(data, dict) else None
    return data
