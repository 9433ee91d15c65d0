"""Sends Python objects between ranks, so that the ranks of a machine share one copy of their large arrays.

Arrays and CPU tensors are pickled out of band, into an unlinked file that each rank maps copy-on-write. A page takes a
rank's memory only once it is read, and is the same page for all. Between machines the bytes go over gloo, in chunks.
"""

import io
import logging
import os
import pickle
import shutil
import socket
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

log = logging.getLogger(__name__)

_INLINE_BYTES = 2**18  # a smaller object is sent as it is, in one collective
_CHUNK_BYTES = 2**24
_ALIGNMENT = 16
_RAM_FOLDER = Path("/dev/shm")
_RAM_FOLDER_RESERVE = 2**30  # left free for NCCL, which fails without room there. The figure is a guess


@dataclass(frozen=True)
class _Parcel:
    """What a rank says of its object at first."""

    sizes: list[int]  # of the pickle, then of each of its arrays
    inline: list[bytearray] | None  # their bytes, if they are few
    name: str  # for the file, if it is the first rank to need one

    @property
    def starts(self) -> list[int]:
        """Where each buffer starts in this rank's part of the file, and where that part ends."""
        return [0, *accumulate(map(_aligned, self.sizes))]


def all_gather(value: Any, group: Any) -> list[Any]:
    """Each rank's value. `group` is a gloo process group."""
    buffers, parcel = _wrap(value)
    return _unwrap(_all_gather_small(parcel, group), buffers, group)


