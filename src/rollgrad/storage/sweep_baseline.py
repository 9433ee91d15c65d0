"""Which of a sweep's runs are its baseline. Folders have no order, so the report could not tell without this."""

import json
from collections.abc import Sequence
from pathlib import Path

from rollgrad.storage.atomic import replacing
from rollgrad.storage.logs import open_or_empty

_FILE = "sweep.json"


def write_baseline(sweep: Path, names: Sequence[str]) -> None:
    with replacing(sweep / _FILE) as temporary:
        temporary.write_text(json.dumps({"baseline": list(names)}) + "\n", encoding="utf-8")


def read_baseline(sweep: Path) -> list[Path]:
    """The runs' folders: none if this is no sweep, or one from before sweeps had a baseline."""
    with open_or_empty(sweep / _FILE) as file:
        try:
            return [sweep / name for name in json.load(file)["baseline"]]
        except (ValueError, RecursionError, KeyError, TypeError):
            return []
