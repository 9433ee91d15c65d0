"""Chooses a bounded number of completions, spread evenly over a run, from a file of any size."""

import base64
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from rollgrad.errors import UserError
from rollgrad.image_files import ImageError, file_within, read_image_file, thumbnail
from rollgrad.storage.logs import ROLLOUTS, SAMPLES, Row, as_number, open_or_empty, parse_row

MAX_STEPS = 60
_MAX_PER_STEP = 4
_MAX_IMAGES = 6  # of one sample
_MAX_TOKENS = 2000
_MAX_CHARACTERS = 8000
_MAX_TOKEN_CHARACTERS = 400
_MAX_EXTRAS, _MAX_EXTRA_CHARACTERS = 20, 2000
_MAX_BRANCHES, _MAX_MESSAGES, _MAX_MESSAGE_CHARACTERS, _MAX_NAME = 4, 40, 2000, 80
_LEADING_STEP = re.compile(rb'\{"step": ?([0-9]{1,15}),')

T = TypeVar("T")
StepSamples = dict[str, Any]  # {"step", "samples", "images"}, as assets/samples.js reads it


def choose_samples(folder: Path, budget: int) -> list[StepSamples]:
    """The samples to show, by step: at most `budget` bytes of JSON, unless the last step alone is more."""
    steps = _read(folder / SAMPLES) or _read(folder / ROLLOUTS)
    sizes = [len(json.dumps(step, separators=(",", ":"))) for step in steps]
    count = len(steps)
    while count > 1 and sum(_spread(sizes, count)) > budget:
        count -= 1
    return _spread(steps, count)


def _spread(items: Sequence[T], count: int) -> list[T]:
    """`count` evenly spaced items, with the last, and with the first if there is room for two."""
    if len(items) <= count:
        return list(items)
    return [items[round(n * (len(items) - 1) / (count - 1))] for n in range(count)] if count > 1 else [items[-1]]


def _read(path: Path) -> list[StepSamples]:
    steps = []
    with open_or_empty(path) as file:
        offsets = _offsets_by_step(file)
        for step in _spread(sorted(offsets), MAX_STEPS):
            samples, names = [], dict[str, int]()
            for offset in _spread(offsets[step], _MAX_PER_STEP):
                file.seek(offset)
                if (row := parse_row(file.readline())) and (sample := _sample(row)):
                    if own := _image_names(row.get("images")):
                        sample["images"] = [names.setdefault(name, len(names)) for name in own[:_MAX_IMAGES]]
                        sample["moreImages"] = len(own[_MAX_IMAGES:])
                    samples.append(sample)
            if samples:
                images = {"images": [_data_url(path.parent, name) for name in names]} if names else {}
                steps.append({"step": step, "samples": samples, **images})
    return steps


def _offsets_by_step(file: BinaryIO) -> dict[int, list[int]]:
    offsets, offset = defaultdict(list), 0
    for line in file:
        # Most lines are never shown, and parsing them all would be most of the report's time.
        if line.endswith(b"\n") and (match := _LEADING_STEP.match(line)):
            offsets[int(match[1])].append(offset)
        elif row := parse_row(line):
            offsets[row["step"]].append(offset)
        offset += len(line)
    return offsets


def _sample(row: Row) -> dict[str, Any] | None:
    sample: dict[str, Any] = {
        "prompt": _shortened(row.get("prompt"), _MAX_CHARACTERS),
        "reward": as_number(row.get("reward")),
        "cutOff": row.get("finish") == "length",
    }
    if as_number(row.get("row")) is not None:
        sample["origin"] = _shortened(f"{row.get('source') or ''} row {row['row']}".lstrip(), _MAX_NAME)
    if isinstance(rewards := row.get("rewards"), dict) and len(rewards) > 1:
        sample["rewards"] = [[_shortened(name, _MAX_NAME), as_number(x)] for name, x in rewards.items()][:_MAX_EXTRAS]
    if isinstance(columns := row.get("columns"), dict) and columns:
        sample["columns"] = _extra(columns)
    if isinstance(extra := row.get("extra"), dict) and extra:
        sample["extra"] = _extra(extra)
    if conversation := _conversation(row.get("conversation")):
        sample["conversation"] = conversation
    if isinstance(branches := row.get("branches"), list) and branches:
        sample["branches"] = [_conversation(branch) for branch in branches[:_MAX_BRANCHES]]
        sample["moreBranches"] = len(branches[_MAX_BRANCHES:])
    if isinstance(tokens := row.get("tokens"), list):
        return sample | {"length": len(tokens), **_tokens(tokens, row.get("entropy"), row.get("forks"))}
    if row.get("completion") is not None:
        return sample | {"text": _shortened(row["completion"], _MAX_CHARACTERS)}
    return None


