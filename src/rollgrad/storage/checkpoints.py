"""Checkpoints: a folder for each, of JSON and safetensors, so that nothing is ever unpickled.

Each rank writes its own shards with their offsets in the full tensors, and reads whichever shards overlap its own.
So a checkpoint opens at any number of ranks and in any layout.
"""

import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from rollgrad.errors import UserError, first_line
from rollgrad.parallel import Mesh, TensorShard
from rollgrad.storage.atomic import remove, replacing

FORMAT = 1

_CONSTANT = "initial"  # the kind of tensors that is the same in every checkpoint of a run

Tensors = Mapping[str, Mapping[str, TensorShard]]  # by kind (weights, optimizer state...), then by name


@dataclass(frozen=True)
class Checkpoint:
    step: int
    metadata: dict[str, Any]  # anything that JSON holds
    tensors: Tensors


@dataclass(frozen=True)
class SavedCheckpoint:
    """A checkpoint whose tensors are still on disk."""

    step: int
    metadata: dict[str, Any]
    read_into: Callable[[Tensors], None]


class Checkpoints:
    """A run's checkpoints. All ranks call `save` and `load`, and must see the same folder."""

    def __init__(self, folder: Path, mesh: Mesh) -> None:
        self.folder, self.mesh = folder, mesh

    def steps(self) -> list[int]:
        """The steps of the complete checkpoints, ascending."""
        names = [path.name for path in self.folder.glob("step-*")]
        return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-\d{6,}", name))

    def save(self, checkpoint: Checkpoint, keep: int) -> None:
        earlier = self.mesh.on_rank_zero(self._prepare)
        with replacing(self._path(checkpoint.step), self.mesh) as folder:
            folder.mkdir(exist_ok=True)
            files = {}
            for kind, shards in checkpoint.tensors.items():
                if own := {name: shard for name, shard in shards.items() if shard.primary and shard.local.numel()}:
                    file = folder / f"{kind}-{self.mesh.world.rank:05d}.safetensors"
                    _write(own, file, earlier / file.name if earlier and kind == _CONSTANT else None)
                    files[file.name] = kind
            files = {name: kind for part in self.mesh.world.all_gather_object(files) for name, kind in part.items()}
            if self.mesh.is_rank_zero:
                record = {"format": FORMAT, "step": checkpoint.step, "files": files, "numbers": checkpoint.metadata}
                (folder / "state.json").write_text(json.dumps(record), encoding="utf-8")
        self.mesh.on_rank_zero(lambda: self._prune(keep))

    def load(self, step: int) -> SavedCheckpoint:
        folder = self._path(step)

        def damaged(error: Exception) -> UserError:
            return UserError(f"{folder} is damaged ({first_line(error)}). Move it away to use the one before.")

        def read_into(tensors: Tensors) -> None:
            try:
                for kind, shards in tensors.items():
                    _read([folder / name for name in files if files[name] == kind], shards)
            except UserError:
                raise
            except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
                raise damaged(error) from None

        try:
            record = json.loads((folder / "state.json").read_text(encoding="utf-8"))
            if (version := record["format"]) <= FORMAT:
                files = dict(record["files"])
                return SavedCheckpoint(record["step"], record["numbers"], read_into)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise damaged(error) from None
        raise UserError(f"{folder} has format {version}, from a newer rollgrad. Upgrade rollgrad.")

    def _prepare(self) -> Path | None:
        """Makes the folder, removes unfinished saves, and returns the newest checkpoint."""
        self.folder.mkdir(exist_ok=True)
        for leftover in self.folder.glob(".step-*"):
            remove(leftover)
        return next(map(self._path, reversed(self.steps())), None)

    def _prune(self, keep: int) -> None:
        for step in self.steps()[:-keep]:
            # Renamed first, so that a half-deleted checkpoint is never taken for a complete one.
            remove(self._path(step).rename(self.folder / f".{self._path(step).name}.old"))

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}"


def _write(shards: Mapping[str, TensorShard], file: Path, same_as: Path | None) -> None:
    layout = json.dumps({name: (shard.offsets, shard.shape, shard.local.shape) for name, shard in shards.items()})
    if same_as is not None:
        # Unless the layout has changed, or the file system has no hard links.
        with suppress(OSError, SafetensorError), safe_open(same_as, "pt") as before:
            if before.metadata() == {"places": layout}:
                os.link(same_as, file)
                return
    try:
        save_file({name: shard.local.contiguous() for name, shard in shards.items()}, file, {"places": layout})
    except SafetensorError as error:
        raise OSError(f"cannot write {file}: {first_line(error)}") from None


@torch.no_grad()
def _read(files: list[Path], shards: Mapping[str, TensorShard]) -> None:
    mismatch = UserError("The checkpoint's weights do not fit model.name. Use the model that the run began with.")
    missing = {name: shard.local.numel() for name, shard in shards.items()}
    for file in files:
        with safe_open(file, "pt") as stored:
            for name, (offsets, shape, sizes) in json.loads(stored.metadata()["places"]).items():
                if name not in shards or tuple(shape) != shards[name].shape:
                    raise mismatch
                source, target = [], []
                for start, size, own in zip(offsets, sizes, shards[name].slices, strict=True):
                    low = max(start, own.start)
                    high = max(min(start + size, own.stop), low)
                    source.append(slice(low - start, high - start))
                    target.append(slice(low - own.start, high - own.start))
                if (overlap := shards[name].local[tuple(target)]).numel():
                    overlap.copy_(stored.get_slice(name)[tuple(source)] if shape else stored.get_tensor(name))
                    missing[name] -= overlap.numel()
    if any(count > 0 for count in missing.values()):
        raise mismatch
