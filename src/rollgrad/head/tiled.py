"""The forward and backward walks over the tiles. The backward one computes each tile again and saves none."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rollgrad.head.backend import Backend
from rollgrad.head.logits import Logits, add_product, spans
from rollgrad.head.scratch import Scratch
from rollgrad.head.shard import Shard
from rollgrad.head.summary import Reduction, Slopes, Summary, Tile, merge, merge_top, slopes
from rollgrad.records.support import WORD, Support


@dataclass(frozen=True)
class Plan:
    """Everything about one call that has no gradient."""

    targets: Tensor  # [tokens]
    reductions: Sequence[Reduction]
    anchors: Sequence[Logits | None]  # one for each reduction
    top_k: int
    support: Support | None
    shard: Shard | None
    backend: Backend
    weight_gradient: Tensor | None

    @property
    def first_id(self) -> int:
        return self.shard.start if self.shard else 0

    def bitmap(self, rows: slice, logits: Logits) -> Tensor | None:
        vocabulary = self.shard.vocabulary if self.shard else logits.vocabulary
        return None if self.support is None else self.support.bitmap(rows, vocabulary, self.targets[rows])


class Reduced(NamedTuple):
    """The result of one `Reduction`. Each is [tokens]."""

    peak: Tensor  # a constant: its gradient is counted in `log_mass`
    log_mass: Tensor
    entropy: Tensor
    cross_entropy: Tensor


class Picked(NamedTuple):
    """Column 0 is the target; the rest are the top K. Each is [tokens, 1 + K]."""

    logits: Tensor
    ids: Tensor
    supported: Tensor


def reduce_tiles(logits: Logits, plan: Plan) -> tuple[Picked, list[Reduced]]:
    flat = _Tiled.apply(logits.hidden, logits.weight, logits.bias, logits, plan)
    return _unflatten(flat)


def _unflatten(flat: Sequence[Any]) -> tuple[Picked, list[Reduced]]:
    return Picked(*flat[:3]), [Reduced(*flat[start : start + 4]) for start in range(3, len(flat), 4)]


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor | None, bias: Tensor | None, logits: Logits, plan: Plan
    ) -> tuple[Tensor, ...]:
        with torch.autocast(hidden.device.type, enabled=False):
            row_tiles = spans(len(hidden), plan.backend.rows) or [slice(0, 0)]
            scratch = Scratch(logits.dtype, hidden.device)
            by_rows = [_summarise_rows(logits, plan, rows, scratch) for rows in row_tiles]
        picked = Picked(*(torch.cat(field) for field in zip(*(picked for picked, _ in by_rows), strict=True)))
        summaries = torch.cat([summaries for _, summaries in by_rows], dim=-1)
        reduced = []
        for summary in (Summary(*numbers) for numbers in summaries):
            log_mass = summary.mass.log()
            entropy = log_mass - summary.moment / summary.mass
            cross_entropy = summary.anchor_mass.log() - summary.anchor_moment / summary.mass
            reduced.append(Reduced(summary.peak.clone(), log_mass, entropy, cross_entropy))

        ctx.save_for_backward(hidden, weight, bias, picked.ids, summaries)
        ctx.plan, ctx.scale, ctx.softcap = plan, logits.scale, logits.softcap
        # None, in place of zeros, for what the loss does not use: the backward pass then skips its work.
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(picked.ids, picked.supported, *(result.peak for result in reduced))
        return *picked, *(field for result in reduced for field in result)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *flat: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, ids, summaries = ctx.saved_tensors
        logits, plan = Logits(hidden, weight, bias, ctx.scale, ctx.softcap), ctx.plan
        picked, reduced = _unflatten(flat)
        all_slopes = {
            index: slopes(Summary(*summaries[index]), plan.reductions[index].softmax.temperature, *result[1:])
            for index, result in enumerate(reduced)
            if any(gradient is not None for gradient in result)
        }
        inputs = (hidden, weight, bias)
        given = (None, plan.weight_gradient, None)
        fresh = [
            torch.zeros(tensor.shape, dtype=logits.dtype, device=tensor.device) if needed and total is None else None
            for tensor, needed, total in zip(inputs, ctx.needs_input_grad, given, strict=False)
        ]
        totals = [own if total is None else total for own, total in zip(fresh, given, strict=True)]
        if weight is not None and not weight.sum().isfinite():
            # A row of -inf bans an id. Its logit has no gradient, but 0 * -inf would be NaN.
            weight = weight.nan_to_num(nan=torch.nan, posinf=0, neginf=0)
        scratch = Scratch(logits.dtype, hidden.device)
        with torch.autocast(hidden.device.type, enabled=False):
            for rows in spans(len(hidden), plan.backend.rows):
                bitmap = plan.bitmap(rows, logits)
                row_slopes = {index: _of_rows(whole, rows) for index, whole in all_slopes.items()}
                for columns in spans(logits.vocabulary, plan.backend.columns):
                    picks = None if picked.logits is None else (ids[rows], picked.logits[rows])
                    gradient = _tile_gradient(logits, plan, rows, columns, bitmap, row_slopes, picks, scratch)
                    _accumulate(totals, gradient, replace(logits, weight=weight), rows, columns)
        if plan.shard and weight is not None and totals[0] is not None:
            plan.shard.group.all_reduce_(totals[0])
        return *(None if t is None else t.to(x.dtype) for t, x in zip(fresh, inputs, strict=True)), None, None


def _summarise_rows(logits: Logits, plan: Plan, rows: slice, scratch: Scratch) -> tuple[Picked, Tensor]:
    """What is picked for these rows, and their [reductions, 6, rows] summaries."""
    kernels, targets, bitmap = plan.backend.kernels, plan.targets[rows, None], plan.bitmap(rows, logits)
    target_logits = torch.zeros_like(targets, dtype=logits.dtype)
    parts: list[list[Tensor]] = [[] for _ in plan.reductions]
    # Placeholders, for a shard with fewer than K ids. They lose every comparison with a finite logit.
    top_values = [target_logits.new_full((len(targets), plan.top_k), -torch.inf)]
    top_ids = [targets.new_full((len(targets), plan.top_k), plan.first_id)]
    if plan.top_k <= logits.vocabulary:
        top_values, top_ids = [top_values[0][:, :0]], [top_ids[0][:, :0]]

    for columns in spans(logits.vocabulary, plan.backend.columns):
        tile, first = _computed(logits, rows, columns, scratch, "logits"), plan.first_id + columns.start
        places, inside = _within(targets, first, tile.shape[1])
        target_logits = torch.where(inside, tile.gather(1, places), target_logits)
        for summaries, reduction, anchor in zip(parts, plan.reductions, plan.anchors, strict=True):
            anchor_tile = None if anchor is None else _computed(anchor, rows, columns, scratch, "anchor")
            summaries.append(kernels.summarise(Tile(tile, anchor_tile, bitmap, first, scratch), reduction))
        if plan.top_k:
            values, places = kernels.top(tile, min(plan.top_k, tile.shape[1]))
            top_values.append(values)
            top_ids.append(places + first)

    merged = [merge(summaries, reduction) for summaries, reduction in zip(parts, plan.reductions, strict=True)]
    values, ids = merge_top(top_values, top_ids, plan.top_k)
    if plan.shard:
        plan.shard.group.all_reduce_(target_logits)
        merged = [
            merge(list(plan.shard.group.all_gather(own)), r) for own, r in zip(merged, plan.reductions, strict=True)
        ]
        if plan.top_k:
            values, ids = merge_top(
                list(plan.shard.group.all_gather(values)), list(plan.shard.group.all_gather(ids)), plan.top_k
            )
    ids = torch.cat([targets, ids], dim=1)
    supported = torch.ones_like(ids) if bitmap is None else bitmap.gather(1, ids // WORD) >> ids % WORD & 1
    return Picked(torch.cat([target_logits, values], dim=1), ids, supported.bool()), torch.stack(merged)


def _tile_gradient(
    logits: Logits,
    plan: Plan,
    rows: slice,
    columns: slice,
    bitmap: Tensor | None,
    row_slopes: dict[int, Slopes],
    picks: tuple[Tensor, Tensor] | None,
    scratch: Scratch,
) -> Tensor:
    """The gradient with respect to hidden @ weight.T + bias, for one tile."""
    tile, first = _computed(logits, rows, columns, scratch, "logits"), plan.first_id + columns.start
    gradient = None if row_slopes else torch.zeros_like(tile)
    for index, own in row_slopes.items():
        anchor = None if own.by_anchor is None else plan.anchors[index]
        anchor_tile = None if anchor is None else _computed(anchor, rows, columns, scratch, "anchor")
        operands = Tile(tile, anchor_tile, bitmap, first, scratch)
        gradient = plan.backend.kernels.add_gradient(gradient, operands, plan.reductions[index], own)
    assert gradient is not None
    if picks is not None:
        ids, upstream = picks
        places, inside = _within(ids, first, tile.shape[1])
        gradient.scatter_add_(1, places, upstream * inside)
    if logits.softcap is not None:
        gradient *= tile.div_(logits.softcap).square_().neg_().add_(1)
    return gradient if logits.scale == 1 else gradient.mul_(logits.scale)


def _accumulate(totals: list[Tensor | None], gradient: Tensor, logits: Logits, rows: slice, columns: slice) -> None:
    hidden, weight, bias = totals
    if hidden is not None:
        if logits.weight is None:
            hidden[rows, columns] = gradient
        else:
            add_product(hidden[rows], gradient, logits.weight[columns])
    if weight is not None:
        add_product(weight[columns], gradient.T, logits.hidden[rows])
    if bias is not None:
        bias[columns] += gradient.sum(0)


def _computed(logits: Logits, rows: slice, columns: slice, scratch: Scratch, use: str) -> Tensor:
    return logits.tile(rows, columns, scratch(use, rows.stop - rows.start, columns.stop - columns.start))


def _of_rows(whole: Slopes, rows: slice) -> Slopes:
    return whole._replace(**{name: field[rows] for name, field in whole._asdict().items() if field is not None})


def _within(ids: Tensor, first: int, columns: int) -> tuple[Tensor, Tensor]:
    """Each id's column in a tile, made safe to index with, and whether it really lies there."""
    places = (ids - first).clamp(0, columns - 1)
    return places, places == ids - first
