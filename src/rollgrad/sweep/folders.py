"""Gives each combination its folder under `out`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollgrad.config import Config
from rollgrad.config.saving import plain_data
from rollgrad.config.secrets import SECRET
from rollgrad.config.yaml_text import parse_yaml
from rollgrad.errors import UserError
from rollgrad.storage.run_folder import RunFolder
from rollgrad.sweep.names import named_keys
from rollgrad.sweep.plan import Combination, refuse_if_none_can_run


def place(combinations: Sequence[Combination], out: Path) -> list[Combination]:
    """A run that began under another name, when fewer or more keys had several values, keeps its folder."""
    if (out / "run.json").exists():
        raise UserError(f"out: {out} holds a single run. A sweep needs a folder of its own: set another out.")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"out: cannot make the folder {out}: {error.strerror}. Set another out.") from None
    spare, placed = _stored_configs(out, but={one.name for one in combinations}), []
    for one in combinations:
        if config := one.config:
            problem = _conflict(out / one.name, config)
            is_new = problem or not (out / one.name).exists()
            if is_new and (earlier := _same_run(one, config, out, spare)):
                del spare[earlier]
                one, problem = replace(one, name=earlier), ""
            config = config.model_copy(update={"out": str(out / one.name)})
            one = replace(one, config=None if problem else config, problem=problem)
        placed.append(one)
    refuse_if_none_can_run(placed)
    return placed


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


def _stored_configs(out: Path, but: set[str]) -> dict[str, Any]:
    stored = {}
    for file in sorted(out.glob("*/config.yaml")):
        if file.parent.name not in but:
            with suppress(ValueError, OSError):
                stored[file.parent.name] = parse_yaml(file.read_text("utf-8"), str(file))
    return stored


def _same_run(one: Combination, config: Config, out: Path, spare: Mapping[str, Any]) -> str | None:
    if any(SECRET in choice.label for choice in one.choices):  # no stored configuration tells its values apart
        return None
    wanted = plain_data(config)
    for name, stored in spare.items():
        # A resume lets some keys change, such as `steps`. In a sweep over them, they tell runs apart.
        keys = [*named_keys(name), *(choice.key for choice in one.choices)]
        if all(_at(stored, key) == _at(wanted, key) for key in keys) and not _conflict(out / name, config):
            return name
    return None


def _at(data: Any, key: str) -> Any:
    for part in key.split("."):
        data = data.get(part) if isinstance(data, dict) else None
    return data
