"""Opens `data.train` or `data.eval`, whichever kind of source it names."""

# ruff: noqa: PTH110, PTH111, PTH112, PTH113 (pathlib raises on a name that is too long, and on ~unknown)

import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from rollgrad.config.data import DataConfig, unnamed
from rollgrad.config.data_names import (
    file_pattern,
    has_file_suffix,
    is_file_name,
    matching_files,
    names_files,
    split_slice,
)
from rollgrad.data.builtin_tasks import BUILTIN_TASKS
from rollgrad.data.columns import find_column
from rollgrad.data.file_formats import FORMAT_NAMES, file_rows
from rollgrad.data.gym import gym_rows, is_gym_task
from rollgrad.data.image_column import COLUMNS as IMAGE_COLUMNS
from rollgrad.data.image_column import as_undecoded
from rollgrad.data.slices import RowSlice
from rollgrad.errors import UserError, brief, did_you_mean

logger = logging.getLogger(__name__)

# Each unchecked row after its origin: its file ("" for a source's only one), and its `line` or `row` number there.
SourceRows = Iterator[tuple[str, str, int, Any]]

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_PATH_LIKE = re.compile(r"\S*(\w\.[A-Za-z]\w+|[A-Za-z]/[\w*])\S*")
_AS_PROMPTS = "If the list holds prompts, write each as a row: {prompt: ...}."


def open_source(source: Any, key: str, needed: Sequence[str], data: DataConfig) -> SourceRows:
    """The rows of files, a built-in task, a hub data set, a `datasets` object or a list."""
    if names_files(source, Path.cwd()):
        return _rows_of_files([os.fspath(name) for name in source], key, needed, data, listed=True)
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        task, part = split_slice(name)
        if task in BUILTIN_TASKS:
            if ":" not in task and key.startswith("data.eval"):
                logger.warning(f"{key}: {task} is the task's training rows. For held-out ones, write {task}:test.")
            return _sliced(lambda: _numbered(BUILTIN_TASKS[task]()), part, key)
        if is_gym_task(task):
            return _sliced(lambda: _numbered(gym_rows(task, data.options, key)), part, key)
        if _is_file_or_glob(file_pattern(name)):
            return _rows_of_files([name], key, needed, data, listed=False)
        source = _load_dataset(name, key)
    if isinstance(source, list | tuple):
        _warn_of_names(source, key)
        return _numbered(source)
    if isinstance(source, Mapping) and source and all(hasattr(split, "features") for split in source.values()):
        raise UserError(f"{key}: the data set has the splits {', '.join(map(str, source))}. Give one of them.")
    if hasattr(source, "features") and hasattr(source, "with_format"):
        if not hasattr(source, "__len__"):
            raise UserError(f"{key}: a streamed data set cannot be shuffled. Give list(data_set.take(n)).")
        # Rows are wanted as plain values, not tensors, but a transform is part of the data.
        return _numbered(source if source.format["type"] == "custom" else _with_images_undecoded(source))
    raise UserError(f"{key}: expected a file, a data set, a built-in task or a list of rows, got {type(source)}.")


def folder_of(source: Any, file: str) -> Path:
    """Where the relative paths in a row start. `file` is the row's, from `open_source`."""
    if file:
        return Path(file).parent
    name = file_pattern(os.fspath(source)) if isinstance(source, str | os.PathLike) else ""
    if os.path.isfile(name):
        return Path(name).parent
    return next((Path(each) for each in (name, name.partition(":")[0]) if os.path.isdir(each)), Path())


def _with_images_undecoded(data_set: Any) -> Iterable[Any]:
    """Decoding them here would be slow, and a broken one would raise an error that names no row."""
    import datasets

    data_set, found = data_set.with_format(None), False
    for name in filter(None, (find_column(name, data_set.features) for name in IMAGE_COLUMNS)):
        feature = data_set.features[name]
        if isinstance(item := getattr(feature, "feature", feature), datasets.Image) and item.decode:
            plain, found = datasets.Image(decode=False), True
            # In the copy that `with_format` made. `cast_column` would write a column of lists anew.
            data_set.info.features[name] = plain if item is feature else replace(feature, feature=plain)
    return map(as_undecoded, data_set) if found else data_set


def _is_file_or_glob(pattern: str) -> bool:
    has_split = ":" in Path(pattern).name  # the brackets of name:train[:10]+test are no wildcard
    return os.path.isfile(pattern) or (not has_split and matching_files(pattern) is not None)


def _numbered(rows: Iterable[Any]) -> SourceRows:
    return (("", "row", number, row) for number, row in enumerate(rows, 1))


def _sliced(read: Callable[[], SourceRows], part: str, key: str) -> SourceRows:
    if not part:
        return read()
    wanted = RowSlice.parse(part, key)
    if not wanted.needs_count:
        return islice(read(), wanted.start, wanted.stop)
    indices = wanted.of(sum(1 for _ in read()))
    return islice(read(), indices.start, indices.stop)


