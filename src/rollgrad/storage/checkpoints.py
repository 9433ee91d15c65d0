"""Checkpoints: a folder for each, of JSON and safetensors, so that nothing is ever unpickled.

Each rank writes its own shards with their offsets in the full tensors, and reads whichever shards overlap its own.
So a checkpoint opens at any number of ranks and in any layout. state.json holds a checksum of every file, and its own.
"""

import json
import re
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rollgrad.errors import UserError, first_line
from rollgrad.parallel import Mesh, TensorShard
from rollgrad.records import Rollout, Trajectory
from rollgrad.storage.atomic import remove, replacing
from rollgrad.storage.quantized import QuantizedShard
from rollgrad.storage.trajectories import TRAJECTORIES_PER_FILE, load_trajectories, save_trajectories

FORMAT = 3  # format 1 has no checksums, and up to 2 the rollouts in flight are JSON in the metadata
INITIAL = "initial"  # the kind of tensors that holds the policy's weights at step 0

_ABSMAX = "/absmax"  # after the name of a quantized tensor
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, RecursionError, SafetensorError)

Tensors = Mapping[str, Mapping[str, TensorShard]]  # by kind (weights, optimizer state...), then by name
Rename = Callable[[str], str | None]  # for a stored name that is not asked for: the one that is, or None to skip it


@dataclass(frozen=True)
class Checkpoint:
    step: int
    metadata: dict[str, Any]  # anything that JSON holds
    tensors: Tensors
    rollouts: Sequence[Rollout] = ()  # those in flight: sampled for later steps. Every rank has them all


@dataclass(frozen=True)
class SavedCheckpoint:
    """A checkpoint whose tensors are still on disk."""

    step: int
    metadata: dict[str, Any]
    read_into: Callable[..., None]  # takes `Tensors`, and may take a `Rename`
    kinds: frozenset[str]  # of the tensors that it holds
    read_rollout: Callable[[int], list[Trajectory]]  # the one in flight for a step. All ranks call it
    weight_names: Callable[[], set[str]]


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

    def weight_names(self) -> list[str]:
        """Of the weights that train, from the newest checkpoint that tells. Nothing is checked."""
        for step in reversed(self.steps()):
            with suppress(*_UNREADABLE):
                return _tensor_names(self.path(step) / "weights-00000.safetensors")
        return []

    def save(self, checkpoint: Checkpoint, keep: int, protected: Collection[int] = ()) -> None:
        self.mesh.on_rank_zero(self._prepare)
        with replacing(self.path(checkpoint.step), self.mesh) as folder:
            folder.mkdir(exist_ok=True)
            written = []
            for kind, shards in checkpoint.tensors.items():
                if own := {name: shard for name, shard in shards.items() if shard.primary and shard.local.numel()}:
                    _write(own, file := folder / f"{kind}-{self.mesh.world.rank:05d}.safetensors")
                    written.append((file.name, kind, file_checksum(file)))
            world = self.mesh.world
            for name, kind, trajectories in _rollout_files(checkpoint.rollouts)[world.rank :: world.size]:
                save_trajectories(trajectories, folder / name)
                written.append((name, kind, file_checksum(folder / name)))
            written = [entry for part in world.all_gather_object(written) for entry in part]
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
        self.prune(keep, protected)

    def prune(self, keep: int, protected: Collection[int]) -> None:
        """Removes all but the `keep` newest and those of the `protected` steps."""

        def remove_older() -> None:
            for step in sorted({*self.steps()[:-keep]}.difference(protected)):
                # Renamed first, so that a half-deleted checkpoint is never taken for a complete one.
                remove(self.path(step).rename(self.folder / f".{self.path(step).name}.old"))

        self.mesh.on_rank_zero(remove_older)

    def load(self, step: int) -> SavedCheckpoint:
        """Checks all its files before any tensor is read. If one is damaged, all ranks raise DamagedCheckpoint."""
        folder, world, problem = self.path(step), self.mesh.world, ""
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

        def read_into(tensors: Tensors, rename: Rename = str) -> None:
            try:
                for kind, shards in tensors.items():
                    # A run may gain or lose a reference model when it resumes.
                    if kind != INITIAL or (shards and kind in files.values()):
                        _read([folder / name for name in files if files[name] == kind], shards, rename)
            except UserError:
                raise
            except _UNREADABLE as error:  # in a checkpoint without checksums
                raise UserError(
                    f"{folder} is damaged ({first_line(error)}). Move it away to use the one before."
                ) from None

        def read_rollout(later: int) -> list[Trajectory]:
            names = sorted(name for name in files if files[name] == _rollout_kind(later))
            return self.mesh.on_rank_zero(lambda: [t for name in names for t in load_trajectories(folder / name)])

        def weight_names() -> set[str]:
            return {name for file in files if files[file] == "weights" for name in _tensor_names(folder / file)}

        return SavedCheckpoint(step, metadata, read_into, frozenset(files.values()), read_rollout, weight_names)

    def fingerprints(self) -> dict[str, str | None]:
        """Of what the run began with, from its newest checkpoint that tells. No tensor is read."""

        def read() -> dict[str, str | None]:
            for step in reversed(self.steps()):
                with suppress(*_UNREADABLE):
                    return dict(_read_record(self.path(step), step)["numbers"]["inputs"])
            return {}

        return self.mesh.on_rank_zero(read)

    def set_aside(self, step: int) -> Path:
        """Renames a damaged checkpoint, so that it is neither loaded nor counted among those to keep."""
        target = self.folder / f"damaged-{self.path(step).name}"

        def rename() -> None:
            remove(target)
            self.path(step).rename(target)

        self.mesh.on_rank_zero(rename)
        return target

    def _prepare(self) -> None:
        """Makes the folder, and removes unfinished saves."""
        self.folder.mkdir(exist_ok=True)
        for leftover in self.folder.glob(".step-*"):
            remove(leftover)

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}"


