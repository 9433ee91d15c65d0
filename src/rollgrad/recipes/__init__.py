"""The built-in recipes, and how a command's CONFIG and overrides become one configuration."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollgrad.config import Config, RawConfig, parse_keywords, read_config_file, resolve
from rollgrad.config.derived import cancelled_preset, without_derived
from rollgrad.config.unused_keys import unused_keys
from rollgrad.errors import UserError, did_you_mean
from rollgrad.storage.logs import CONFIG_FILE, RUN_FILE, names_checkpoint

log = logging.getLogger(__name__)

Source = str | os.PathLike[str] | Mapping[str, Any] | None

RECIPES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def configure(source: Source, overrides: Sequence[RawConfig]) -> Config:
    """Loads a config and applies overrides. `source` is a YAML file, a recipe's name, a mapping of keys, or None."""
    return with_overrides(read_source(source), overrides, _warn)


def configure_evaluation(source: Source, overrides: Sequence[RawConfig], step: int | str | None) -> Config:
    """As `configure`, and `source` may be a run's folder or a checkpoint. `step` is one that the run has kept."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if path and names_checkpoint(str(path.absolute())):
        if step is not None:
            raise UserError(f"{path} is one step already. Name its run, or remove the step.")
        path, step = path.absolute().parent.parent, path.name
    if path and (path / RUN_FILE).is_file():
        raw = _for_evaluation(read_source(path / CONFIG_FILE))
        return with_overrides(raw, [_with_step(path, "last" if step is None else step), *overrides], _warn)
    config = configure(source, overrides)
    if step is None:
        return config
    if not (Path(config.out) / RUN_FILE).is_file():
        raise UserError(f"A step is one of the run in `out`, and {config.out} holds none. Name the run's folder.")
    return with_overrides(read_source(source), [*overrides, _with_step(Path(config.out), step)], lambda _: None)


def _with_step(run: Path, step: int | str) -> RawConfig:
    return parse_keywords({"model.name": run / "checkpoints" / str(step)})


def _for_evaluation(raw: RawConfig) -> RawConfig:
    """A run's own config, in which what only training needs may be an object that was not stored."""
    data, objective = raw.get("data") or {}, raw.get("objective") or {}
    raw["callbacks"], objective["terms"] = [], []
    for holder in (raw.get("model"), objective.get("correction"), objective.get("advantage")):
        for key in ("tokenizer", "function", "critic"):
            (holder or {}).pop(key, None)
    if type(data.get("train")) is not dict:
        data.pop("train", None)
    for source in (data.get("train") or {}).values():  # held-out sets may take their keys from these
        source["source"] = "unused"
    return raw


def read_source(source: Source) -> RawConfig:
    """The source's keys, and the default for `out`."""
    if source is None or isinstance(source, Mapping):
        name, raw = "run", without_derived(parse_keywords(source or {}))
    else:
        path = _find(source)
        name, raw = path.stem, read_config_file(path)
    return parse_keywords({"out": f"runs/{name}"}) | raw


def with_overrides(raw: RawConfig, overrides: Sequence[RawConfig], warn: Callable[[str], None]) -> Config:
    """Resolves the keys of `read_source`. `warn` is told of those that will not do what they seem to."""
    config = resolve([raw, *overrides])
    for warning in (*cancelled_preset(config, raw, overrides), *unused_keys(config)):
        warn(warning)
    return config


def _warn(warning: str) -> None:
    if os.environ.get("RANK", "0") == "0":  # every rank would say the same
        log.warning(warning)


def _find(source: str | os.PathLike[str]) -> Path:
    path = Path(source)
    if path.exists() and not path.is_dir():
        return path
    if source in RECIPES:
        return RECIPES[str(source)]
    if (path / "config.yaml").is_file():
        raise UserError(f"{source} is a folder. To go on with its run, name {path / 'config.yaml'}.")
    if path.is_dir() and (path.parent / RUN_FILE).is_file():
        raise UserError(f"{source} is a part of a run. To evaluate that run, name {path.parent}.")
    if "=" in str(source):
        raise UserError(f"The first argument is a YAML file or a recipe ({', '.join(RECIPES)}); overrides follow it.")
    hint = "" if path.suffix else f" {did_you_mean(str(source), RECIPES)}"
    raise UserError(f"There is no file or recipe called {source}.{hint}")