def _rows_of_files(names: list[str], key: str, needed: Sequence[str], data: DataConfig, *, listed: bool) -> SourceRows:
    def read(paths: list[Path], named: bool) -> SourceRows:
        for path in paths:
            file, number = str(path) if named else "", 0
            for number, (line, row) in enumerate(file_rows(path, key, needed, data.encoding), 1):
                yield (file, "row", number, row) if line is None else (file, "line", line, row)
            if named and not number:
                logger.warning(f"{key}: {path} has no rows.")

    # All are found before any is read, so that a misspelt last name does not wait for the others.
    files = [_files(name, key, listed) for name in names]
    whole = Counter(path for name, paths in zip(names, files, strict=True) if not _slice_of(name) for path in paths)
    if repeated := [path for path, count in whole.items() if count > 1]:
        logger.warning(f"{key} names {repeated[0]} more than once, so its rows are repeated.")
    # Evaluating on exactly the training files is a choice. A glob that also takes in the held-out file is not.
    if key.startswith("data.train"):
        shared = {path for source in unnamed(data.eval) for path in _whole_files(source)} & whole.keys()
        if 0 < len(shared) < len(whole):
            logger.warning(f"{key} includes {min(shared)}, which is in data.eval. Name only the training files.")
    for name, paths in zip(names, files, strict=True):
        yield from _sliced(partial(read, paths, listed or paths != [Path(file_pattern(name))]), _slice_of(name), key)


def _slice_of(name: str) -> str:
    return split_slice(name)[1]


def _files(name: str, key: str, listed: bool) -> list[Path]:
    pattern, hint = file_pattern(name), f" {_AS_PROMPTS}" * listed
    if os.path.exists(pattern):
        return [Path(pattern)]
    if paths := matching_files(pattern):
        return paths
    problem = "there is no file" if paths is None else "no file matches"
    raise UserError(f"{key}: {problem} {pattern}. A path in a YAML file is relative to that file.{hint}")


def _whole_files(source: Any) -> set[Path]:
    """The files of which a source takes every row."""
    names = [source] if isinstance(source, str) else source if names_files(source, Path.cwd()) else []
    patterns = [file_pattern(name) for name in map(os.fspath, names) if not _slice_of(name)]
    return {path for pattern in patterns for path in matching_files(pattern) or [Path(pattern)]}


def _warn_of_names(items: Sequence[Any], key: str) -> None:
    def may_be_name(item: Any) -> bool:
        if not isinstance(item, str) or len(item) > 300:
            return False
        is_task = split_slice(item)[0] in BUILTIN_TASKS or is_gym_task(item)
        is_folder = os.path.isdir(item) or (" " not in item and os.path.isdir(re.split(r"[:\[]", item)[0]))
        return is_task or is_folder or has_file_suffix(item) or bool(_PATH_LIKE.fullmatch(item))

    # A few prompts of a long list may well end in a file's name.
    if 2 * len(names := list(filter(may_be_name, items[:100]))) < len(items[:100]):
        names = [item for item in items if isinstance(item, str) and is_file_name(item)]
    if names:
        logger.warning(
            f"{key} is a list of prompts, and {brief(names[0])} looks like the name of a file or a data set. A list "
            f"is read as files only if all its items name files. {_AS_PROMPTS}"
        )


def _load_dataset(reference: str, key: str) -> Any:
    """Loads `name`, `name:split` or `name:config:split`, where the name is a hub id or a folder."""
    whole, part = split_slice(os.path.expanduser(reference))
    drive, rest = os.path.splitdrive(whole)
    name, *parts = re.split(r":(?![^\[\]:]*\])", rest)  # a sum of splits has more slices
    name, wanted = drive + name, RowSlice.parse(part or "[:]", key)
    is_folder = os.path.isdir(name)
    if not is_folder and (has_file_suffix(name) or not _HUB_NAME.fullmatch(name)):
        if os.path.isfile(name):
            raise UserError(f"{key}: {name} is a file, and has no splits. For a part of it, write {name}[:100].")
        if "/" in name or "." in name:
            fix = "A path in a YAML file is relative to that file."
            fix = "Write several files as a list: [a.jsonl, b.jsonl]." if "," in Path(name).name else fix
            raise UserError(f"{key}: there is no file {whole}. {fix}")
        raise UserError(
            f"{key}: {brief(reference)} is not a file, a hub data set (owner/name) or a built-in task. "
            f"{did_you_mean(whole, BUILTIN_TASKS)} A task of reasoning-gym is written reasoning_gym:NAME."
        )
    if len(parts) > 2 or not all(parts):
        raise UserError(f"{key}: write {name}, {name}:split or {name}:config:split, not {reference}.")
    if not parts and not is_folder and key.startswith("data.eval"):
        raise UserError(f"{key}: name the split to evaluate on, as in {name}:test.")
    config, split = parts[0] if len(parts) == 2 else None, parts[-1] if parts else "train"

    import datasets

    try:
        if is_folder and any(Path(name, saved).exists() for saved in ("state.json", "dataset_dict.json")):
            loaded = datasets.load_from_disk(name)
            if config is not None:
                raise ValueError("it has no configs")
            if isinstance(loaded, Mapping):
                if split not in loaded or (not parts and key.startswith("data.eval")):
                    raise ValueError(f"it has the splits {', '.join(loaded)}")
                loaded = loaded[split]
            elif split != "train":
                raise ValueError("it has no splits")
            return (loaded.select(indices) if (indices := wanted.of(len(loaded))) else []) if part else loaded
        if not parts and key.startswith("data.eval"):
            raise ValueError("evaluation needs the name of a split")
        return datasets.load_dataset(name, config, split=split + part)
    except Exception as error:  # the hub, the network and each format raise their own kinds
        reason = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        raise UserError(
            f"{key}: cannot load the data set {reference}: {reason}. Name a {FORMAT_NAMES} file, or a data set as "
            "name:split or name:config:split."
        ) from None
