"""The few numbers per token that stand for a tile of logits, and how those of tiles or shards merge."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rollgrad.head.scratch import Scratch

# Floors that keep -inf logits from making NaN out of 0 * inf.
PEAK_FLOOR = -1e30
# exp(-60) is below float64's resolution, yet keeps gradient tiles clear of the slow denormal numbers.
SHIFTED_FLOOR = -60.0
ANCHOR_FLOOR = -1e9


@dataclass(frozen=True)
class Softmax:
    """One distribution over the logits."""

    temperature: float
    restricted: bool  # to each token's support


@dataclass(frozen=True)
class Reduction:
    """One pass over a tile: a softmax's normaliser and, if asked, its entropy and its cross-entropy to an anchor."""

    softmax: Softmax
    entropy: bool = False
    anchor: Softmax | None = None


class Tile(NamedTuple):
    """What a kernel works on."""

    logits: Tensor  # [rows, columns]
    anchor: Tensor | None  # the same of another model
    bitmap: Tensor | None  # [rows, words]: the supports, over the whole vocabulary
    first: int  # the id of the first column
    scratch: Scratch


class Summary(NamedTuple):
    """With x = (logit - peak) / T, and a the same of the anchor. Each is [tokens]; unused ones are 0."""

    peak: Tensor  # the largest logit
    mass: Tensor  # sum of exp(x)
    moment: Tensor  # sum of exp(x) * x
    anchor_peak: Tensor
    anchor_mass: Tensor  # sum of exp(a)
    anchor_moment: Tensor  # sum of exp(x) * a


class Slopes(NamedTuple):
    """The gradient of a reduction at one logit is exp(x) * (constant + by_own * x + by_anchor * a)."""

    peak: Tensor
    constant: Tensor
    by_own: Tensor | None
    anchor_peak: Tensor
    by_anchor: Tensor | None


def merge(parts: Sequence[Tensor], reduction: Reduction) -> Tensor:
    """One [6, tokens] summary from those of disjoint sets of ids. It is associative."""
    part = Summary(*torch.stack(list(parts), dim=1))
    peak, anchor_peak = part.peak.amax(0), part.anchor_peak.amax(0)
    shift = ((part.peak - peak) / reduction.softmax.temperature).clamp_(min=PEAK_FLOOR)
    anchor_temperature = reduction.anchor.temperature if reduction.anchor else 1.0
    anchor_shift = ((part.anchor_peak - anchor_peak) / anchor_temperature).clamp_(min=ANCHOR_FLOOR)
    rescale = shift.exp()
    return torch.stack(
        Summary(
            peak,
            (rescale * part.mass).sum(0),
            (rescale * (part.moment + part.mass * shift)).sum(0),
            anchor_peak,
            (anchor_shift.exp() * part.anchor_mass).sum(0),
            (rescale * (part.anchor_moment + part.mass * anchor_shift)).sum(0),
        )
    )


def merge_top(values: Sequence[Tensor], ids: Sequence[Tensor], k: int) -> tuple[Tensor, Tensor]:
    """The k largest of several [tokens, any] lists of candidates, largest first."""
    best, places = torch.cat(list(values), dim=1).topk(k, dim=1)
    return best, torch.cat(list(ids), dim=1).gather(1, places)


def slopes(
    summary: Summary, temperature: float, log_mass: Tensor | None, entropy: Tensor | None, cross: Tensor | None
) -> Slopes:
    """From the gradients that arrive at the log-normaliser, the entropy and the cross-entropy."""
    constant = torch.zeros_like(summary.mass) if log_mass is None else log_mass
    if entropy is not None:
        constant = constant + entropy * summary.moment / summary.mass
    if cross is not None:
        constant = constant + cross * summary.anchor_moment / summary.mass
    unit = 1 / (summary.mass * temperature)
    return Slopes(
        summary.peak,
        constant * unit,
        None if entropy is None else -entropy * unit,
        summary.anchor_peak,
        None if cross is None else -cross * unit,
    )
