"""Online softmax: the running statistics of a tile of logits, how they merge, and their gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# Floors that keep -inf logits from making NaN out of 0 * inf.
MAX_FLOOR = -1e30
# exp(-60) is below float64's resolution, yet keeps gradient tiles clear of the slow denormal numbers.
SHIFTED_FLOOR = -60.0
ANCHOR_FLOOR = -1e9


@dataclass(frozen=True)
class Softmax:
    """A distribution over the logits."""

    temperature: float
    restricted: bool  # to each token's support


@dataclass(frozen=True)
class Reduction:
    """What one pass over a tile computes: a logsumexp and, optionally, the entropy and cross-entropy to an anchor."""

    softmax: Softmax
    entropy: bool = False
    anchor: Softmax | None = None


class Workspace:
    """Reusable tile-sized buffers. Allocating a tensor for each tile would fragment the C heap."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._buffers: dict[str, Tensor] = {}
        self._empty = torch.empty(0, dtype=dtype, device=device)

    def __call__(self, name: str, rows: int, columns: int) -> Tensor:
        """A contiguous [rows, columns] buffer, valid until the next call with the same name."""
        if len(self._buffers.get(name, self._empty)) < rows * columns:
            self._buffers[name] = self._empty.new_empty(rows * columns)
        return self._buffers.get(name, self._empty)[: rows * columns].view(rows, columns)


class Tile(NamedTuple):
    """The input of a kernel."""

    logits: Tensor  # [rows, columns]
    anchor: Tensor | None  # the anchor's logits
    bitmap: Tensor | None  # [rows, words]: the supports, over the whole vocabulary
    first_id: int  # of column 0
    workspace: Workspace


class GradCoefs(NamedTuple):
    """Per-token coefficients of the gradient at a logit: exp(x) * (constant + x_coef * x + a_coef * a)."""

    row_max: Tensor
    constant: Tensor
    x_coef: Tensor | None
    anchor_max: Tensor
    a_coef: Tensor | None


class SoftmaxState(NamedTuple):
    """Per-token statistics, 0 where unused. x = (logit - row_max) / T, and a is the same for the anchor."""

    row_max: Tensor
    sum_exp: Tensor  # sum of exp(x)
    sum_exp_x: Tensor  # sum of exp(x) * x
    anchor_max: Tensor
    anchor_sum_exp: Tensor  # sum of exp(a)
    sum_exp_a: Tensor  # sum of exp(x) * a

    def grad_coefs(
        self, temperature: float, d_lse: Tensor | None, d_entropy: Tensor | None, d_ce: Tensor | None
    ) -> GradCoefs:
        """The backward pass's coefficients, from the gradients of the logsumexp, entropy and cross-entropy."""
        constant = torch.zeros_like(self.sum_exp) if d_lse is None else d_lse
        if d_entropy is not None:
            constant = constant + d_entropy * self.sum_exp_x / self.sum_exp
        if d_ce is not None:
            constant = constant + d_ce * self.sum_exp_a / self.sum_exp
        norm = 1 / (self.sum_exp * temperature)
        x_coef = None if d_entropy is None else -d_entropy * norm
        a_coef = None if d_ce is None else -d_ce * norm
        return GradCoefs(self.row_max, constant * norm, x_coef, self.anchor_max, a_coef)


def merge(parts: Sequence[Tensor], reduction: Reduction) -> Tensor:
    """Merges the [6, tokens] states of disjoint sets of ids, such as tiles or shards. It is associative."""
    part = SoftmaxState(*torch.stack(list(parts), dim=1))
    row_max, anchor_max = part.row_max.amax(0), part.anchor_max.amax(0)
    shift = ((part.row_max - row_max) / reduction.softmax.temperature).clamp_(min=MAX_FLOOR)
    anchor_temperature = reduction.anchor.temperature if reduction.anchor else 1.0
    anchor_shift = ((part.anchor_max - anchor_max) / anchor_temperature).clamp_(min=ANCHOR_FLOOR)
    rescale = shift.exp()
    return torch.stack(
        SoftmaxState(
            row_max,
            (rescale * part.sum_exp).sum(0),
            (rescale * (part.sum_exp_x + part.sum_exp * shift)).sum(0),
            anchor_max,
            (anchor_shift.exp() * part.anchor_sum_exp).sum(0),
            (rescale * (part.sum_exp_a + part.sum_exp * anchor_shift)).sum(0),
        )
    )


def merge_topk(values: Sequence[Tensor], ids: Sequence[Tensor], k: int) -> tuple[Tensor, Tensor]:
    """Merges [tokens, any] lists of candidates into the k largest, largest first."""
    best, indices = torch.cat(list(values), dim=1).topk(k, dim=1)
    return best, torch.cat(list(ids), dim=1).gather(1, indices)
