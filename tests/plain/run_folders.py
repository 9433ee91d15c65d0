"""Reads, compares and damages run folders, and has rewards that fail on cue."""

import json
from pathlib import Path

from tests.plain import tiny


def rows(out, log="metrics.jsonl"):
    lines = map(json.loads, Path(out, log).read_text().splitlines())
    return [{key: x for key, x in row.items() if "time/" not in key and "second" not in key} for row in lines]


def outcome(out):
    """What two runs share if they are the same run."""
    weights = [file.read_bytes() for file in sorted(Path(out, "model").glob("*.safetensors"))]
    assert weights
    logs = sorted(path.name for path in Path(out).glob("*.jsonl"))
    return b"".join(weights), {log: rows(out, log) for log in logs}


def contents(out):
    return {path: path.read_bytes() for path in Path(out).rglob("*") if path.is_file()}


def checkpoints(out):
    return sorted(int(path.name[5:]) for path in Path(out).glob("checkpoints/step-*"))


def zero_the_middle(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 16_384] = bytes(16_384)
    file.write_bytes(data)


class OnCall:
    """The reward `vowels`, which first runs `action` on its call number `at`."""

    def __init__(self, at=None, action=None):
        self.calls, self.planned = 0, {at: action}

    def __call__(self, completions, **_):
        self.calls += 1
        if action := self.planned.get(self.calls):
            action()
        return tiny.vowels(completions)


def fail():
    raise ConnectionError("the judge is down")