def _write(shards: Mapping[str, TensorShard], file: Path) -> None:
    layout = json.dumps({name: (shard.offsets, shard.shape, shard.local.shape) for name, shard in shards.items()})
    tensors = {name: shard.local.contiguous() for name, shard in shards.items()}
    tensors |= {name + _ABSMAX: shard.absmax for name, shard in shards.items() if isinstance(shard, QuantizedShard)}
    save_file(tensors, file, {"places": layout})


def _tensor_names(file: Path) -> list[str]:
    with safe_open(file, "pt") as tensors:
        return list(tensors.keys())


def _rollout_kind(step: int) -> str:
    return f"rollout-{step:06d}"


def _rollout_files(rollouts: Sequence[Rollout]) -> list[tuple[str, str, Sequence[Trajectory]]]:
    """The name, the kind and the trajectories of each file."""
    files: list[tuple[str, str, Sequence[Trajectory]]] = []
    for rollout in rollouts:
        kind, size = _rollout_kind(rollout.step), TRAJECTORIES_PER_FILE
        for number, start in enumerate(range(0, len(rollout.trajectories), size)):
            files.append((f"{kind}-{number:05d}.safetensors", kind, rollout.trajectories[start : start + size]))
    return files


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


@dataclass(frozen=True)
class _StoredShard:
    """A shard in an open file."""

    file: Any
    name: str
    slices: tuple[slice, ...]  # of the full tensor

    def overlap(self, shard: TensorShard) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
        """Where the elements that both have lie in this one, and in the other."""
        source, target = [], []
        for stored, own in zip(self.slices, shard.slices, strict=True):
            low = max(stored.start, own.start)
            high = max(min(stored.stop, own.stop), low)
            source.append(slice(low - stored.start, high - stored.start))
            target.append(slice(low - own.start, high - own.start))
        return tuple(source), tuple(target)

    def read(self, part: tuple[slice, ...]) -> Tensor:
        return self.file.get_slice(self.name)[part] if part else self.file.get_tensor(self.name)

    def quantized(self) -> tuple[Tensor, Tensor]:
        return self.file.get_tensor(self.name), self.file.get_tensor(self.name + _ABSMAX)


@torch.no_grad()
def _read(files: list[Path], shards: Mapping[str, TensorShard], rename: Rename) -> None:
    mismatch = UserError("The checkpoint's weights do not fit model.name. Use the model that the run began with.")
    sources: dict[str, list[_StoredShard]] = {name: [] for name in shards}
    with ExitStack() as stack:
        for file in (stack.enter_context(safe_open(path, "pt")) for path in files):
            for its_name, (offsets, shape, sizes) in json.loads(file.metadata()["places"]).items():
                if (name := its_name if its_name in shards else rename(its_name)) is None:
                    continue
                if name not in shards or tuple(shape) != shards[name].shape:
                    raise mismatch
                slices = tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))
                sources[name].append(_StoredShard(file, its_name, slices))
        for name, shard in shards.items():
            counts = {index: shard.local[each.overlap(shard)[1]].numel() for index, each in enumerate(sources[name])}
            if sum(counts.values()) < shard.local.numel():
                raise mismatch
            overlapping = [sources[name][index] for index, count in counts.items() if count]
            if isinstance(shard, QuantizedShard):
                _read_quantized(overlapping, shard)
                continue
            for stored in overlapping:
                source, target = stored.overlap(shard)
                shard.local[target].copy_(stored.read(source))


def _read_quantized(overlapping: list[_StoredShard], shard: QuantizedShard) -> None:
    """In another layout the blocks differ, so the shard is put together in float32 and quantized again."""
    if [stored.slices for stored in overlapping] == [shard.slices]:
        codes, absmax = overlapping[0].quantized()
    else:
        values = torch.empty(shard.local.shape, dtype=torch.float32, device="cpu")
        for stored in overlapping:
            (codes, absmax), (source, target) = stored.quantized(), stored.overlap(shard)
            values[target] = shard.codebook.decode(codes.view(-1), absmax).view(codes.shape)[source]
        codes, absmax = shard.codebook.encode(values.view(-1))
    shard.local.copy_(codes.view(shard.local.shape))
    shard.absmax.copy_(absmax)
