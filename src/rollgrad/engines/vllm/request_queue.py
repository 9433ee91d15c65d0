"""Orders requests and weight syncs: the requests for one version end before the servers get the next."""

import shutil
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from queue import Empty, SimpleQueue

from rollgrad.engines.protocol import Request, SamplingParams
from rollgrad.engines.vllm.pool import CLOSED, ServerPool
from rollgrad.engines.vllm.weight_sync import Snapshot
from rollgrad.records import Trajectory

_STEP_SECONDS = 0.005  # how long a step waits for a request to finish, and so holds up the episodes' async calls


@dataclass(frozen=True)
class _Waiting:
    id: int
    request: Request
    params: SamplingParams
    version: int


class RequestQueue:
    """Rank 0's side of the engine. `add_snapshot` may come from another thread than `add_request` and `step`."""

    def __init__(self, pool: ServerPool) -> None:
        self._pool, self._ids = pool, count()
        self._unsent: deque[Snapshot] = deque()
        self._sent_folder: Path | None = None
        self._sync_error: Exception | None = None
        self._waiting: deque[_Waiting] = deque()
        self._running: dict[Future[list[Trajectory]], int] = {}
        self._done: SimpleQueue[Future[list[Trajectory]]] = SimpleQueue()

    def add_snapshot(self, snapshot: Snapshot) -> None:
        """It is sent with the first request for its version."""
        self._unsent.append(snapshot)

    def add_request(self, request: Request, params: SamplingParams, version: int) -> int:
        self._waiting.append(waiting := _Waiting(next(self._ids), request, params, version))
        return waiting.id

    def step(self, *, drain: bool = False) -> dict[int, list[Trajectory]]:
        finished: dict[int, list[Trajectory]] = {}
        try:
            while self._waiting or self._running:
                self._dispatch()
                if new := self._collect(drain):
                    self._pool.check_weights()
                finished |= new
                if not drain:
                    break
        except BaseException:
            self.abort()
            raise
        return finished

    def abort(self) -> None:
        for future in self._running:
            future.cancel()
        self._waiting, self._running, self._done = deque(), {}, SimpleQueue()

    def _dispatch(self) -> None:
        """Starts the waiting requests, up to the first that needs newer weights."""
        if self._waiting and not self._running:
            self._sync(self._waiting[0].version)
        ready = []
        while self._waiting and not self._is_unsent(self._waiting[0].version):
            ready.append(self._waiting.popleft())
        if ready:
            futures = self._pool.submit([(each.request, each.params) for each in ready])
            for each, future in zip(ready, futures, strict=True):
                self._running[future] = each.id
                future.add_done_callback(self._done.put)

    def _collect(self, drain: bool) -> dict[int, list[Trajectory]]:
        finished: dict[int, list[Trajectory]] = {}
        while self._running:
            try:
                future = self._done.get(timeout=None if drain else 0 if finished else _STEP_SECONDS)
            except Empty:
                break
            if future.cancelled():
                raise RuntimeError(CLOSED)
            finished[self._running.pop(future)] = future.result()
        return finished

    def _is_unsent(self, version: int) -> bool:
        return bool(self._unsent) and self._unsent[0].version <= version

    def _sync(self, version: int) -> None:
        while self._is_unsent(version):
            try:
                self._pool.sync(self._unsent[0])
                self._sync_error = None
            except Exception as error:  # not tried again for the next requests: a repeated NCCL transfer would hang
                self._sync_error = error
            if self._sent_folder:
                shutil.rmtree(self._sent_folder, ignore_errors=True)
            self._sent_folder = self._unsent.popleft().folder
        if self._sync_error:
            raise self._sync_error
