"""Convolutions and scans over a packed batch, in which each segment goes on from the end of its prefix."""

from collections.abc import Sequence
from functools import cache, cached_property
from itertools import accumulate, groupby

import numpy as np
import torch
from torch import Tensor

from rollgrad import native
from rollgrad.models.recurrence.convolution import convolve
from rollgrad.models.recurrence.fla import scan
from rollgrad.models.recurrence.segments import Segments
from rollgrad.native.scan import ScanInputs, scan_packed
from rollgrad.records import PrefixGroup
from rollgrad.records.tensors import to_device


class PackedRecurrence:
    """The `Recurrence` of one packed batch. The gradient of a prompt's last state is the sum over its completions."""

    def __init__(self, prefix_groups: Sequence[PrefixGroup], device: torch.device) -> None:
        self.prefix_groups, self.device = prefix_groups, device
        self._predecessors = cache(self._find_predecessors)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
        tokens, exist = self._predecessors(weight.shape[1] - 1)
        earlier = x.index_select(0, tokens.flatten()).unflatten(0, tokens.shape)  # its gradient adds up in one order
        return convolve(x, torch.where(exist, earlier, 0), weight, bias, self._segments, silu=silu)

    def scan(self, inputs: ScanInputs) -> Tensor:
        is_flat = not any(group.parents for group in self.prefix_groups)
        if is_flat and native.accepts(*inputs.tensors, dtypes=(torch.float32, torch.bfloat16)):
            groups = [0, *accumulate(len(group.segments) for group in self.prefix_groups)]
            return scan_packed(inputs, self._segments.bounds, torch.tensor(groups))
        stages, order, inverse = self._stages
        sizes = [int(segments.starts[-1]) for segments, _ in stages]
        parts = zip(*(x[order].split(sizes) for x in inputs.tensors), strict=True)
        outputs, states = [], torch.zeros(1, *inputs.state_shape, device=self.device)
        for (segments, parents), tensors in zip(stages, parts, strict=True):
            output, states = scan(inputs.with_tensors(*tensors), segments, states.index_select(0, parents))
            outputs.append(output)
        return torch.cat(outputs)[inverse]

    @cached_property
    def _contexts(self) -> list[list[range]]:
        return [context for group in self.prefix_groups for context in group.contexts]

    @cached_property
    def _segments(self) -> Segments:
        return Segments([len(context[-1]) for context in self._contexts], self.device)

    @cached_property
    def _stages(self) -> tuple[list[tuple[Segments, Tensor]], Tensor, Tensor]:
        """The segments by depth, with each one's parent in the stage before; the tokens in that order; its inverse."""
        stages, order, above = [], list[range](), dict[range, int]()
        for _, same in groupby(sorted(self._contexts, key=len), key=len):
            contexts = list(same)
            parents = [above[context[-2]] if above else 0 for context in contexts]
            above = {context[-1]: index for index, context in enumerate(contexts)}
            stages.append((Segments(list(map(len, above)), self.device), to_device(parents, self.device)))
            order += above
        tokens = np.concatenate([np.arange(span.start, span.stop) for span in order])
        return stages, to_device(tokens, self.device), to_device(tokens.argsort(), self.device)

    def _find_predecessors(self, count: int) -> tuple[Tensor, Tensor]:
        """[segments, count]: the tokens before each segment; and [segments, count, 1]: which of them exist."""
        tails = ([-1] * count + [row for span in context[:-1] for row in span[-count:]] for context in self._contexts)
        tokens = np.array([tail[len(tail) - count :] for tail in tails], np.int64)
        return to_device(tokens.clip(0), self.device), to_device((tokens >= 0)[..., None], self.device)
