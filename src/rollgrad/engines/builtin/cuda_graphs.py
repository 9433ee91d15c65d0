"""Replays a decode step as a CUDA graph, so that its hundreds of small kernels cost one launch."""

import logging
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from rollgrad.errors import first_line

log = logging.getLogger(__name__)

DecodeStep = Callable[[], Tensor]


class CudaGraphs:
    """A graph for each step shape. A step must read only tensors that outlive it, and be safe to run twice."""

    def __init__(self) -> None:
        self.failed = False
        self._replays: dict[Hashable, DecodeStep] = {}
        self._pool: tuple[int, int] | None = None

    def clear(self) -> None:
        """A graph holds the addresses of one cache and one set of weights, and must not outlive them."""
        self._replays.clear()
        self._pool = None

    def run(self, shape: Hashable, step: DecodeStep) -> Tensor:
        if shape in self._replays:
            return self._replays[shape]()
        expected = step()
        if not self.failed:
            try:
                replay = self.capture(step)
                if not (replay() - expected).nan_to_num().norm() <= 1e-2 * expected.nan_to_num(0, 0, 0).norm():
                    raise ArithmeticError("a replay gives other logits")
                self._replays[shape] = replay
            except Exception as error:
                self.failed = True
                log.warning("CUDA graphs failed their check (%s). Decoding runs without them.", first_line(error))
        return expected

    def capture(self, step: DecodeStep) -> DecodeStep:
        # Libraries set up their workspaces on a stream's first use, which cannot happen during a capture.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        graph = torch.cuda.CUDAGraph()
        # The outer context puts the stream back even when a failed capture does not.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, pool=self._pool, stream=stream):  # type: ignore[arg-type]
            output = step()
        torch.cuda.current_stream().wait_stream(stream)
        self._pool = graph.pool()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
