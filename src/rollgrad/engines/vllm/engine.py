"""The vLLM engine: samples from servers, and keeps their weights those of the trainer."""

import asyncio
import logging
import secrets
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from math import ceil

from rollgrad.config.vllm import VllmConfig
from rollgrad.engines.requests import Decoding
from rollgrad.engines.vllm import nccl
from rollgrad.engines.vllm.abilities import Abilities, checked_abilities
from rollgrad.engines.vllm.calls import Calls, together
from rollgrad.engines.vllm.completions import Target, check_sampler, sample
from rollgrad.engines.vllm.files import AdapterFiles, FullFiles
from rollgrad.engines.vllm.policy import Served, Snapshot
from rollgrad.engines.vllm.probe import Probe, probe_ids
from rollgrad.engines.vllm.process import ServerProcess
from rollgrad.engines.vllm.server import RESUME, Server
from rollgrad.errors import UserError
from rollgrad.records import Completion, Request

log = logging.getLogger(__name__)


class VllmEngine:
    """Call `sync` and `generate` one at a time, `sync` first. `close` may come from any thread at any time."""

    def __init__(self, settings: VllmConfig, served: Served) -> None:
        self._settings, self._served = settings, served
        self._probe_ids = probe_ids(served)
        self._process: ServerProcess | None = None
        self._servers: list[Server] = []
        self._targets: list[Target] = []  # empty unless the last sync was verified
        self._transfer = self._choose_transfer()
        self._calls = Calls()
        try:
            if not settings.urls:
                self._process = ServerProcess(settings, served)
            urls = [self._process.url] if self._process else settings.urls
            self._servers.extend(Server(url, settings, self._process) for url in urls)
            self._abilities = self._calls.run(together(map(self._connect, self._servers)))
        except BaseException:
            self.close()
            raise
        self._probes = [Probe(can.float32 and served.dtype == "float32", settings.tolerance) for can in self._abilities]

    @property
    def probe_ids(self) -> tuple[int, ...]:
        """The ids whose log-probs each `Snapshot` carries."""
        return self._probe_ids

    def sync(self, snapshot: Snapshot) -> None:
        """Gives every server these weights, and verifies that it has them."""
        if snapshot.probe_ids != self.probe_ids or len(snapshot.probe_logprobs) != len(self.probe_ids) - 1:
            raise ValueError("A snapshot needs engine.probe_ids, and a log-prob for each but the first.")
        self._calls.run(self._sync(snapshot))

    def generate(self, requests: Sequence[Request], decoding: Decoding) -> list[list[Completion]]:
        """For each request, its completions. The weights are those of the last sync."""
        check_sampler(decoding.sampler)
        return self._calls.run(self._generate(requests, decoding))

    def close(self) -> None:
        try:
            self._calls.close(self._disconnect)
        finally:
            if self._process:
                self._process.stop()

    def _choose_transfer(self) -> FullFiles | AdapterFiles | nccl.NcclTransfer:
        if self._settings.transfer == "nccl":
            nccl.check_nccl(self._settings, self._served)
            return nccl.NcclTransfer(self._servers, self._settings, nccl.Broadcaster())
        return FullFiles(self._servers) if self._served.lora_rank is None else AdapterFiles(self._servers)

    async def _connect(self, server: Server) -> Abilities:
        await server.wait_until_ready()
        return await checked_abilities(server, self._served, self._settings.transfer)

    async def _disconnect(self) -> None:
        if not self._process:
            with suppress(UserError, TimeoutError):
                await asyncio.wait_for(self._transfer.release(), 1)
        await together(server.close() for server in self._servers)

    async def _sync(self, snapshot: Snapshot) -> None:
        self._targets = []
        label = f"rollgrad-{snapshot.version}-{secrets.token_hex(6)}"
        await self._transfer.send(snapshot, label)

        async def verified(server: Server, abilities: Abilities, probe: Probe) -> Target:
            await server.call("/reset_prefix_cache", {})
            await server.call("/update_weight_version", {"new_version": label})
            target = Target(server, abilities, abilities.model if self._served.lora_rank is None else label, label)
            difference = await probe.verify(target, snapshot)
            log.debug("%s has version %d: log-probs within %.2g.", server.url, snapshot.version, difference)
            return target

        self._targets = await together(map(verified, self._servers, self._abilities, self._probes))

    async def _generate(self, requests: Sequence[Request], decoding: Decoding) -> list[list[Completion]]:
        if not self._targets:
            raise RuntimeError("The servers' weights are unknown: call sync before generate.")
        # A group stays on one server, which then computes its prompt once, unless that leaves servers idle.
        parts = ceil(len(self._targets) / max(len(requests), 1))
        jobs = [
            (index, range(request.samples)[start : start + size])
            for index, request in enumerate(requests)
            for size in [max(ceil(request.samples / parts), 1)]
            for start in range(0, request.samples, size)
        ]
        waiting = deque(sorted(jobs, key=lambda job: (len(job[1]), len(requests[job[0]].prompt)), reverse=True))
        done: dict[tuple[int, range], list[Completion]] = {}

        async def work(target: Target) -> None:
            while waiting:
                index, members = job = waiting.popleft()
                done[job] = await sample(target, requests[index], members, decoding)

        # The first jobs are dealt in turn, and the rest go to whichever server is free first.
        await together(work(t) for _ in range(min(self._settings.concurrency, len(jobs))) for t in self._targets)
        await together(map(_check_untouched, self._targets))
        groups: list[list[Completion]] = [[] for _ in requests]
        for job in jobs:
            groups[job[0]] += done[job]
        return groups


async def _check_untouched(target: Target) -> None:
    """A server that was restarted answers as if nothing had happened, with the weights that it first loaded."""
    if (await target.server.call("/weight_info") or {}).get("weight_version") != target.salt:
        raise target.server.failure(
            "has lost this run's weights: it was restarted, or another run uses it.",
            f"Give each run servers of its own. {RESUME}",
            with_log=False,
        )
