"""Convolutions and scans over a packed batch, in which each completion goes on from the end of its prompt."""

from collections.abc import Sequence
from functools import cache, cached_property
from itertools import accumulate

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
        return convolve(x, torch.where(exist, x[tokens], 0), weight, bias, self._segments, silu=silu)

    def scan(self, inputs: ScanInputs) -> Tensor:
        if native.accepts(*inputs.tensors, dtypes=(torch.float32, torch.bfloat16)):
            groups = [0, *accumulate(1 + len(group.completions) for group in self.prefix_groups)]
            return scan_packed(inputs, self._segments.bounds, torch.tensor(groups))
        prompts, completions, parents, order, inverse = self._two_stages
        sizes = [int(each.starts[-1]) for each in (prompts, completions)]
        stages = [
            inputs.with_tensors(*each) for each in zip(*(x[order].split(sizes) for x in inputs.tensors), strict=True)
        ]
        zeros = torch.zeros(len(self.prefix_groups), *inputs.state_shape, device=self.device)
        output, states = scan(stages[0], prompts, zeros)
        if len(parents):
            output = torch.cat([output, scan(stages[1], completions, states[parents])[0]])
        return output[inverse]

    @cached_property
    def _segments(self) -> Segments:
        return Segments(
            [len(span) for each in self.prefix_groups for span in (each.prompt, *each.completions)], self.device
        )

    @cached_property
    def _two_stages(self) -> tuple[Segments, Segments, Tensor, Tensor, Tensor]:
        """The prompts; the completions; each one's prompt; the order that puts all prompts first; and its inverse."""
        groups, device = self.prefix_groups, self.device
        prompts, completions = [each.prompt for each in groups], [span for each in groups for span in each.completions]
        parents = np.arange(len(groups)).repeat([len(each.completions) for each in groups])
        order = np.concatenate([np.arange(span.start, span.stop) for span in (*prompts, *completions)])
        return (
            Segments(list(map(len, prompts)), device),
            Segments(list(map(len, completions)), device),
            to_device(parents, device),
            to_device(order, device),
            to_device(order.argsort(), device),
        )

    def _find_predecessors(self, count: int) -> tuple[Tensor, Tensor]:
        """[segments, count]: the tokens before each segment; and [segments, count, 1]: which of them exist."""
        spans = [span for each in self.prefix_groups for span in (range(0), *[each.prompt] * len(each.completions))]
        starts, stops = np.array([(span.start, span.stop) for span in spans]).T[..., None]
        tokens = stops + np.arange(-count, 0)
        return to_device(tokens.clip(0), self.device), to_device((tokens >= starts)[..., None], self.device)
