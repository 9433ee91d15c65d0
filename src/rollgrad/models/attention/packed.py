"""Attention over a packed batch, in which each segment sees its prefix and itself. Picks a kernel for each layer."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from rollgrad import fast_paths
from rollgrad.models.attention import cpu, varlen
from rollgrad.models.attention.eager import AttentionParams, attend_in_blocks
from rollgrad.native import attention as native_attention
from rollgrad.records import PrefixGroup


class PackedAttention:
    """The attention function for one packed batch. It picks the fastest kernel that has what each layer needs."""

    def __init__(self, prefix_groups: Sequence[PrefixGroup], device: torch.device) -> None:
        self.prefix_groups, self.device = prefix_groups, device
        self.longest = max(sum(map(len, context)) for group in prefix_groups for context in group.contexts)
        self._is_flat = not any(group.parents for group in prefix_groups)  # the native kernel takes one prefix

    @cached_property
    def _varlen(self) -> varlen.Layout:
        return varlen.Layout.of(self.prefix_groups, self.device)

    @cached_property
    def _segments(self) -> Tensor:
        segments = []
        for group in self.prefix_groups:
            prompt = (group.prompt.start, len(group.prompt))
            segments += [(*prompt, 0, 0), *((span.start, len(span), *prompt) for span in group.completions)]
        return torch.tensor(segments)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        window = params.window if params.window and params.window.size < self.longest else None
        if params.softcap is None and params.sinks is None and key.shape == value.shape:
            if window is None and self._is_flat and native_attention.accepts(query):
                return native_attention.attend(query, key, value, self._segments, params.scale)
            if window is None and query.is_cpu:
                return cpu.attend(query, key, value, self.prefix_groups, params.scale)
            if not (window and window.chunked) and varlen.accepts(query, key):
                fast_paths.used.add("flash_attention")
                return varlen.attend(query, key, value, self._varlen, params.scale, window)
        return attend_in_blocks(query, key, value, self.prefix_groups, params)
