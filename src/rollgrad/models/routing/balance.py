"""The load-balancing loss of Switch Transformers, as transformers' `load_balancing_loss_func` computes it.

It is `experts * sum(frequency * probability)`, where both are means over all tokens and routers: how often an expert
is among the top k of the softmax of a router's logits, and its share of that softmax. Only the second has a gradient.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from rollgrad.errors import UserError
from rollgrad.models.language_model import LanguageModel
from rollgrad.models.probe import probe_trajectories
from rollgrad.models.routing.routers import experts_per_token
from rollgrad.models.routing.rows import TokenRows
from rollgrad.models.text_model import text_modules
from rollgrad.records import pack

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExpertLoad:
    """Sums over tokens and routers."""

    counts: Tensor  # [experts] int64
    probabilities: Tensor  # [experts], with a gradient

    def __add__(self, other: "ExpertLoad") -> "ExpertLoad":
        return ExpertLoad(self.counts + other.counts, self.probabilities + other.probabilities)


@dataclass(frozen=True)
class RouterLoss:
    coef: float
    top_k: int
    sources: Sequence[tuple[nn.Module, int]]  # the modules that give router logits, and where in their output

    @classmethod
    @torch.no_grad()
    def of(cls, model: LanguageModel, given: float | None) -> Self | None:
        """With no coefficient `given`, the model's config decides. For a loss it runs the model, on all ranks."""
        hf_model, config = model.hf_model, model.hf_model.config
        holders = hf_model, config.get_text_config(), config
        coefs = (getattr(each, name, None) for each in holders for name in ("router_aux_loss_coef", "aux_loss_coef"))
        coef = next((value for value in coefs if value is not None), 0)
        is_asked = any(getattr(each, "output_router_logits", False) for each in holders)
        if not (coef := coef * is_asked if given is None else given):
            return None
        loss = cls(float(coef), experts_per_token(*holders), _sources(hf_model))
        batch = pack(probe_trajectories(model)[:1])
        logits: list[Tensor] = []
        model.predict(batch, [partial(loss.capturing, logits)])
        model.sharding.reshard(model.module)
        shapes = {(each.shape[:-1].numel(), each.shape[-1]) for each in logits}
        if loss.top_k and [rows for rows, _ in shapes] == [TokenRows.of(model, batch).local_count]:
            return loss
        if given:
            raise UserError("objective.router_aux_loss_coef: model.name gives no router logits. Remove the key.")
        log.warning(
            "The model's config asks for a router (load-balancing) loss, but the model does not give one logit for "
            "each token and expert. The loss is not applied."
        )
        return None

    @contextmanager
    def capturing(self, logits: list[Tensor]) -> Iterator[None]:
        """Fills an empty list with the router logits. A layer that is recomputed finds it filled, and adds nothing."""

        def capture(index: int, module: nn.Module, inputs: object, output: Any) -> None:
            logits.append(output[index] if isinstance(output, tuple) else output)

        with ExitStack() as hooks:
            for module, index in () if logits else self.sources:
                hooks.enter_context(module.register_forward_hook(partial(capture, index)))
            yield

    def load(self, logits: Sequence[Tensor], rows: TokenRows) -> ExpertLoad:
        """Of one pass. A shared prompt counts once for each of its completions, and padding not at all."""
        weights = rows.local(np.bincount(np.concatenate(rows.of_trajectories), minlength=rows.count), 0)
        repeated = weights[:, None].expand(-1, self.top_k).flatten()
        counts, sums = weights.new_zeros(logits[0].shape[-1]), []
        for each in logits:
            probabilities = each.flatten(0, -2).float().softmax(1)
            counts.index_add_(0, probabilities.detach().topk(self.top_k).indices.flatten(), repeated)
            sums.append((probabilities * weights[:, None]).sum(0))
        by_rank = rows.ranks.all_gather_rows(torch.stack(sums).sum(0, keepdim=True), rows.ranks.size)
        return ExpertLoad(rows.ranks.all_reduce_(counts), by_rank.sum(0))

    def part(self, load: ExpertLoad, counts: Tensor) -> Tensor:
        """What `load` adds to the loss of a mini-batch with these `counts`, with the coefficient."""
        tokens = counts.sum().float() / self.top_k
        return self.coef * len(counts) * (counts / tokens * load.probabilities / tokens).sum()


def _sources(hf_model: Any) -> list[tuple[nn.Module, int]]:
    """Those that the model names for `output_router_logits`, which itself would run the model's own loss as well."""
    text = text_modules(hf_model)
    declared = (getattr(module, "_can_record_outputs", None) or {} for module in hf_model.modules() if module in text)
    specs: Any = next((each["router_logits"] for each in declared if "router_logits" in each), [])
    return [
        (module, getattr(spec, "index", 1))
        for name, module in hf_model.named_modules()
        for spec in (specs if isinstance(specs, list) else [specs])
        if module in text
        and getattr(spec, "target_class", spec) in type(module).__mro__
        and (getattr(spec, "layer_name", None) or "").strip(".") in name
    ]
