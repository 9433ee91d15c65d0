"""Megatron-style tensor parallelism, applied by the `base_model_tp_plan` of a model's transformers config.

Weights become plain slices, and hooks add the collectives. DTensor is not used, as it splits evenly and heads may not
divide evenly: SmolLM2 has three KV heads.
"""

import math
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from rollgrad.errors import UserError
from rollgrad.head import Shard
from rollgrad.models.lora import is_mergeable
from rollgrad.models.patches.forwards import is_unpatched
from rollgrad.models.spec import layer_values
from rollgrad.models.text_model import text_modules
from rollgrad.parallel import RankGroup

_GRAD_ALLREDUCE = "replicated_with_grad_allreduce"


@dataclass(frozen=True)
class Split:
    """Where this rank's slice of a weight starts along `dim`, of `total`."""

    dim: int
    start: int
    total: int


@dataclass
class TensorParallelPlan:
    """How a model's weights are split, by name. The others are replicated."""

    vocab_shard: Shard | None = None
    splits: dict[str, Split] = field(default_factory=dict)
    partial_grads: set[str] = field(default_factory=set)  # replicated, with gradients that need an all-reduce
    replicated_blocks: list[str] = field(default_factory=list)  # whose styles are not supported
    head_fraction: float = 1.0  # of the attention heads, on the rank that has the most


def apply_tensor_parallel(module: Any, hf_model: Any, ranks: RankGroup) -> TensorParallelPlan:
    """Splits `module` in place. `hf_model` is the transformers model inside it."""
    if ranks.size == 1:
        return TensorParallelPlan()
    splitter = _Splitter(module, ranks)
    text = hf_model.config.get_text_config()
    # Where layers differ, a unit is as many heads as divide every layer's.
    kv_heads = math.gcd(*layer_values(hf_model.config, "num_key_value_heads", "num_attention_heads")) or 1
    for name, styles in _blocks(hf_model, text.base_model_tp_plan or {}).items():
        block = hf_model.get_submodule(name)
        if not _is_supported(block, styles):
            splitter.plan.replicated_blocks.append(name.rpartition(".")[2])
            continue
        rowwise = next(getattr(block, child) for child, style in styles.items() if style == "rowwise")
        is_attention = hasattr(block, "head_dim") or hasattr(block, "head_size")
        if is_attention and ranks.size > kv_heads:
            raise UserError(
                f"parallel.tensor={ranks.size} is more than the model's {kv_heads} key-value heads. Lower it."
            )
        if is_attention:
            splitter.plan.head_fraction = len(ranks.share(kv_heads, 0)) / kv_heads
        splitter.split_block(block, styles, kv_heads if is_attention else rowwise.in_features)
    splitter.split_vocabulary(hf_model.get_input_embeddings(), hf_model.get_output_embeddings())
    return splitter.plan


def _blocks(hf_model: Any, plan: dict[str, str]) -> dict[str, dict[str, str]]:
    """The plan's entries, by the module that they are in: attention or an MLP."""
    blocks: dict[str, dict[str, str]] = {}
    text = text_modules(hf_model)  # every rank holds all of a tower
    for pattern, style in plan.items():
        parent, _, child = pattern.rpartition(".")
        matches = re.compile(r"(.*\.)?" + re.escape(parent).replace(r"\*", r"\d+")).fullmatch
        for name, module in hf_model.named_modules():
            if parent and matches(name) and module in text and getattr(module, child, None) is not None:
                blocks.setdefault(name, {})[child] = style
    return blocks


def _is_supported(block: nn.Module, styles: dict[str, str]) -> bool:
    linear = [getattr(block, child) for child, style in styles.items() if style != _GRAD_ALLREDUCE]
    known = set(styles.values()) - {_GRAD_ALLREDUCE} == {"colwise", "rowwise"}
    return known and all(is_unpatched(layer, nn.Linear) or is_mergeable(layer) for layer in linear)


