"""The tasks of reasoning-gym: their problems as rows, and their own scores."""

import json
import os
import pickle
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import fields
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rollgrad.errors import UserError, brief, did_you_mean, first_line

_NAME = re.compile(r"reasoning[_-]gym:(?P<task>[^:]*)(?::(?P<split>.*))?")
_TRAIN_SIZE, _TEST_SIZE = 2000, 100
_MAX_SIZE = 10**7  # a guess, far above real runs
_TEST_SEED = 10**9  # a task draws problem i from seed + i, so the splits' seeds lie far apart


def is_gym_task(source: object) -> bool:
    return isinstance(source, str) and _NAME.fullmatch(source) is not None


def gym_rows(name: str, options: Mapping[str, Any], key: str) -> Iterator[dict[str, Any]]:
    """The rows of `reasoning_gym:TASK` or `reasoning_gym:TASK:test`. The train split has no held-out question."""
    found = _NAME.fullmatch(name)
    assert found is not None
    task, split = found["task"], found["split"] or ("test" if key.startswith("data.eval") else "train")
    if split not in ("train", "test"):
        raise UserError(f"{key}: a reasoning-gym task has the splits train and test, not {brief(split)}.")
    settings = {"size": _TRAIN_SIZE, "seed": 0} | dict(options)
    _check(task, settings, key)
    count = 0
    for count, entry in enumerate(_reproducible_split(task, settings, split, key), 1):  # noqa: B007
        problem = {"task": task, "settings": json.dumps(settings, sort_keys=True), "entry": entry}
        prompt = [{"role": "user", "content": entry["question"]}]
        yield {"prompt": prompt, "question": entry["question"], "answer": entry["answer"], "gym": problem}
    if not count:
        raise UserError(f"{key}: {task} has so few problems that all are held out. Widen it with data.options.")


def gym_score(problem: Mapping[str, Any], answer: str) -> float:
    """The task's own score of an answer. `problem` is the row's `gym` column."""
    return float(_dataset(problem["task"], problem["settings"]).score_answer(answer, problem["entry"]))


def _check(task: str, settings: Mapping[str, Any], key: str) -> None:
    try:
        from reasoning_gym.factory import DATASETS
    except ImportError:
        raise UserError(f"{key}: this task needs reasoning-gym. Run: pip install reasoning-gym") from None
    if task not in DATASETS:
        raise UserError(f"{key}: reasoning-gym has no task {brief(task)}. {did_you_mean(task, sorted(DATASETS))}")
    known = [field.name for field in fields(DATASETS[task][1])]
    for option in settings:
        if option not in known:
            raise UserError(f"data.options: {task} has no option {option}. {did_you_mean(str(option), known)}")
    if not all(type(settings[name]) is int for name in ("size", "seed")) or settings["size"] < 1:
        raise UserError("data.options: `seed` is a whole number, and `size` one above 0.")
    if settings["size"] > _MAX_SIZE:
        raise UserError(f"data.options.size is {settings['size']:,}, and the limit is {_MAX_SIZE:,}. Lower it.")


def _reproducible_split(task: str, settings: Mapping[str, Any], split: str, key: str) -> Iterator[dict[str, Any]]:
    """Generates the split in a subprocess with a fixed PYTHONHASHSEED, as some tasks iterate over sets of strings."""
    from reasoning_gym.factory import DATASETS

    if not DATASETS[task][0].__module__.startswith("reasoning_gym."):  # registered by this program
        yield from _split(task, settings, split, key)
        return
    with TemporaryDirectory() as folder:
        file = Path(folder, "entries")
        command = [sys.executable, "-P", "-m", __name__, json.dumps([task, settings, split, key]), str(file)]
        environment = os.environ | {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            stderr = done.stderr.strip().splitlines()
            raise UserError(stderr[-1] if stderr else f"{key}: making {task} was killed. Lower data.options.size.")
        with file.open("rb") as entries:
            while entries.peek():
                yield pickle.load(entries)  # our own process has just written it


def _split(task: str, settings: Mapping[str, Any], split: str, key: str) -> Iterator[dict[str, Any]]:
    held_out = {**settings, "size": _TEST_SIZE, "seed": settings["seed"] + _TEST_SEED}
    test = {entry["question"]: entry for entry in _entries(task, held_out, key)}
    if split == "test":
        return iter(test.values())
    return (entry for entry in _entries(task, settings, key) if entry["question"] not in test)


def _entries(task: str, settings: Mapping[str, Any], key: str) -> Iterator[dict[str, Any]]:
    from rollgrad.usercode.seeding import seeded

    try:
        dataset = _dataset(task, json.dumps(settings, sort_keys=True))
        for index in range(len(dataset)):
            with seeded((abs(settings["seed"]), index)):  # a few tasks draw from the global generators too
                entry = dataset[index]
            yield entry
    except Exception as error:  # each task checks its options in its own way
        raise UserError(f"{key}: {task} cannot make its problems: {first_line(error)}. Check data.options.") from None


@lru_cache(maxsize=8)
def _dataset(task: str, settings: str) -> Any:
    import reasoning_gym

    return reasoning_gym.create_dataset(task, **json.loads(settings))


if __name__ == "__main__":
    try:
        with Path(sys.argv[2]).open("wb") as _file:
            for _entry in _split(*json.loads(sys.argv[1])):
                pickle.dump(_entry, _file)
    except UserError as _error:
        sys.exit(str(_error))
