"""Replays a decode step as a CUDA graph, so that its hundreds of small kernels cost one launch."""

import logging
from collections.abc import Callable, Hashable
from functools import cached_property

import torch
from torch import Tensor

from rollgrad import fast_paths
from rollgrad.errors import first_line
from rollgrad.hardware import is_out_of_memory

log = logging.getLogger(__name__)

DecodeStep = Callable[[], Tensor]


class CudaGraphs:
    """A graph for each step shape. A step must read only tensors that outlive it, and be safe to run twice."""

    def __init__(self) -> None:
        self.failed = False  # the model cannot be captured, so no later step tries
        self._replays: dict[Hashable, DecodeStep | None] = {}  # None: there was no memory for its graph
        self._pool: tuple[int, int] | None = None
        self._warned_of_memory = False

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        # The allocator reuses a block only on the stream that it was made on, so graphs that share a pool share this.
        return torch.cuda.Stream()

    def clear(self) -> None:
        """A graph holds the addresses of one cache and one set of weights, and must not outlive them."""
        self._replays.clear()
        self._pool = None

    def run(self, shape: Hashable, step: DecodeStep) -> Tensor:
        if shape in self._replays:
            if replay := self._replays[shape]:
                fast_paths.used.add("cuda_graphs")
            return (replay or step)()
        expected = step()
        if not self.failed:
            try:
                replay = self.capture(step)
                if not (replay() - expected).nan_to_num().norm() <= 1e-2 * expected.nan_to_num(0, 0, 0).norm():
                    raise ArithmeticError("a replay gives other logits")
                self._replays[shape] = replay
            except Exception as error:
                self._give_up(shape, error)
        return expected

    def _give_up(self, shape: Hashable, error: Exception) -> None:
        if not _lacks_memory(error):
            self.failed = True
            log.warning("CUDA graphs failed their check (%s). Decoding runs without them.", first_line(error))
            return
        self._replays[shape] = None
        if not self._warned_of_memory:
            self._warned_of_memory = True
            log.warning(
                "A CUDA graph did not fit in memory. Its batch size decodes without one until the next rollout."
            )

    def capture(self, step: DecodeStep) -> DecodeStep:
        # Libraries set up their workspaces on a stream's first use, which cannot happen during a capture.
        stream = self._stream
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                step()
        finally:  # the step writes to the cache, also if it ends early
            torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        # In the default mode a CUDA call from any other thread, such as NCCL's watchdog, would spoil the capture.
        capturing = torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local")  # type: ignore[arg-type]
        # The outer context puts the stream back even when a failed capture does not.
        with torch.cuda.stream(stream), capturing:
            output = step()
        self._pool = graph.pool()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def _lacks_memory(error: BaseException | None) -> bool:
    """The driver reports it in its own words, and ending a failed capture can raise a second error over the first."""
    if error is None:
        return False
    return is_out_of_memory(error) or "out of memory" in str(error) or _lacks_memory(error.__context__)
