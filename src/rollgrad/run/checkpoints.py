"""Checkpoints: a folder for each, of JSON and safetensors, so that nothing is ever unpickled."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from rollgrad.errors import UserError, first_line
from rollgrad.run.atomic import remove, replacing

FORMAT = 1

_CONSTANT = "initial"  # the set of tensors that is the same in every checkpoint of a run


@dataclass(frozen=True)
class State:
    step: int
    numbers: dict[str, Any]  # anything that JSON holds
    tensors: Mapping[str, Mapping[str, Tensor]]  # one file each


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        """Of the whole checkpoints, ascending."""
        names = [path.name for path in self.folder.glob("step-*")]
        return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-\d{6,}", name))

    def save(self, state: State, keep: int) -> None:
        earlier = self.steps()
        self.folder.mkdir(exist_ok=True)
        for leftover in self.folder.glob(".step-*"):
            remove(leftover)
        with replacing(self._path(state.step)) as folder:
            folder.mkdir()
            files = {name: tensors for name, tensors in state.tensors.items() if tensors}
            for name, tensors in files.items():
                file = folder / f"{name}.safetensors"
                if name == _CONSTANT and earlier:
                    with suppress(OSError):  # not every file system has hard links
                        os.link(self._path(earlier[-1]) / file.name, file)
                if not file.exists():
                    _write_tensors(tensors, file)
            record = {"format": FORMAT, "step": state.step, "tensors": list(files), "numbers": state.numbers}
            (folder / "state.json").write_text(json.dumps(record, indent=1), encoding="utf-8")
        for step in self.steps()[:-keep]:
            # Renamed first, so that a half-deleted checkpoint is never taken for a whole one.
            remove(self._path(step).rename(self.folder / f".{self._path(step).name}.old"))

    def load(self, step: int) -> State:
        folder = self._path(step)
        try:
            record = json.loads((folder / "state.json").read_text(encoding="utf-8"))
            if (version := record["format"]) <= FORMAT:
                tensors = {name: load_file(folder / f"{name}.safetensors") for name in record["tensors"]}
                return State(record["step"], record["numbers"], tensors)
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            raise UserError(f"{folder} is damaged ({first_line(error)}). Move it away to use the one before.") from None
        raise UserError(f"{folder} has format {version}, from a newer rollgrad. Upgrade rollgrad.")

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}"


def _write_tensors(tensors: Mapping[str, Tensor], file: Path) -> None:
    try:
        save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, file)
    except SafetensorError as error:
        raise OSError(f"cannot write {file}: {first_line(error)}") from None
