"""Opens `data.train` or `data.eval`, whichever kind of source it names."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollgrad.config.data import DataConfig
from rollgrad.data.builtin_tasks import BUILTIN_TASKS
from rollgrad.data.file_formats import FORMAT_NAMES, RawRows, file_rows
from rollgrad.data.gym import gym_rows, is_gym_task
from rollgrad.errors import UserError, brief, did_you_mean

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_FILE_NAME = re.compile(r".*\.(jsonl?|ndjson|[ct]sv|parquet|txt|xlsx?|gz|zip|arrow|ya?ml|pkl)\s*", re.IGNORECASE)


def open_source(source: Any, key: str, needed: Sequence[str], data: DataConfig) -> RawRows:
    """The rows of a file, a built-in task, a hub data set, a `datasets` object or a list."""
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        if name in BUILTIN_TASKS:
            return _without_lines(BUILTIN_TASKS[name]())
        if is_gym_task(name):
            return _without_lines(gym_rows(name, data.options, key))
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises on an unknown user)
        if os.path.isfile(path):  # noqa: PTH113 (Path's raises on a name that is too long)
            return file_rows(path, key, needed, data.encoding)
        source = _load_dataset(name, key)
    if isinstance(source, list | tuple):
        return _without_lines(source)
    if isinstance(source, Mapping) and source and all(hasattr(split, "features") for split in source.values()):
        raise UserError(f"{key}: the data set has the splits {', '.join(map(str, source))}. Give one of them.")
    if hasattr(source, "features") and hasattr(source, "with_format"):
        if not hasattr(source, "__len__"):
            raise UserError(f"{key}: a streamed data set cannot be shuffled. Give list(data_set.take(n)).")
        # Rows are wanted as plain values, not tensors, but a transform is part of the data.
        return _without_lines(source if source.format["type"] == "custom" else source.with_format(None))
    raise UserError(f"{key}: expected a file, a data set, a built-in task or a list of rows, got {type(source)}.")


def _without_lines(rows: Iterable[Any]) -> RawRows:
    return ((None, row) for row in rows)


def _load_dataset(reference: str, key: str) -> Any:
    """Loads `name`, `name:split` or `name:config:split`, where the name is a hub id or a folder."""
    drive, rest = os.path.splitdrive(reference)
    name, *parts = rest.split(":")
    name = drive + name
    is_folder = os.path.isdir(name)  # noqa: PTH112 (Path's takes "" for the working directory)
    if not is_folder and (_FILE_NAME.fullmatch(name) or not _HUB_NAME.fullmatch(name)):
        if "/" in name or "." in name:
            raise UserError(f"{key}: there is no file {reference}. A path in a YAML file is relative to that file.")
        raise UserError(
            f"{key}: {brief(reference)} is not a file, a hub data set (owner/name) or a built-in task. "
            f"{did_you_mean(reference, BUILTIN_TASKS)} A task of reasoning-gym is written reasoning_gym:NAME."
        )
    if len(parts) > 2 or not all(parts):
        raise UserError(f"{key}: write {name}, {name}:split or {name}:config:split, not {reference}.")
    if not parts and not is_folder and key == "data.eval":
        raise UserError(f"{key}: name the split to evaluate on, as in {name}:test.")
    config, split = parts[0] if len(parts) == 2 else None, parts[-1] if parts else "train"

    import datasets

    try:
        if is_folder and any(Path(name, saved).exists() for saved in ("state.json", "dataset_dict.json")):
            loaded = datasets.load_from_disk(name)
            if not isinstance(loaded, Mapping):
                if parts:
                    raise ValueError("it has no splits")
                return loaded
            if split not in loaded:
                raise ValueError(f"its splits are {', '.join(loaded)}")
            return loaded[split] if parts or key != "data.eval" else loaded
        if not parts and key == "data.eval":
            raise ValueError("evaluation needs the name of a split")
        return datasets.load_dataset(name, config, split=split)
    except Exception as error:  # the hub, the network and each format raise their own kinds
        reason = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        raise UserError(
            f"{key}: cannot load the data set {reference}: {reason}. Name a {FORMAT_NAMES} file, or a data set as "
            "name:split or name:config:split."
        ) from None
