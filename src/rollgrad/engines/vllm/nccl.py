"""Weight sync from GPU to GPU, by vLLM's `nccl` transfer. The trainer is rank 0, followed by each server's workers."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from importlib import import_module
from itertools import accumulate, zip_longest
from typing import Any
from urllib.parse import urlsplit

import torch
from torch import Tensor

from rollgrad.config.vllm import VllmConfig
from rollgrad.engines.vllm.launch import ServerSpec, free_port, is_loopback
from rollgrad.engines.vllm.server import RESUME, Server
from rollgrad.engines.vllm.weight_sync import Snapshot
from rollgrad.errors import UserError, first_line
from rollgrad.event_loop import gather_or_cancel, to_daemon_thread

_UPDATING = "rollgrad-updating"  # a server's weight version from the start of an update to its finish


class Broadcaster:
    """The trainer's end of the group: all that needs a GPU and vLLM's own code."""

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise UserError("rollout.vllm.transfer=nccl needs a GPU. Without one, use transfer=files.")
        try:
            self._trainer_init = import_module("vllm.distributed.weight_transfer.nccl_common").trainer_init
        except Exception as error:  # beside another torch or transformers than it wants, vLLM fails in many ways
            raise UserError(
                "rollout.vllm.transfer=nccl needs the servers' version of vLLM in the trainer's own Python, where it "
                f"does not import ({first_line(error)}). vLLM 0.32 pins torch, and needs transformers below 5.20. "
                "Install rollgrad into the servers' environment and train from there, or use transfer=files."
            ) from None
        self._device = torch.device("cuda", torch.cuda.current_device())  # each new thread starts on device 0
        self._group: Any = None

    def join(self, rendezvous: dict[str, Any]) -> None:
        with torch.cuda.device(self._device):
            self._group = self._trainer_init(rendezvous)

    def send(self, tensors: Iterable[Tensor]) -> None:
        with torch.cuda.device(self._device):
            stream = torch.cuda.current_stream()
            for tensor in tensors:
                self._group.broadcast(tensor.detach().to(self._device).contiguous(), src=0, stream=stream)
            stream.synchronize()


def check_nccl(settings: VllmConfig, spec: ServerSpec) -> None:
    if spec.lora_rank is not None:
        raise UserError("vLLM loads adapters from files only. Set rollout.vllm.transfer=files.")
    if not settings.urls and not settings.command and "CUDA_VISIBLE_DEVICES" not in settings.env:
        raise UserError("NCCL needs the server on GPUs of its own. Set rollout.vllm.env.CUDA_VISIBLE_DEVICES.")
    if not settings.changed("nccl_host") and not all(is_loopback(urlsplit(u).hostname or "") for u in settings.urls):
        raise UserError("Servers on other machines must reach the trainer. Set rollout.vllm.nccl_host to its address.")


class NcclTransfer:
    """No request is tried twice: a repeated collective would wait for ever."""

    def __init__(self, servers: Sequence[Server], settings: VllmConfig, broadcaster: Broadcaster) -> None:
        self._servers, self._settings, self._broadcaster = servers, settings, broadcaster
        self._joined = False

    async def send(self, snapshot: Snapshot, label: str) -> None:
        if snapshot.tensors is None or snapshot.shapes is None:
            raise ValueError("transfer=nccl needs the snapshot's tensors and shapes.")
        if not self._joined:
            await gather_or_cancel(map(_finish_interrupted_update, self._servers))
            await self._join()
        # No tied head: on a GPU it shares the embeddings' memory, and vLLM refuses one that arrives alone.
        update = {
            "names": list(snapshot.shapes),
            "dtype_names": [str(dtype).removeprefix("torch.") for _, dtype in snapshot.shapes.values()],
            "shapes": [list(shape) for shape, _ in snapshot.shapes.values()],
        }
        await gather_or_cancel(self._post("/update_weight_version", {"new_version": _UPDATING}))
        await gather_or_cancel(self._post("/start_weight_update", {}))
        receiving = self._post("/update_weights", {"update_info": update})
        await self._run_collective(receiving, lambda: self._broadcaster.send(_as_announced(snapshot)))
        await gather_or_cancel(self._post("/finish_weight_update", {"weight_version": label}))

    async def release(self) -> None:
        if self._joined:
            await gather_or_cancel(self._post("/shutdown_weight_transfer_engine", {}))

    async def _join(self) -> None:
        sizes = await gather_or_cancel(server.call("/get_world_size") for server in self._servers)
        *offsets, world = accumulate((size["world_size"] for size in sizes), initial=1)
        host = self._settings.nccl_host
        group = {
            "master_address": host,
            "master_port": free_port(host, 0, "rollout.vllm.nccl_host"),
            "world_size": world,
        }
        joining = [
            server.call(
                "/init_weight_transfer_engine",
                {"init_info": group | {"rank_offset": offset, "packed": False}},
                retry=False,
            )
            for server, offset in zip(self._servers, offsets, strict=True)
        ]
        await self._run_collective(joining, lambda: self._broadcaster.join(group))
        self._joined = True

    def _post(self, path: str, body: dict[str, Any]) -> list[Awaitable[Any]]:
        return [server.call(path, body, retry=False) for server in self._servers]

    async def _run_collective(self, theirs: Sequence[Awaitable[Any]], ours: Callable[[], None]) -> None:
        """Both sides block until the other takes part."""
        try:
            async with asyncio.timeout(self._settings.timeout):
                await gather_or_cancel([*theirs, to_daemon_thread(ours)])
        except TimeoutError:
            raise UserError(
                f"The NCCL transfer to vLLM did not end in {self._settings.timeout:g} s. Check rollout.vllm.nccl_host "
                f"and start the servers again, or use transfer=files.\n{RESUME}"
            ) from None


async def _finish_interrupted_update(server: Server) -> None:
    """If a trainer died during an update, the server refuses to start another until that one is finished.

    It is not simply tried, as vLLM reads only the first worker's reply to a call that fails, and leaves the others.
    """
    if (await server.call("/weight_info") or {}).get("weight_version") == _UPDATING:
        await server.call("/finish_weight_update", {}, retry=False, allow=[500])  # unless it has ended with an error


def _as_announced(snapshot: Snapshot) -> Iterator[Tensor]:
    """The servers size their buffers from `shapes`: any other tensor would hang them, or load as garbage."""
    for sent, announced in zip_longest(snapshot.tensors or (), (snapshot.shapes or {}).items()):
        found = sent and (sent[0], (sent[1].shape, sent[1].dtype))
        if found != announced:
            raise ValueError(f"The snapshot's tensors have {found} where its shapes have {announced}.")
        yield sent[1]
