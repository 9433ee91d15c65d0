"""Shared-prefix attention on CUDA: one call of torch's variable-length flash kernel, with no mask.

Each segment's keys are gathered behind a copy of its prefix's. The kernel aligns causality to the last key.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from inspect import signature
from itertools import accumulate, chain
from typing import Self

import torch
from torch import Tensor

from rollgrad.errors import first_line
from rollgrad.fast_paths import is_enabled
from rollgrad.models.attention.eager import AttentionParams, Window, attend_in_blocks
from rollgrad.records import PrefixGroup
from rollgrad.records.tensors import to_device

log = logging.getLogger(__name__)

MAX_HEAD_DIM = 256  # of the flash kernels


@dataclass(frozen=True)
class Layout:
    kv_indices: Tensor  # [keys]: the packed token that each gathered key comes from
    cu_seqlens_q: Tensor  # [segments + 1] int32
    cu_seqlens_k: Tensor  # [segments + 1] int32
    max_seqlen_q: int
    max_seqlen_k: int

    @classmethod
    def of(cls, prefix_groups: Sequence[PrefixGroup], device: torch.device) -> Self:
        segments = [(len(context[-1]), list(chain(*context))) for group in prefix_groups for context in group.contexts]
        queries, keys = [length for length, _ in segments], [len(span) for _, span in segments]
        return cls(
            to_device([index for _, span in segments for index in span], device),
            to_device(torch.tensor([0, *accumulate(queries)], dtype=torch.int32), device),
            to_device(torch.tensor([0, *accumulate(keys)], dtype=torch.int32), device),
            max(queries),
            max(keys),
        )


def attend(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float, window: Window | None) -> Tensor:
    varlen_attn = import_module("torch.nn.attention.varlen").varlen_attn
    # The flash kernel always takes grouped heads. Torch 2.11 has no flag for them; later versions demand one.
    gqa = {"enable_gqa": key.shape[1] != query.shape[1]} if "enable_gqa" in signature(varlen_attn).parameters else {}
    return varlen_attn(
        query.contiguous(),
        key[layout.kv_indices],
        value[layout.kv_indices],
        layout.cu_seqlens_q,
        layout.cu_seqlens_k,
        layout.max_seqlen_q,
        layout.max_seqlen_k,
        scale=scale,
        window_size=(window.size - 1 if window else -1, 0),
        **gqa,
    )


def accepts(query: Tensor, key: Tensor) -> bool:
    if not query.is_cuda or query.dtype != torch.bfloat16 or not is_enabled("flash_attention"):
        return False
    return query.shape[2] <= MAX_HEAD_DIM and agrees(query.device, query.shape[1], key.shape[1], query.shape[2])


@cache
def agrees(device: torch.device, heads: int, kv_heads: int, head_dim: int) -> bool:
    """Whether the kernel runs for this shape and matches eager attention, in values and gradients."""
    prefix_groups = [PrefixGroup(range(9), (range(9, 16), range(16, 18))), PrefixGroup(range(18, 21), (range(21, 40),))]
    generator = torch.Generator().manual_seed(0)
    shapes = [(40, count, head_dim) for count in (heads, kv_heads, kv_heads, heads)]
    *inputs, grad_output = (torch.randn(shape, generator=generator).to(device, torch.bfloat16) for shape in shapes)
    # Its own hooks, as this may run inside a checkpointed layer, which must save the same tensors every time.
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    try:
        with torch.enable_grad(), unhooked:
            query, key, value = (x.requires_grad_() for x in inputs)
            for window in (None, Window(4, chunked=False)):
                outputs = (
                    attend(query, key, value, Layout.of(prefix_groups, device), head_dim**-0.5, window),
                    attend_in_blocks(query, key, value, prefix_groups, AttentionParams(head_dim**-0.5, window)),
                )
                fast, slow = ([output, *torch.autograd.grad(output, inputs, grad_output)] for output in outputs)
                if not all((a - b).norm() <= 0.03 * b.norm() for a, b in zip(fast, slow, strict=True)):
                    raise ArithmeticError("its results differ")
    except Exception as error:
        log.warning("Variable-length attention failed its check (%s). Attention runs in blocks.", first_line(error))
        return False
    return True
