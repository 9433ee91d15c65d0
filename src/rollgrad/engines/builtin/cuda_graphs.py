"""Replays a decode step as a CUDA graph, so that its hundreds of small kernels cost one launch."""

import logging
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from rollgrad import fast_paths
from rollgrad.errors import first_line
from rollgrad.hardware import is_out_of_memory

log = logging.getLogger(__name__)

Launch = Callable[[], Sequence[Tensor]]
# Of the free memory: the most that the graphs' own pool may keep from the learner. A guess.
_MAX_POOL_SHARE = 1 / 32


@dataclass(frozen=True)
class _Graph:
    inputs: Sequence[Tensor]  # read in place
    replay: Launch


class CudaGraphs:
    """A graph for each shape of a step's inputs. They last for as long as the other tensors that it reads stay put.

    A step's first output is the one by which a new graph is checked.
    """

    def __init__(self) -> None:
        self.failed = False  # the model cannot be captured, so no later step tries
        self._graphs: dict[Hashable, _Graph | None] = {}  # None: there was no memory for it
        self._addresses: list[int] = []
        self._pool: tuple[int, int] | None = None
        self._pool_bytes = 0
        self._warned_of_memory = False

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        # The allocator reuses a block only on the stream that it was made on, so graphs that share a pool share this.
        return torch.cuda.Stream()

    def keep_if_unmoved(self, tensors: Iterable[Tensor]) -> None:
        """`tensors` are all that a step reads beside its inputs. A graph holds their addresses."""
        if (addresses := [address(tensor) for tensor in tensors]) != self._addresses:
            self._clear()
            self._addresses = addresses

    def sleep(self, free_bytes: int) -> None:
        """Drops the graphs if the learner would miss the memory of their temporaries."""
        if self._pool_bytes > _MAX_POOL_SHARE * free_bytes:
            self._clear()
        self._graphs = {key: graph for key, graph in self._graphs.items() if graph}

    def run(
        self,
        key: Hashable,
        step: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Tensor],
        rehearsal: Sequence[Tensor] | None = None,
    ) -> Sequence[Tensor]:
        """`step(*inputs)`. `key` tells it from other steps.

        A new graph runs several times first, with the `rehearsal` inputs if it is not safe to repeat with these.
        """
        key = key, *(x.shape for x in inputs)
        if graph := self._graphs.get(key):
            fast_paths.used.add("cuda_graphs")
            for static, new in zip(graph.inputs, inputs, strict=True):
                static.copy_(new)
            return [output.clone() for output in graph.replay()]
        if key in self._graphs or self.failed:
            return step(*inputs)
        outputs = step(*rehearsal or inputs)
        try:
            static_inputs, expected = [x.clone() for x in rehearsal or inputs], outputs[0]
            replay = self.capture(partial(step, *static_inputs))
            if not (replay()[0] - expected).nan_to_num().norm() <= 1e-2 * expected.nan_to_num(0, 0, 0).norm():
                raise ArithmeticError("a replay gives other logits")
            self._graphs[key] = _Graph(static_inputs, replay)
        except Exception as error:
            self._give_up(key, error)
        return step(*inputs) if rehearsal else outputs

    def _clear(self) -> None:
        self._graphs, self._pool, self._pool_bytes = {}, None, 0

    def _give_up(self, key: Hashable, error: Exception) -> None:
        if not _lacks_memory(error):
            self.failed = True
            log.warning("CUDA graphs failed their check (%s). Decoding runs without them.", first_line(error))
            return
        self._graphs[key] = None
        if not self._warned_of_memory:
            self._warned_of_memory = True
            log.warning(
                "A CUDA graph did not fit in memory. Its batch size decodes without one until the next rollout."
            )

    def capture(self, step: Launch) -> Launch:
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
            before = torch.cuda.memory_reserved()
            outputs = step()
            self._pool_bytes += torch.cuda.memory_reserved() - before
        self._pool = graph.pool()

        def replay() -> Sequence[Tensor]:
            graph.replay()
            return outputs

        return replay


def address(tensor: Tensor) -> int:
    return tensor.data_ptr()


def _lacks_memory(error: BaseException | None) -> bool:
    """The driver reports it in its own words, and ending a failed capture can raise a second error over the first."""
    if error is None:
        return False
    return is_out_of_memory(error) or "out of memory" in str(error) or _lacks_memory(error.__context__)
