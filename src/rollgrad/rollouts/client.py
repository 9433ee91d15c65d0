"""Calls an engine from the right ranks and thread. A call blocks, unless sampling overlaps with training."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import count
from typing import Any

from rollgrad.engines import Engine, Request, SamplingParams
from rollgrad.parallel import Mesh
from rollgrad.records import Trajectory
from rollgrad.rollouts.episodes import Turns

Pending = Callable[[], list[Trajectory]]  # waits for the result
# Takes new requests, samples for a while, and returns those that have finished, numbered from 0 in the order given.
EngineStep = Callable[[Sequence[Request]], dict[int, list[Trajectory]]]


class EngineClient:
    """The one caller of an engine, which it owns. All ranks make the same calls, and all get every trajectory."""

    def __init__(self, engine: Engine, mesh: Mesh, *, overlap: bool = False) -> None:
        """With `overlap`, a remote engine works through its jobs in a background thread while training goes on."""
        self.engine, self._mesh, self._overlap = engine, mesh, overlap
        self._thread = ThreadPoolExecutor(1, "rollgrad-engine")
        self._version: int | None = None

    def submit(self, requests: Sequence[Request], params: SamplingParams, version: int) -> Pending:
        return self._start(lambda _: self.engine.generate(requests, params, version), version)

    def submit_turns(self, turns: Turns, params: SamplingParams, version: int, *, lockstep: bool) -> Pending:
        """Every turn is sampled from the same weights. In `lockstep`, all requests end before the next are made."""
        numbers, order = dict[int, int](), count()  # by the engine's ids

        def step(requests: Sequence[Request]) -> dict[int, list[Trajectory]]:
            for request in requests:
                numbers[self.engine.add_request(request, request.params_for(params), version)] = next(order)
            return {numbers.pop(key): replies for key, replies in self.engine.step(drain=lockstep).items()}

        def job(mesh: Mesh) -> list[Trajectory]:
            try:
                return run_turns(turns, step, mesh)
            finally:
                if numbers:
                    self.engine.abort()

        return self._start(job, version)

    def sleep(self) -> None:
        """Leaves the memory to the learner. The next job wakes the engine, with the weights as they are then."""
        if self._version is not None and not (self.engine.remote and self._overlap):
            self._version = None
            self.engine.sleep()

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self.engine.close()
        self._thread.shutdown()

    def _start(self, job: Callable[[Mesh], list[Trajectory]], version: int) -> Pending:
        """`job` is given the ranks that run it."""
        if version != self._version:
            self.engine.update_weights(version)
            self._version = version
        if not self.engine.remote:
            try:
                return job(self._mesh).copy
            finally:  # at once, as it wakes cheaply and a reward model may need the memory
                self.sleep()
        if not self._overlap:  # in the main thread, where the user's code can be seeded and interrupted
            return self._mesh.on_rank_zero(partial(job, Mesh())).copy
        future = self._thread.submit(job, Mesh()) if self._mesh.is_rank_zero else None
        return lambda: self._mesh.on_rank_zero(lambda: future.result() if future else [])


def run_turns(turns: Turns, step: EngineStep, mesh: Mesh) -> list[Trajectory]:
    """Samples what `turns` asks for, to its end. Rank 0 runs the episodes, and all the ranks of `mesh` sample."""

    def advance(replies: Any) -> tuple[list[Request] | None, list[Trajectory]]:
        try:
            return turns.send(replies), []
        except StopIteration as end:
            return None, end.value

    with closing(turns):
        requests, trajectories = mesh.on_rank_zero(partial(advance, None))
        while requests is not None:
            requests, trajectories = mesh.on_rank_zero(partial(advance, step(requests)))
    return trajectories


def answering(generate: Callable[[Request], list[Trajectory]]) -> EngineStep:
    """A stand-in for an engine, which answers each request at once."""
    numbers = count()
    return lambda requests: {next(numbers): generate(request) for request in requests}
