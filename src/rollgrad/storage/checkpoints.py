"""Checkpoints: a folder for each, of JSON and safetensors, so that nothing is ever unpickled.

Each rank writes its own shards with their offsets in the full tensors, and reads whichever shards overlap its own.
So a checkpoint opens at any number of ranks and in any layout. state.json holds a checksum of every file, and its own.
"""

import json
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from rollgrad.errors import UserError, first_line
from rollgrad.parallel import Mesh, TensorShard
from rollgrad.storage.atomic import remove, replacing

FORMAT = 2  # format 1 has no checksums
INITIAL = "initial"  # the kind of tensors that holds the policy's weights at step 0

_UNREADABLE = (OSError, ValueError, KeyError, TypeError, RecursionError, SafetensorError)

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
    kinds: frozenset[str]  # of the tensors that it holds


class DamagedCheckpoint(UserError):
    """A checkpoint's files are not what was written."""


class Checkpoints:
    """A run's checkpoints. All ranks call `save` and `load`, and must see the same folder."""

    def __init__(self, folder: Path, mesh: Mesh) -> None:
        self.folder, self.mesh = folder, mesh

    def steps(self) -> list[int]:
        """The steps of the complete checkpoints, ascending."""
        names = [path.name for path in self.folder.glob("step-*")]
        return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-\d{6,}", name))

    def save(self, checkpoint: Checkpoint, keep: int) -> None:
        self.mesh.on_rank_zero(self._prepare)
        with replacing(self._path(checkpoint.step), self.mesh) as folder:
            folder.mkdir(exist_ok=True)
            written = []
            for kind, shards in checkpoint.tensors.items():
                if own := {name: shard for name, shard in shards.items() if shard.primary and shard.local.numel()}:
                    _write(own, file := folder / f"{kind}-{self.mesh.world.rank:05d}.safetensors")
                    written.append((file.name, kind, file_checksum(file)))
            written = [entry for part in self.mesh.world.all_gather_object(written) for entry in part]
            if self.mesh.is_rank_zero:
                record = {
                    "format": FORMAT,
                    "step": checkpoint.step,
                    "files": {name: kind for name, kind, _ in written},
                    "crc32": {name: checksum for name, _, checksum in written},
                    "numbers": checkpoint.metadata,
                }
                text = json.dumps(record | {"own_checksum": _record_checksum(record)})
                (folder / "state.json").write_text(text, encoding="utf-8")
        self.mesh.on_rank_zero(lambda: self._prune(keep))

    def load(self, step: int) -> SavedCheckpoint:
        """Checks all its files before any tensor is read. If one is damaged, all ranks raise DamagedCheckpoint."""
        folder, world, problem = self._path(step), self.mesh.world, ""
        try:
            record = _read_record(folder, step)
            files, metadata = dict(record["files"]), record["numbers"]
            for name in list(files)[world.rank :: world.size]:
                _check_file(folder / name, record["crc32"][name] if "crc32" in record else None)
        except PermissionError as error:  # no reason to give the checkpoint up
            raise UserError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from None
        except UserError:
            raise
        except _UNREADABLE as error:
            problem = first_line(error)
        if problem := max(world.all_gather_object(problem)):
            raise DamagedCheckpoint(f"{folder} is damaged ({problem}).")

        def read_into(tensors: Tensors) -> None:
            try:
                for kind, shards in tensors.items():
                    # A run may gain or lose a reference model when it resumes.
                    if kind != INITIAL or (shards and kind in files.values()):
                        _read([folder / name for name in files if files[name] == kind], shards)
            except UserError:
                raise
            except _UNREADABLE as error:  # in a checkpoint without checksums
                raise UserError(
                    f"{folder} is damaged ({first_line(error)}). Move it away to use the one before."
                ) from None

        return SavedCheckpoint(step, metadata, read_into, frozenset(files.values()))

    def set_aside(self, step: int) -> Path:
        """Renames a damaged checkpoint, so that it is neither loaded nor counted among those to keep."""
        target = self.folder / f"damaged-{self._path(step).name}"

        def rename() -> None:
            remove(target)
            self._path(step).rename(target)

        self.mesh.on_rank_zero(rename)
        return target

    def _prepare(self) -> None:
        """Makes the folder, and removes unfinished saves."""
        self.folder.mkdir(exist_ok=True)
        for leftover in self.folder.glob(".step-*"):
            remove(leftover)

    def _prune(self, keep: int) -> None:
        for step in self.steps()[:-keep]:
            # Renamed first, so that a half-deleted checkpoint is never taken for a complete one.
            remove(self._path(step).rename(self.folder / f".{self._path(step).name}.old"))

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}"


def _write(shards: Mapping[str, TensorShard], file: Path) -> None:
    layout = json.dumps({name: (shard.offsets, shard.shape, shard.local.shape) for name, shard in shards.items()})
    save_file({name: shard.local.contiguous() for name, shard in shards.items()}, file, {"places": layout})


def _read_record(folder: Path, step: int) -> dict[str, Any]:
    try:
        record = json.loads((folder / "state.json").read_bytes())
    except ValueError:
        raise ValueError("state.json is not valid JSON") from None
    if (version := record["format"]) > FORMAT:
        raise UserError(f"{folder} has format {version}, from a newer rollgrad. Upgrade rollgrad.")
    if (version > 1 or "crc32" in record) and record.pop("own_checksum", None) != _record_checksum(record):
        raise ValueError("state.json does not match its checksum")
    if record["step"] != step:
        raise ValueError(f"it holds step {record['step']}")
    return record


def _check_file(file: Path, checksum: int | None) -> None:
    if checksum is None:
        with file.open("rb"), safe_open(file, "pt"):  # it checks the header, and the file's length
            pass
    elif file_checksum(file) != checksum:
        raise ValueError(f"{file.name} does not match its checksum")


def file_checksum(file: Path) -> int:
    """CRC-32, which is enough for accidental damage. SHA-256 takes longer than writing the file."""
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _record_checksum(record: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(record).encode())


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