class _Splitter:
    def __init__(self, module: nn.Module, ranks: RankGroup) -> None:
        self.ranks, self.plan = ranks, TensorParallelPlan()
        self.names = {weight: name for name, weight in module.named_parameters()}

    def split_block(self, block: nn.Module, styles: dict[str, str], units: int) -> None:
        """`units` counts what the ranks divide among them: KV heads with their query heads, or an MLP's neurons."""
        shard, hooks = self.ranks.share(units), _BlockHooks(self.ranks)
        for child, style in styles.items():
            layer = getattr(block, child)
            if style == _GRAD_ALLREDUCE:
                self.plan.partial_grads |= {self.names[weight] for weight in layer.parameters()}
            elif style == "colwise":
                self._split_linear(layer, 0, shard, units)
                layer.register_forward_pre_hook(hooks.pre_forward)
            else:
                self._split_linear(layer, 1, shard, units)
                layer.register_forward_hook(hooks.post_forward)

    def split_vocabulary(self, embedding: Any, head: Any) -> None:
        if not isinstance(embedding, nn.Embedding):
            raise UserError(
                "parallel.tensor cannot split embeddings that have an adapter. Take them out of its targets."
            )
        size, ids = len(embedding.weight), len(head.weight)
        shard = self.ranks.share(size)
        self._split(embedding.weight, 0, shard, size)
        padding = embedding.padding_idx
        embedding.padding_idx = padding - shard.start if padding is not None and padding in shard else None
        hooks = _VocabParallelHooks(self.ranks, shard)
        embedding.register_forward_pre_hook(hooks.pre_forward)
        embedding.register_forward_hook(hooks.post_forward)
        # No hook for the head: `token_stats` and the sampler take its shard.
        self._split_linear(head, 0, self.ranks.share(ids), ids)
        self.plan.vocab_shard = Shard(self.ranks.share(ids).start, ids, self.ranks)

    def _split_linear(self, layer: Any, dim: int, shard: range, units: int) -> None:
        base = getattr(layer, "base_layer", layer)
        self._split(base.weight, dim, shard, units)
        if dim == 0 and base.bias is not None:
            self._split(base.bias, 0, shard, units)
        if base is not layer:
            sharded, replicated = (layer.lora_B, layer.lora_A) if dim == 0 else (layer.lora_A, layer.lora_B)
            for weight in sharded.parameters():
                self._split(weight, dim, shard, units)
            self.plan.partial_grads |= {self.names[weight] for weight in replicated.parameters()}

    def _split(self, weight: Any, dim: int, shard: range, units: int) -> None:
        if (name := self.names[weight]) not in self.plan.splits:  # it may be tied to one that is already split
            total = weight.shape[dim]
            if total % units:
                raise UserError(f"parallel.tensor cannot split {name} by its {units} heads. Set parallel.tensor=1.")
            self.plan.splits[name] = Split(dim, shard.start * total // units, total)
            weight.data = weight.data.narrow(dim, shard.start * total // units, len(shard) * total // units)


class _BlockHooks:
    """Copies the input of a block's column-parallel layers, and reduces the output of its row-parallel one."""

    def __init__(self, ranks: RankGroup) -> None:
        self.ranks = ranks
        self.copied: tuple[Tensor, Tensor] | None = None

    def pre_forward(self, layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        # Query, key and value read one input, whose gradient is then summed over the ranks once and not three times.
        if self.copied is None or self.copied[0] is not inputs[0]:
            self.copied = inputs[0], self.ranks.copy_to(inputs[0])
        return self.copied[1]

    def post_forward(self, layer: Any, inputs: object, output: Tensor) -> Tensor:
        self.copied = None
        if layer.bias is None:
            return self.ranks.reduce_from(output)
        bias = layer.bias.to(output.dtype)  # every rank has added it
        return self.ranks.reduce_from(output - bias) + bias


class _VocabParallelHooks:
    def __init__(self, ranks: RankGroup, shard: range) -> None:
        self.ranks, self.shard = ranks, shard
        self.inside = torch.zeros(())

    def pre_forward(self, layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        indices = (inputs[0] - self.shard.start).clamp(0, len(self.shard) - 1)
        self.inside = indices == inputs[0] - self.shard.start
        return indices

    def post_forward(self, layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
        return self.ranks.reduce_from(output * self.inside[..., None])
