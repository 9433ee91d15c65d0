"""Short causal convolutions over segments, each of which is given the tokens that came before it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rollgrad import native
from rollgrad.models.recurrence.segments import Segments
from rollgrad.native import convolution as native_convolution


def convolve(
    x: Tensor, history: Tensor, weight: Tensor, bias: Tensor | None, segments: Segments, *, silu: bool
) -> Tensor:
    """`x` is [tokens, channels], `history` [segments, width - 1, channels] and `weight` [channels, width]."""
    weight, bias = weight.float(), None if bias is None else bias.float()
    if native.accepts(x, weight, dtypes=(torch.float32, torch.bfloat16)):
        out = native_convolution.convolve(x.float(), history.float(), weight, bias, segments.bounds, silu=silu)
        return out.to(x.dtype)
    if segments.are_single:
        out = (torch.cat([history, x[:, None]], 1) * weight.T).sum(1)
        out = out if bias is None else out + bias
    else:
        order, windows, _ = segments.spaced(history.shape[1])
        spaced = torch.cat([history.flatten(0, 1).to(x.dtype), x])[order].T[None]
        bias = None if bias is None else bias.to(x.dtype)
        out = F.conv1d(spaced, weight[:, None].to(x.dtype), bias, groups=len(weight))[0].T[windows]
    return (F.silu(out) if silu else out).to(x.dtype)


def next_history(x: Tensor, history: Tensor, segments: Segments) -> Tensor:
    """The `history` for what follows each segment."""
    if segments.are_single:
        return torch.cat([history, x[:, None]], 1)[:, 1:]
    return torch.cat([history.flatten(0, 1), x])[segments.spaced(history.shape[1])[2]]
