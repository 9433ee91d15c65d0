"""Tensor parallelism, applied to a plain model from outside by the plan that its transformers config carries.

Weights become plain slices, and hooks add the collectives. DTensor is not used here, as it cuts evenly and heads may
not divide evenly: SmolLM2 has three key heads.
"""

import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from rollgrad.errors import UserError
from rollgrad.head import Shard
from rollgrad.models.lora import is_mergeable
from rollgrad.models.patches.forwards import is_stock
from rollgrad.parallel import RankGroup

_SUMMED = "replicated_with_grad_allreduce"


@dataclass(frozen=True)
class Cut:
    dim: int
    start: int
    total: int


@dataclass
class TensorParallelPlan:
    """What became of a model's weights, by name. The others are whole, and the same on every rank."""

    vocab_shard: Shard | None = None
    cut: dict[str, Cut] = field(default_factory=dict)
    summed: set[str] = field(default_factory=set)  # whole, but each rank finds only its part of the gradient
    whole_blocks: list[str] = field(default_factory=list)  # for which the plan has nothing that can be followed
    head_share: float = 1.0  # of the attention heads, on the rank that has the most


def split(module: Any, core: Any, ranks: RankGroup) -> TensorParallelPlan:
    """TensorParallelPlan `module` in place. `core` is the transformers model in it."""
    if ranks.size == 1:
        return TensorParallelPlan()
    splitter = _Splitter(module, ranks)
    text = core.config.get_text_config()
    key_heads = getattr(text, "num_key_value_heads", None) or getattr(text, "num_attention_heads", 1)
    for name, styles in _blocks(core, text.base_model_tp_plan or {}).items():
        block = core.get_submodule(name)
        if not _can_follow(block, styles):
            splitter.cuts.whole_blocks.append(name.rpartition(".")[2])
            continue
        rows = next(getattr(block, child) for child, style in styles.items() if style == "rowwise")
        attends = hasattr(block, "head_dim") or hasattr(block, "head_size")
        if attends and ranks.size > key_heads:
            raise UserError(
                f"parallel.tensor={ranks.size} is more than the model's {key_heads} key-value heads. Lower it."
            )
        if attends:
            splitter.cuts.head_share = len(ranks.share(key_heads, 0)) / key_heads
        splitter.split_block(block, styles, key_heads if attends else rows.in_features)
    splitter.split_vocabulary(core.get_input_embeddings(), core.get_output_embeddings())
    return splitter.cuts


def _blocks(core: Any, plan: dict[str, str]) -> dict[str, dict[str, str]]:
    """The plan's entries, by the module that they are in: attention or an MLP."""
    blocks: dict[str, dict[str, str]] = {}
    for pattern, style in plan.items():
        parent, _, child = pattern.rpartition(".")
        matches = re.compile(r"(.*\.)?" + re.escape(parent).replace(r"\*", r"\d+")).fullmatch
        for name, module in core.named_modules():
            if parent and matches(name) and "vis" not in name and getattr(module, child, None) is not None:
                blocks.setdefault(name, {})[child] = style
    return blocks


def _can_follow(block: nn.Module, styles: dict[str, str]) -> bool:
    linear = [getattr(block, child) for child, style in styles.items() if style != _SUMMED]
    known = set(styles.values()) - {_SUMMED} == {"colwise", "rowwise"}
    return known and all(is_stock(layer, nn.Linear) or is_mergeable(layer) for layer in linear)


class _Splitter:
    def __init__(self, module: nn.Module, ranks: RankGroup) -> None:
        self.ranks, self.cuts = ranks, TensorParallelPlan()
        self.names = {weight: name for name, weight in module.named_parameters()}

    def split_block(self, block: nn.Module, styles: dict[str, str], units: int) -> None:
        """`units` are what must not be cut apart: key heads with their query heads, or single neurons."""
        own, hooks = self.ranks.share(units), _BlockHooks(self.ranks)
        for child, style in styles.items():
            layer = getattr(block, child)
            if style == _SUMMED:
                self.cuts.summed |= {self.names[weight] for weight in layer.parameters()}
            elif style == "colwise":
                self._split_linear(layer, 0, own, units)
                layer.register_forward_pre_hook(hooks.enter)
            else:
                self._split_linear(layer, 1, own, units)
                layer.register_forward_hook(hooks.leave)

    def split_vocabulary(self, embedding: Any, head: Any) -> None:
        if not isinstance(embedding, nn.Embedding):
            raise UserError(
                "parallel.tensor cannot split embeddings that have an adapter. Take them out of its targets."
            )
        rows, ids = len(embedding.weight), len(head.weight)
        own = self.ranks.share(rows)
        self._cut(embedding.weight, 0, own, rows)
        padding = embedding.padding_idx
        embedding.padding_idx = padding - own.start if padding is not None and padding in own else None
        hooks = _EmbeddingHooks(self.ranks, own)
        embedding.register_forward_pre_hook(hooks.enter)
        embedding.register_forward_hook(hooks.leave)
        # No hook for the head: `token_stats` and the sampler take its shard.
        self._split_linear(head, 0, self.ranks.share(ids), ids)
        self.cuts.vocab_shard = Shard(self.ranks.share(ids).start, ids, self.ranks)

    def _split_linear(self, layer: Any, dim: int, own: range, units: int) -> None:
        base = getattr(layer, "base_layer", layer)
        self._cut(base.weight, dim, own, units)
        if dim == 0 and base.bias is not None:
            self._cut(base.bias, 0, own, units)
        if base is not layer:
            cut, whole = (layer.lora_B, layer.lora_A) if dim == 0 else (layer.lora_A, layer.lora_B)
            for weight in cut.parameters():
                self._cut(weight, dim, own, units)
            self.cuts.summed |= {self.names[weight] for weight in whole.parameters()}

    def _cut(self, weight: Any, dim: int, own: range, units: int) -> None:
        if (name := self.names[weight]) not in self.cuts.cut:  # it may be tied to one that has been
            total = weight.shape[dim]
            if total % units:
                raise UserError(f"parallel.tensor cannot split {name} by its {units} heads. Set parallel.tensor=1.")
            self.cuts.cut[name] = Cut(dim, own.start * total // units, total)
            weight.data = weight.data.narrow(dim, own.start * total // units, len(own) * total // units)


class _BlockHooks:
    def __init__(self, ranks: RankGroup) -> None:
        self.ranks = ranks
        self.entered: tuple[Tensor, Tensor] | None = None

    def enter(self, layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        # Query, key and value read one input, whose gradient is then summed over the ranks once and not three times.
        if self.entered is None or self.entered[0] is not inputs[0]:
            self.entered = inputs[0], self.ranks.copy_to(inputs[0])
        return self.entered[1]

    def leave(self, layer: Any, inputs: object, output: Tensor) -> Tensor:
        self.entered = None
        if layer.bias is None:
            return self.ranks.reduce_from(output)
        bias = layer.bias.to(output.dtype)  # every rank has added it
        return self.ranks.reduce_from(output - bias) + bias


class _EmbeddingHooks:
    def __init__(self, ranks: RankGroup, own: range) -> None:
        self.ranks, self.own = ranks, own
        self.inside = torch.zeros(())

    def enter(self, layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        places = (inputs[0] - self.own.start).clamp(0, len(self.own) - 1)
        self.inside = places == inputs[0] - self.own.start
        return places

    def leave(self, layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
        return self.ranks.reduce_from(output * self.inside[..., None])