def broadcast(value: Any, group: Any) -> Any:
    """The value of the group's first rank. That rank gets a small one back as it is."""
    buffers, parcel = _wrap(value if group.rank() == 0 else None)
    parcels = [parcel]
    dist.broadcast_object_list(parcels, group=group, group_src=0)
    return value if group.rank() == 0 and parcel.inline else _unwrap(parcels, buffers, group)[0]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickles a tensor as an array. Torch would copy all of its storage into the pickle, even for a view."""
        is_plain = type(value) is Tensor and value.is_cpu and value.layout == torch.strided
        if not is_plain or value.requires_grad or not value.numel():
            return NotImplemented
        flat = value.contiguous().as_strided([value.numel()], [1])
        return _tensor, (flat.view(torch.uint8).numpy(), value.dtype, tuple(value.shape))


def _tensor(data: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(data).view(dtype).view(shape)


def _wrap(value: Any) -> tuple[list[memoryview], _Parcel]:
    stream, arrays = io.BytesIO(), list[pickle.PickleBuffer]()
    _Pickler(stream, 5, buffer_callback=arrays.append).dump(value)
    buffers = [stream.getbuffer(), *(array.raw() for array in arrays)]
    sizes = list(map(len, buffers))
    if sum(sizes) <= _INLINE_BYTES:
        return buffers, _Parcel(sizes, list(map(bytearray, buffers)), "")
    return buffers, _Parcel(sizes, None, uuid.uuid4().hex)


def _unwrap(parcels: Sequence[_Parcel], own: list[memoryview], group: Any) -> list[Any]:
    large = {rank: parcel for rank, parcel in enumerate(parcels) if parcel.inline is None}
    shared = _through_file(large, own, group) if large and os.name == "posix" else None
    received = shared or _privately(large, own, group)
    by_rank = (parcel.inline or received[rank] for rank, parcel in enumerate(parcels))
    return [pickle.loads(buffers[0], buffers=buffers[1:]) for buffers in by_rank]


def _through_file(parcels: dict[int, _Parcel], own: list[memoryview], group: Any) -> dict[int, list[memoryview]] | None:
    """The buffers of each of these ranks. None on all ranks if any of them cannot write the file."""
    rank, ranks = group.rank(), group.size()
    *starts, size = accumulate((parcel.starts[-1] for parcel in parcels.values()), initial=_aligned(ranks))
    regions, failures = dict(zip(parcels, starts, strict=True)), list[str]()
    with ExitStack() as stack:
        path = file = None
        try:
            # With the machine's name, as a network file system would not show one machine what another has written.
            path = _folder(size) / f"rollgrad-{next(iter(parcels.values())).name}-{socket.gethostname()}"
            file = stack.enter_context(_open_own(path))
            file.seek(rank)  # each rank signs, and so learns which others share the file
            file.write(b"\1")
        except OSError as error:
            failures.append(error.strerror or str(error))
        try:
            if not _all_succeeded(failures, group):
                return None
        finally:
            if path and file:  # while it is still empty, so that a killed run leaves nothing behind
                with suppress(OSError):
                    path.unlink()
        assert file is not None
        file.seek(0)
        local = [index for index, signed in enumerate(file.read(ranks)) if signed]

        def write(position: int, data: memoryview) -> None:
            try:
                while data and not failures:
                    written = os.pwrite(file.fileno(), data, position)
                    position, data = position + written, data[written:]
            except OSError as error:  # the other ranks are waiting in a collective
                failures.append(error.strerror or str(error))

        if rank in parcels:
            for start, buffer in zip(parcels[rank].starts, own, strict=False):
                write(regions[rank] + start, buffer)
        if len(local) < ranks:
            for source, parcel in parcels.items():
                for start, chunk in _broadcast_chunks(parcel, own, source, group):
                    if rank == local[0] and source not in local:
                        write(regions[source] + start, chunk)
        write(size, memoryview(b"\0"))  # so that the file reaches past the last buffer's padding
        if not _all_succeeded(failures, group):
            return None
        mapped = _map(file, size)
    return {source: _split(mapped[regions[source] :], parcel) for source, parcel in parcels.items()}


def _open_own(path: Path) -> BinaryIO:
    """Opens or creates a file that no other user can have written, as what it holds will be unpickled."""
    file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b", buffering=0)
    if os.fstat(file.fileno()).st_uid != os.geteuid():
        file.close()
        raise PermissionError(f"a file in {path.parent} belongs to another user")
    return file


def _map(file: BinaryIO, size: int) -> memoryview:
    """The file's start, copy-on-write. Python's own mmap would keep a descriptor open for as long as an array lives."""
    try:
        return torch.from_file(f"/dev/fd/{file.fileno()}", False, size, dtype=torch.uint8, device="cpu").numpy().data
    except RuntimeError:  # there is no /dev/fd, or the file system cannot map
        file.seek(0)
        return np.fromfile(file, np.uint8, size).data


def _privately(parcels: dict[int, _Parcel], own: list[memoryview], group: Any) -> dict[int, list[memoryview]]:
    received = {}
    for source, parcel in parcels.items():
        memory = np.empty(parcel.starts[-1], np.uint8).data
        for start, chunk in _broadcast_chunks(parcel, own, source, group):
            memory[start : start + len(chunk)] = chunk
        received[source] = _split(memory, parcel)
    return received


def _broadcast_chunks(
    parcel: _Parcel, own: list[memoryview], source: int, group: Any
) -> Iterator[tuple[int, memoryview]]:
    """The source's part of the file, in chunks with their positions. Each is valid until the next."""
    starts, index = parcel.starts, 0
    space = np.zeros(min(_CHUNK_BYTES, starts[-1]), np.uint8)
    for low in range(0, starts[-1], _CHUNK_BYTES):
        chunk = space[: starts[-1] - low]
        while group.rank() == source and starts[index] < low + len(chunk):
            data = own[index][max(low - starts[index], 0) : low + len(chunk) - starts[index]]
            position = max(starts[index] - low, 0)
            chunk.data[position : position + len(data)] = data
            if starts[index + 1] > low + len(chunk):
                break
            index += 1
        dist.broadcast(torch.from_numpy(chunk), group=group, group_src=source)
        yield low, chunk.data


def _split(memory: memoryview, parcel: _Parcel) -> list[memoryview]:
    return [memory[start : start + size] for start, size in zip(parcel.starts, parcel.sizes, strict=False)]


def _folder(size: int) -> Path:
    """The RAM disk if it has room to spare. In a container it is often tiny."""
    with suppress(OSError):
        if shutil.disk_usage(_RAM_FOLDER).free > 2 * size + _RAM_FOLDER_RESERVE and os.access(_RAM_FOLDER, os.W_OK):
            return _RAM_FOLDER
    return Path(tempfile.gettempdir())


def _all_succeeded(failures: list[str], group: Any) -> bool:
    failure = max(_all_gather_small(max(failures, default=""), group))
    if failure and group.rank() == 0:
        _warn_once(failure)
    return not failure


@cache
def _warn_once(failure: str) -> None:
    log.warning(
        "The ranks cannot share memory (%s), so each holds its own copy of the rollout. Enlarge %s, or set TMPDIR to a "
        "local folder with free space.",
        failure,
        _RAM_FOLDER,
    )


def _all_gather_small(value: Any, group: Any) -> list[Any]:
    values = [value] * group.size()
    dist.all_gather_object(values, value, group)
    return values


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