def _conversation(messages: Any) -> list[dict[str, Any]]:
    """A long one loses its middle."""
    kept = _objects(messages)
    shown = [
        _message(message)
        for message in (*kept[: _MAX_MESSAGES // 2], *kept[_MAX_MESSAGES // 2 :][-_MAX_MESSAGES // 2 :])
    ]
    if left_out := len(kept) - len(shown):
        shown.insert(_MAX_MESSAGES // 2, {"gap": left_out})
    return shown


def _message(message: Row) -> dict[str, Any]:
    calls = _objects(message.get("tool_calls"))[:_MAX_MESSAGES]
    return {
        "role": _shortened(message.get("role"), _MAX_NAME),
        "name": _shortened(message.get("name"), _MAX_NAME),
        "text": _shortened(message.get("content"), _MAX_MESSAGE_CHARACTERS),
        "calls": [
            [_shortened(c.get("name"), _MAX_NAME), _shortened(c.get("arguments"), _MAX_TOKEN_CHARACTERS)] for c in calls
        ],
        "reward": as_number(message.get("reward")),
    }


def _objects(value: Any) -> list[Row]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _image_names(value: Any) -> list[str]:
    """From a line of samples.jsonl, or of the rollouts file."""
    names = value.get("files") if isinstance(value, dict) else value
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def _data_url(folder: Path, name: str) -> str | None:
    """A thumbnail that is made anew, so that the page gets only pixels. None if there is no such image."""
    try:
        small = thumbnail(read_image_file(file_within(folder, name)))
    except (ImageError, UserError):
        return None
    return f"data:image/jpeg;base64,{base64.b64encode(small).decode()}"


def _extra(columns: dict[str, Any]) -> list[list[str]]:
    """A row's columns, or what the rewards logged with `log_extra`, as pairs of a name and a text."""
    texts = [[name, "null" if value is None else value] for name, value in columns.items()]
    if (left_out := len(texts) - _MAX_EXTRAS) > 0:
        texts[_MAX_EXTRAS:] = [["…", f"{left_out:,} more in {SAMPLES}"]]
    return [[_shortened(text, _MAX_EXTRA_CHARACTERS) for text in pair] for pair in texts]


def _tokens(tokens: list[Any], entropy: Any, forks: Any) -> dict[str, Any]:
    """A long completion loses its middle: it is the start and the answer that people read."""
    head, left_out = _MAX_TOKENS // 2, max(len(tokens) - _MAX_TOKENS, 0)
    kept = [index for index in range(len(tokens)) if not head <= index < head + left_out]
    is_fork = {index for index in forks if isinstance(index, int)} if isinstance(forks, list) else set()
    shown: dict[str, Any] = {
        "tokens": [_shortened(tokens[index], _MAX_TOKEN_CHARACTERS) for index in kept],
        "forks": [n for n, index in enumerate(kept) if index in is_fork],
    }
    if isinstance(entropy, list) and len(entropy) == len(tokens):
        shown["entropy"] = [None if (x := as_number(entropy[index])) is None else round(x, 2) for index in kept]
    return shown | ({"gap": {"at": head, "tokens": left_out}} if left_out else {})


def _shortened(value: Any, limit: int) -> str:
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [{len(text) - limit:,} characters left out] {text[-limit // 2 :]}"
