"""The built-in recipes, and how a command's CONFIG and overrides become one configuration."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rollgrad.config import Config, RawConfig, parse_keywords, read_config_file, resolve
from rollgrad.errors import UserError, did_you_mean

Source = str | os.PathLike[str] | Mapping[str, Any] | None

RECIPES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def configure(source: Source, overrides: Sequence[RawConfig]) -> Config:
    """Loads a config and applies overrides. `source` is a YAML file, a recipe's name, a mapping of keys, or None."""
    if source is None or isinstance(source, Mapping):
        name, raw = "run", parse_keywords(source or {})
    else:
        path = _find(source)
        name, raw = path.stem, read_config_file(path)
    return resolve([parse_keywords({"out": f"runs/{name}"}), raw, *overrides])


def _find(source: str | os.PathLike[str]) -> Path:
    path = Path(source)
    if path.exists() and not path.is_dir():
        return path
    if source in RECIPES:
        return RECIPES[str(source)]
    if (path / "config.yaml").is_file():
        raise UserError(
            f"{source} is a folder. To go on with its run, name {path / 'config.yaml'}. To evaluate its trained "
            f"model, also add model.name={path / 'model'}."
        )
    if "=" in str(source):
        raise UserError(f"The first argument is a YAML file or a recipe ({', '.join(RECIPES)}); overrides follow it.")
    hint = "" if path.suffix else f" {did_you_mean(str(source), RECIPES)}"
    raise UserError(f"There is no file or recipe called {source}.{hint}")
