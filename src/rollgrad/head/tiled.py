"""The autograd function behind `token_stats`. It loops over tiles of logits, in both passes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rollgrad.head.backend import Backend
from rollgrad.head.logits import Logits, Shard, add_matmul, spans
from rollgrad.head.softmax import GradCoefs, Reduction, SoftmaxState, Tile, Workspace, merge, merge_topk
from rollgrad.records.support import WORD, Support


@dataclass(frozen=True)
class Plan:
    """The arguments of one call that have no gradient."""

    targets: Tensor  # [tokens]
    reductions: Sequence[Reduction]
    anchors: Sequence[Logits | None]  # one for each reduction
    top_k: int
    support: Support | None
    shard: Shard | None
    backend: Backend
    weight_gradient: Tensor | None
    finite_weight: bool

    @property
    def first_id(self) -> int:
        return self.shard.start if self.shard else 0

    def bitmap(self, rows: slice, logits: Logits) -> Tensor | None:
        vocabulary = self.shard.vocabulary if self.shard else logits.vocabulary
        return None if self.support is None else self.support.bitmap(rows, vocabulary, self.targets[rows])


class Reduced(NamedTuple):
    """The result of one `Reduction`. Each is [tokens]."""

    row_max: Tensor  # a constant: its gradient is counted in `lse`
    lse: Tensor
    entropy: Tensor
    cross_entropy: Tensor


class Selected(NamedTuple):
    """The target in column 0, and then the top K. Each is [tokens, 1 + K]."""

    logits: Tensor
    ids: Tensor
    supported: Tensor


class _TileCache:
    """The first tiles of the forward pass, up to a number of bytes, so that the backward pass need not compute them."""

    def __init__(self, logits: Logits, limit: int) -> None:
        size = min(limit // logits.dtype.itemsize, len(logits.hidden) * logits.vocabulary)
        # One block: tiles that were allocated one by one would fragment the C heap.
        self._free = logits.hidden.new_empty(size, dtype=logits.dtype)
        self._tiles: dict[tuple[int, int], Tensor] = {}

    def compute(self, logits: Logits, rows: slice, columns: slice, workspace: Workspace) -> Tensor:
        height, width = rows.stop - rows.start, columns.stop - columns.start
        if height * width > len(self._free):
            return _compute_tile(logits, rows, columns, workspace, "logits")
        buffer, self._free = self._free[: height * width].view(height, width), self._free[height * width :]
        tile = self._tiles[rows.start, columns.start] = logits.tile(rows, columns, buffer)
        return tile

    def take(self, logits: Logits, rows: slice, columns: slice, workspace: Workspace) -> Tensor:
        """The caller may overwrite the tile, so a second backward pass computes it again."""
        self._free = self._free.new_empty(0)  # the block then goes with its last tile
        tile = self._tiles.pop((rows.start, columns.start), None)
        return _compute_tile(logits, rows, columns, workspace, "logits") if tile is None else tile


def tiled_head(logits: Logits, plan: Plan, cache_bytes: int) -> tuple[Selected, list[Reduced]]:
    inputs = (logits.hidden, logits.weight, logits.bias)
    has_backward = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
    cache = _TileCache(logits, max(cache_bytes, 0) if has_backward and logits.weight is not None else 0)
    return _unflatten(_TiledHead.apply(*inputs, logits, plan, cache))


def _unflatten(flat: Sequence[Any]) -> tuple[Selected, list[Reduced]]:
    return Selected(*flat[:3]), [Reduced(*flat[start : start + 4]) for start in range(3, len(flat), 4)]


class _TiledHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        logits: Logits,
        plan: Plan,
        cache: _TileCache,
    ) -> tuple[Tensor, ...]:
        with torch.autocast(hidden.device.type, enabled=False):
            row_tiles = spans(len(hidden), plan.backend.rows) or [slice(0, 0)]
            workspace = Workspace(logits.dtype, hidden.device)
            by_rows = [_forward_rows(logits, plan, rows, workspace, cache) for rows in row_tiles]
        selected = Selected(*(torch.cat(field) for field in zip(*(selected for selected, _ in by_rows), strict=True)))
        states = torch.cat([states for _, states in by_rows], dim=-1)
        reduced = []
        for state in (SoftmaxState(*numbers) for numbers in states):
            lse = state.sum_exp.log()
            entropy = lse - state.sum_exp_x / state.sum_exp
            cross_entropy = state.anchor_sum_exp.log() - state.sum_exp_a / state.sum_exp
            reduced.append(Reduced(state.row_max.clone(), lse, entropy, cross_entropy))

        ctx.save_for_backward(hidden, weight, bias, selected.ids, states)
        ctx.plan, ctx.cache, ctx.scale, ctx.softcap = plan, cache, logits.scale, logits.softcap
        # None instead of zeros for what the loss does not use: the backward pass then skips its work.
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(selected.ids, selected.supported, *(result.row_max for result in reduced))
        return *selected, *(field for result in reduced for field in result)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *flat: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, ids, states = ctx.saved_tensors
        logits, plan = Logits(hidden, weight, bias, ctx.scale, ctx.softcap), ctx.plan
        selected, reduced = _unflatten(flat)
        all_coefs = {
            index: SoftmaxState(*states[index]).grad_coefs(plan.reductions[index].softmax.temperature, *result[1:])
            for index, result in enumerate(reduced)
            if any(gradient is not None for gradient in result)
        }
        inputs = (hidden, weight, bias)
        given = (None, plan.weight_gradient, None)
        fresh = [
            torch.zeros(tensor.shape, dtype=logits.dtype, device=tensor.device) if needed and total is None else None
            for tensor, needed, total in zip(inputs, ctx.needs_input_grad, given, strict=False)
        ]
        totals = [new if total is None else total for new, total in zip(fresh, given, strict=True)]
        if weight is not None and not plan.finite_weight and not weight.sum().isfinite():
            # A row of -inf bans an id. Its logit has no gradient, but 0 * -inf would be NaN.
            weight = weight.nan_to_num(nan=torch.nan, posinf=0, neginf=0)
        workspace = Workspace(logits.dtype, hidden.device)
        with torch.autocast(hidden.device.type, enabled=False):
            for rows in spans(len(hidden), plan.backend.rows):
                bitmap = plan.bitmap(rows, logits)
                row_coefs = {index: _slice_rows(coefs, rows) for index, coefs in all_coefs.items()}
                for columns in spans(logits.vocabulary, plan.backend.columns):
                    selection = None if selected.logits is None else (ids[rows], selected.logits[rows])
                    values = ctx.cache.take(logits, rows, columns, workspace)
                    tile = Tile(values, None, bitmap, plan.first_id + columns.start, workspace)
                    gradient = _tile_gradient(logits, plan, rows, columns, tile, row_coefs, selection)
                    _accumulate(totals, gradient, replace(logits, weight=weight), rows, columns)
        if plan.shard and weight is not None and totals[0] is not None:
            plan.shard.group.all_reduce_(totals[0])
        return *(None if t is None else t.to(x.dtype) for t, x in zip(fresh, inputs, strict=True)), None, None, None


def _forward_rows(
    logits: Logits, plan: Plan, rows: slice, workspace: Workspace, cache: _TileCache
) -> tuple[Selected, Tensor]:
    """The forward pass for one block of rows: what it selects, and its [reductions, 6, rows] softmax states."""
    kernels, targets, bitmap = plan.backend.kernels, plan.targets[rows, None], plan.bitmap(rows, logits)
    target_logits = torch.zeros_like(targets, dtype=logits.dtype)
    parts: list[list[Tensor]] = [[] for _ in plan.reductions]
    # Placeholders, for a shard with fewer than K ids. They lose every comparison with a finite logit.
    top_values = [target_logits.new_full((len(targets), plan.top_k), -torch.inf)]
    top_ids = [targets.new_full((len(targets), plan.top_k), plan.first_id)]
    if plan.top_k <= logits.vocabulary:
        top_values, top_ids = [top_values[0][:, :0]], [top_ids[0][:, :0]]

    for columns in spans(logits.vocabulary, plan.backend.columns):
        tile, first_id = cache.compute(logits, rows, columns, workspace), plan.first_id + columns.start
        indices, inside = _columns_of(targets, first_id, tile.shape[1])
        target_logits = torch.where(inside, tile.gather(1, indices), target_logits)
        for states, reduction, anchor in zip(parts, plan.reductions, plan.anchors, strict=True):
            anchor_tile = None if anchor is None else _compute_tile(anchor, rows, columns, workspace, "anchor")
            states.append(kernels.reduce_tile(Tile(tile, anchor_tile, bitmap, first_id, workspace), reduction))
        if plan.top_k:
            values, indices = kernels.topk(tile, min(plan.top_k, tile.shape[1]))
            top_values.append(values)
            top_ids.append(indices + first_id)

    merged = [merge(states, reduction) for states, reduction in zip(parts, plan.reductions, strict=True)]
    values, ids = merge_topk(top_values, top_ids, plan.top_k)
    if plan.shard:
        group = plan.shard.group
        group.all_reduce_(target_logits)
        merged = [merge(list(group.all_gather(state)), r) for state, r in zip(merged, plan.reductions, strict=True)]
        if plan.top_k:
            values, ids = merge_topk(list(group.all_gather(values)), list(group.all_gather(ids)), plan.top_k)
    ids = torch.cat([targets, ids], dim=1)
    supported = torch.ones_like(ids) if bitmap is None else bitmap.gather(1, ids // WORD) >> ids % WORD & 1
    return Selected(torch.cat([target_logits, values], dim=1), ids, supported.bool()), torch.stack(merged)


def _tile_gradient(
    logits: Logits,
    plan: Plan,
    rows: slice,
    columns: slice,
    tile: Tile,
    row_coefs: dict[int, GradCoefs],
    selection: tuple[Tensor, Tensor] | None,
) -> Tensor:
    """The gradient with respect to hidden @ weight.T + bias, for one tile."""
    gradient = None if row_coefs else torch.zeros_like(tile.logits)
    for index, coefs in row_coefs.items():
        anchor = None if coefs.a_coef is None else plan.anchors[index]
        anchor_tile = None if anchor is None else _compute_tile(anchor, rows, columns, tile.workspace, "anchor")
        operands = tile._replace(anchor=anchor_tile)
        gradient = plan.backend.kernels.add_gradient(gradient, operands, plan.reductions[index], coefs)
    assert gradient is not None
    if selection is not None:
        ids, d_selected = selection
        indices, inside = _columns_of(ids, tile.first_id, gradient.shape[1])
        gradient.scatter_add_(1, indices, d_selected * inside)
    if logits.softcap is not None:
        gradient *= tile.logits.div_(logits.softcap).square_().neg_().add_(1)
    return gradient if logits.scale == 1 else gradient.mul_(logits.scale)


def _accumulate(totals: list[Tensor | None], gradient: Tensor, logits: Logits, rows: slice, columns: slice) -> None:
    hidden, weight, bias = totals
    if hidden is not None:
        if logits.weight is None:
            hidden[rows, columns] = gradient
        else:
            add_matmul(hidden[rows], gradient, logits.weight_of(columns))
    if weight is not None:
        add_matmul(weight[columns], gradient.T, logits.hidden[rows])
    if bias is not None:
        bias[columns] += gradient.sum(0)


def _compute_tile(logits: Logits, rows: slice, columns: slice, workspace: Workspace, name: str) -> Tensor:
    return logits.tile(rows, columns, workspace(name, rows.stop - rows.start, columns.stop - columns.start))


def _slice_rows(coefs: GradCoefs, rows: slice) -> GradCoefs:
    return coefs._replace(**{name: field[rows] for name, field in coefs._asdict().items() if field is not None})


def _columns_of(ids: Tensor, first_id: int, columns: int) -> tuple[Tensor, Tensor]:
    """Each id's column in a tile, clamped for indexing, and whether the id is in the tile."""
    indices = (ids - first_id).clamp(0, columns - 1)
    return indices, indices == ids - first_id
