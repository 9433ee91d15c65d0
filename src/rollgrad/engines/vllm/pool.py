"""The servers of a run, as rank 0 sees them: it sends them weights, and spreads requests over them."""

import asyncio
import logging
import secrets
import threading
from collections.abc import Coroutine, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import reduce
from math import ceil
from typing import Any, TypeVar

import torch

from rollgrad.config.vllm import VllmConfig, check_sampling
from rollgrad.engines.protocol import Request, SamplingParams
from rollgrad.engines.vllm import nccl
from rollgrad.engines.vllm.completions import Endpoint, sample
from rollgrad.engines.vllm.gpus import plan_servers
from rollgrad.engines.vllm.launch import ServerProcess, ServerSpec
from rollgrad.engines.vllm.server import RESUME, Capabilities, Server, read_capabilities
from rollgrad.engines.vllm.weight_check import WeightCheck, probe_ids
from rollgrad.engines.vllm.weight_sync import AdapterTransfer, CheckpointTransfer, Snapshot
from rollgrad.errors import UserError
from rollgrad.event_loop import cancel_tasks, gather_or_cancel
from rollgrad.records import Trajectory

log = logging.getLogger(__name__)

T = TypeVar("T")

CLOSED = "The vLLM engine is closed."


class ServerPool:
    """Talks to the servers from a thread of its own, so that requests go on between calls.

    `sync` comes first, and again after `sleep`. Both need that no request is under way. `close` may come from any
    thread at any time.
    """

    def __init__(self, settings: VllmConfig, spec: ServerSpec) -> None:
        self._settings, self._spec = settings, spec
        self.probe_ids = probe_ids(spec)  # a fixed sequence; each `Snapshot` carries its log-probs
        self._processes: list[ServerProcess] = []
        self._asleep = False  # until all of a wake-up has succeeded
        self._servers: list[Server] = []
        self._endpoints: list[Endpoint] = []  # empty unless the last sync was verified
        self._transfer = self._choose_transfer()
        self._loop, self._lock, self._closed = asyncio.new_event_loop(), threading.Lock(), False
        self._thread = threading.Thread(target=self._loop.run_forever, name="rollgrad-vllm", daemon=True)
        self._thread.start()
        try:
            self._servers.extend(Server(url, settings) for url in settings.urls)
            for plan in () if settings.urls else plan_servers(settings, spec):
                self._processes.append(process := ServerProcess(*plan))
                self._servers.append(Server(process.url, settings, process))
            self._capabilities = self._run(gather_or_cancel(map(self._connect, self._servers)))
            if spec.sleep_level:  # the trainer may need the memory before it samples, as to read a checkpoint
                self.sleep()
        except BaseException:
            self.close()
            raise
        self._slots = asyncio.Semaphore(settings.concurrency * len(self._servers))
        self._loads = [0] * len(self._servers)  # how many prompts each has in flight
        self._checks = [
            WeightCheck(spec.dtype == "float32" and c.dtype == torch.float32 and not c.quantized, settings.tolerance)
            for c in self._capabilities
        ]
        self.max_length = min(each.max_length for each in self._capabilities)
        # The narrowest that loses nothing on any server.
        self.dtype = reduce(torch.promote_types, (each.dtype for each in self._capabilities))

    def sync(self, snapshot: Snapshot) -> None:
        """Wakes every server, gives it these weights, and verifies that it has them."""
        if snapshot.probe_ids != self.probe_ids or len(snapshot.probe_logprobs) != len(self.probe_ids) - 1:
            raise ValueError("A snapshot needs the pool's probe_ids, and a log-prob for each but the first.")
        self._run(self._sync(snapshot))

    def submit(self, requests: Sequence[tuple[Request, SamplingParams]]) -> list[Future[list[Trajectory]]]:
        """Starts sampling from the weights of the last sync. Call `check_weights` before using a result."""
        for _, params in requests:
            check_sampling(params.sampler.temperature, params.sampler.top_p, params.sampler.min_p)
        if not self._endpoints:
            raise RuntimeError("The servers' weights are unknown: call sync first.")
        # A group stays on one server, which then computes its prompt once, unless that leaves servers idle.
        parts = ceil(max(self._loads.count(0), 1) / max(len(requests), 1))
        sizes = [(request.n, len(request.prompt_ids)) for request, _ in requests]
        largest_first = sorted(range(len(requests)), key=sizes.__getitem__, reverse=True)
        futures = {index: self._start(self._sample(*requests[index], parts)) for index in largest_first}
        return [futures[index] for index in range(len(requests))]

    def check_weights(self) -> None:
        """Checks that no server has lost the weights of the last sync."""
        self._run(_check_weight_versions(self._endpoints))

    def sleep(self) -> None:
        """Has the servers free their GPU memory, until the next sync."""
        if not self._asleep:
            self._asleep, self._endpoints = True, []
            path = f"/sleep?level={self._spec.sleep_level}"
            self._run(gather_or_cancel(server.call(path, {}) for server in self._servers))

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
        try:
            asyncio.run_coroutine_threadsafe(self._disconnect(), self._loop).result()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            for process in self._processes:  # each takes seconds to end
                process.terminate()
            for process in self._processes:
                process.stop()
            self._thread.join()
            self._loop.close()

    def _start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:  # so that `close` either prevents it or cancels it
            if self._closed:
                coroutine.close()
                raise RuntimeError(CLOSED)
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = self._start(coroutine)
        try:
            return future.result()
        except CancelledError:
            raise RuntimeError(CLOSED) from None
        finally:
            future.cancel()  # after Ctrl-C

    def _choose_transfer(self) -> CheckpointTransfer | AdapterTransfer | nccl.NcclTransfer:
        if self._settings.transfer == "nccl":
            nccl.check_nccl(self._settings, self._spec)
            return nccl.NcclTransfer(self._servers, self._settings, nccl.Broadcaster())
        return CheckpointTransfer(self._servers) if self._spec.lora_rank is None else AdapterTransfer(self._servers)

    async def _connect(self, server: Server) -> Capabilities:
        await server.wait_until_ready()
        return await read_capabilities(server, self._spec, self._settings.transfer)

    async def _disconnect(self) -> None:
        await cancel_tasks(asyncio.all_tasks() - {asyncio.current_task()})
        if not self._processes:
            with suppress(UserError, TimeoutError):
                await asyncio.wait_for(self._transfer.release(), 1)
        await gather_or_cancel(server.close() for server in self._servers)

    async def _sync(self, snapshot: Snapshot) -> None:
        self._endpoints = []
        label = f"rollgrad-{snapshot.version}-{secrets.token_hex(6)}"
        await self._wake("weights")
        await self._transfer.send(snapshot, label)
        await self._wake("kv_cache")  # only now, as loading needs memory too
        self._asleep = False

        async def verified(server: Server, capabilities: Capabilities, check: WeightCheck) -> Endpoint:
            await server.call("/reset_prefix_cache", {})
            if self._spec.images:  # it holds what the tower made of images under the old weights
                await server.call("/reset_encoder_cache", {})
            await server.call("/update_weight_version", {"new_version": label})
            model = capabilities.model if self._spec.lora_rank is None else label
            endpoint = Endpoint(server, capabilities, snapshot.version, model, label, self._spec)
            difference = await check.verify(endpoint, snapshot)
            log.debug("%s has version %d: log-probs within %.2g.", server.url, snapshot.version, difference)
            return endpoint

        self._endpoints = await gather_or_cancel(map(verified, self._servers, self._capabilities, self._checks))

    async def _wake(self, tag: str) -> None:
        if not self._asleep:
            return
        try:  # not tried twice: vLLM would map again the memory that it had got before it failed
            await gather_or_cancel(server.call(f"/wake_up?tags={tag}", {}, retry=False) for server in self._servers)
        except UserError as error:
            raise UserError(
                f"{error}\nIf it ran out of memory, give it a lower --gpu-memory-utilization in rollout.vllm.args."
            ) from None

    async def _sample(self, request: Request, params: SamplingParams, parts: int) -> list[Trajectory]:
        size = max(ceil(request.n / parts), 1)
        shares = (request.members[start : start + size] for start in range(0, request.n, size))
        sampled = await gather_or_cancel(self._sample_share(request, share, params) for share in shares)
        return [trajectory for share in sampled for trajectory in share]

    async def _sample_share(self, request: Request, members: range, params: SamplingParams) -> list[Trajectory]:
        async with self._slots:
            index = self._loads.index(min(self._loads))
            self._loads[index] += 1
            try:
                return await sample(self._endpoints[index], request, members, params)
            finally:
                self._loads[index] -= 1


async def _check_weight_versions(endpoints: Sequence[Endpoint]) -> None:
    """A server that was restarted answers as if nothing had happened, with the weights that it first loaded."""
    replies = await gather_or_cancel(endpoint.server.call("/weight_info") for endpoint in endpoints)
    for endpoint, reply in zip(endpoints, replies, strict=True):
        if (reply or {}).get("weight_version") != endpoint.cache_salt:
            raise endpoint.server.failure(
                "has lost this run's weights: it was restarted, or another run uses it.",
                f"Give each run servers of its own. {RESUME}",
                with_log=False,
            )
