"""The servers of a run, as rank 0 sees them: it sends them weights, and spreads requests over them."""

import asyncio
import logging
import secrets
from collections import deque
from collections.abc import Coroutine, Sequence
from contextlib import closing, suppress
from math import ceil
from typing import Any, TypeVar

from rollgrad.config.vllm import VllmConfig
from rollgrad.engines.protocol import Request, SamplingParams
from rollgrad.engines.vllm import nccl
from rollgrad.engines.vllm.completions import Endpoint, check_sampler, sample
from rollgrad.engines.vllm.launch import ServerProcess, ServerSpec
from rollgrad.engines.vllm.server import RESUME, Capabilities, Server, read_capabilities
from rollgrad.engines.vllm.weight_check import WeightCheck, probe_ids
from rollgrad.engines.vllm.weight_sync import AdapterTransfer, CheckpointTransfer, Snapshot
from rollgrad.errors import UserError
from rollgrad.event_loop import EventLoop, cancel_tasks, gather_or_cancel
from rollgrad.records import Trajectory

log = logging.getLogger(__name__)

T = TypeVar("T")


class ServerPool:
    """Call `sync` and `generate` one at a time, `sync` first. `close` may come from any thread at any time."""

    def __init__(self, settings: VllmConfig, spec: ServerSpec) -> None:
        self._settings, self._spec = settings, spec
        self.probe_ids = probe_ids(spec)  # a fixed sequence; each `Snapshot` carries its log-probs
        self._process: ServerProcess | None = None
        self._servers: list[Server] = []
        self._endpoints: list[Endpoint] = []  # empty unless the last sync was verified
        self._transfer = self._choose_transfer()
        self._loop, self._closed = EventLoop(threaded=True), False
        try:
            if not settings.urls:
                self._process = ServerProcess(settings, spec)
            urls = [self._process.url] if self._process else settings.urls
            self._servers.extend(Server(url, settings, self._process) for url in urls)
            self._capabilities = self._run(gather_or_cancel(map(self._connect, self._servers)))
        except BaseException:
            self.close()
            raise
        float32 = spec.dtype == "float32"
        self._checks = [WeightCheck(float32 and each.float32, settings.tolerance) for each in self._capabilities]

    def sync(self, snapshot: Snapshot) -> None:
        """Gives every server these weights, and verifies that it has them."""
        if snapshot.probe_ids != self.probe_ids or len(snapshot.probe_logprobs) != len(self.probe_ids) - 1:
            raise ValueError("A snapshot needs the pool's probe_ids, and a log-prob for each but the first.")
        self._run(self._sync(snapshot))

    def generate(self, requests: Sequence[Request], params: SamplingParams) -> list[Trajectory]:
        """The trajectories of each request, in order. The weights are those of the last sync."""
        check_sampler(params.sampler)
        return self._run(self._generate(requests, params))

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            self._loop.cancel()
            with closing(self._loop):
                self._loop.run(self._disconnect())
        finally:
            if self._process:
                self._process.stop()

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        async def unless_closed() -> T:  # checked on the loop, so that `close` either prevents it or cancels it
            if self._closed:
                coroutine.close()
                raise asyncio.CancelledError
            return await coroutine

        with suppress(asyncio.CancelledError):
            return self._loop.run(unless_closed())
        raise RuntimeError("The vLLM engine is closed.")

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
        if not self._process:
            with suppress(UserError, TimeoutError):
                await asyncio.wait_for(self._transfer.release(), 1)
        await gather_or_cancel(server.close() for server in self._servers)

    async def _sync(self, snapshot: Snapshot) -> None:
        self._endpoints = []
        label = f"rollgrad-{snapshot.version}-{secrets.token_hex(6)}"
        await self._transfer.send(snapshot, label)

        async def verified(server: Server, capabilities: Capabilities, check: WeightCheck) -> Endpoint:
            await server.call("/reset_prefix_cache", {})
            await server.call("/update_weight_version", {"new_version": label})
            model = capabilities.model if self._spec.lora_rank is None else label
            endpoint = Endpoint(server, capabilities, snapshot.version, model, label)
            difference = await check.verify(endpoint, snapshot)
            log.debug("%s has version %d: log-probs within %.2g.", server.url, snapshot.version, difference)
            return endpoint

        self._endpoints = await gather_or_cancel(map(verified, self._servers, self._capabilities, self._checks))

    async def _generate(self, requests: Sequence[Request], params: SamplingParams) -> list[Trajectory]:
        if not self._endpoints:
            raise RuntimeError("The servers' weights are unknown: call sync before generate.")
        # A group stays on one server, which then computes its prompt once, unless that leaves servers idle.
        parts = ceil(len(self._endpoints) / max(len(requests), 1))
        jobs = [
            (index, range(request.n)[start : start + size])
            for index, request in enumerate(requests)
            for size in [max(ceil(request.n / parts), 1)]
            for start in range(0, request.n, size)
        ]
        waiting = deque(sorted(jobs, key=lambda job: (len(job[1]), len(requests[job[0]].prompt_ids)), reverse=True))
        done: dict[tuple[int, range], list[Trajectory]] = {}

        async def work(endpoint: Endpoint) -> None:
            while waiting:
                index, members = job = waiting.popleft()
                done[job] = await sample(endpoint, requests[index], members, params)

        # The first jobs go round-robin, and the rest go to whichever server is free first.
        await gather_or_cancel(
            work(endpoint) for _ in range(min(self._settings.concurrency, len(jobs))) for endpoint in self._endpoints
        )
        await gather_or_cancel(map(_check_weight_version, self._endpoints))
        return [trajectory for job in jobs for trajectory in done[job]]


async def _check_weight_version(endpoint: Endpoint) -> None:
    """A server that was restarted answers as if nothing had happened, with the weights that it first loaded."""
    if (await endpoint.server.call("/weight_info") or {}).get("weight_version") != endpoint.cache_salt:
        raise endpoint.server.failure(
            "has lost this run's weights: it was restarted, or another run uses it.",
            f"Give each run servers of its own. {RESUME}",
            with_log=False,
        )
