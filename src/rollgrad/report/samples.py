"""Chooses a bounded number of completions, spread evenly over a run, from a file of any size."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from rollgrad.storage.logs import Row, number, opened, parse_row

MOST_STEPS = 60
_MOST_PER_STEP = 4
_MOST_TOKENS = 2000
_MOST_CHARACTERS = 8000
_LONGEST_TOKEN = 400
_LEADING_STEP = re.compile(rb'\{"step": ?([0-9]{1,15}),')

T = TypeVar("T")
Step = dict[str, Any]  # {"step", "samples"}, as assets/samples.js reads it


def choose_samples(folder: Path, budget: int) -> list[Step]:
    """At most `budget` bytes of JSON, unless the last step alone is more."""
    steps = _read(folder / "samples.jsonl") or _read(folder / "rollouts.jsonl")
    sizes = [len(json.dumps(step, separators=(",", ":"))) for step in steps]
    count = len(steps)
    while count > 1 and sum(_spread(sizes, count)) > budget:
        count -= 1
    return _spread(steps, count)


def _spread(items: Sequence[T], count: int) -> list[T]:
    """With the last, and with the first if there is room for two."""
    if len(items) <= count:
        return list(items)
    return [items[round(n * (len(items) - 1) / (count - 1))] for n in range(count)] if count > 1 else [items[-1]]


def _read(path: Path) -> list[Step]:
    steps = []
    with opened(path) as file:
        offsets = _offsets_by_step(file)
        for step in _spread(sorted(offsets), MOST_STEPS):
            samples = []
            for offset in _spread(offsets[step], _MOST_PER_STEP):
                file.seek(offset)
                if (row := parse_row(file.readline())) and (sample := _sample(row)):
                    samples.append(sample)
            if samples:
                steps.append({"step": step, "samples": samples})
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
    sample = {
        "prompt": _shortened(row.get("prompt"), _MOST_CHARACTERS),
        "reward": number(row.get("reward")),
        "cutOff": row.get("finish") == "length",
    }
    if isinstance(tokens := row.get("tokens"), list):
        return sample | {"length": len(tokens), **_tokens(tokens, row.get("entropy"), row.get("forks"))}
    if row.get("completion") is not None:
        return sample | {"text": _shortened(row["completion"], _MOST_CHARACTERS)}
    return None


def _tokens(tokens: list[Any], entropy: Any, forks: Any) -> dict[str, Any]:
    """A long completion loses its middle: it is the start and the answer that people read."""
    head, left_out = _MOST_TOKENS // 2, max(len(tokens) - _MOST_TOKENS, 0)
    kept = [place for place in range(len(tokens)) if not head <= place < head + left_out]
    is_fork = {place for place in forks if isinstance(place, int)} if isinstance(forks, list) else set()
    shown: dict[str, Any] = {
        "tokens": [_shortened(tokens[place], _LONGEST_TOKEN) for place in kept],
        "forks": [n for n, place in enumerate(kept) if place in is_fork],
    }
    if isinstance(entropy, list) and len(entropy) == len(tokens):
        shown["entropy"] = [None if (x := number(entropy[place])) is None else round(x, 2) for place in kept]
    return shown | ({"gap": {"at": head, "tokens": left_out}} if left_out else {})


def _shortened(value: Any, limit: int) -> str:
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [{len(text) - limit:,} characters left out] {text[-limit // 2 :]}"
