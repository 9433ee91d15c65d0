"""A causal language model as rollgrad runs it: from a pack to the states that predict its tokens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rollgrad.head import Logits
from rollgrad.models.attention.packed import PackedAttention
from rollgrad.models.attention.params import Attend, Window
from rollgrad.models.lora import has_adapters
from rollgrad.models.output_head import HeadForm
from rollgrad.models.patches.accumulation import accumulating_forwards
from rollgrad.models.patches.attention_interface import attending, implementation
from rollgrad.models.patches.forwards import forwards_replaced
from rollgrad.models.patches.fusion import Fusion
from rollgrad.models.positions import context_length, packable_length
from rollgrad.models.sharding.context_parallel import across, own_rows
from rollgrad.models.sharding.layout import Sharding
from rollgrad.records import PackedBatch, Trajectory


@dataclass(frozen=True)
class Prediction:
    hidden: Tensor  # [tokens, hidden]: the input of the output layer
    logits: Tensor | None = None  # [tokens, vocabulary]: only from a model whose head has no `HeadForm`


@dataclass(frozen=True)
class ModelProfile:
    """What the probe measured."""

    vocab_size: int = 0  # the head's rows, which may be more than the tokenizer's ids
    hidden_size: int = 0
    activation_bytes: int = 0  # kept for the backward pass, per row, in float32
    kv_elements: int = 0  # in the keys and values of all layers, per row


@dataclass(frozen=True)
class LanguageModel:
    """`probe` makes these. The module stays in eval mode throughout, so that no form of dropout acts."""

    module: Any  # a transformers model, or a peft model around one
    dtype: torch.dtype  # of the arithmetic
    layout: Literal["packed", "padded", "single"] = "single"
    head: HeadForm | None = None
    profile: ModelProfile = ModelProfile()
    fusion: Fusion = field(default_factory=Fusion)
    sharding: Sharding = field(default_factory=Sharding)
    checkpointing: bool = False
    windows: dict[int, Window] = field(default_factory=dict)

    @cached_property
    def core(self) -> Any:
        return self.module.get_base_model() if has_adapters(self.module) else self.module

    @cached_property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    @cached_property
    def layers(self) -> list[nn.Module]:
        return [module for module in self.core.modules() if isinstance(module, GradientCheckpointingLayer)]

    @cached_property
    def packable_length(self) -> int | None:
        return packable_length(self.core.config)

    @property
    def context_length(self) -> int | None:
        """Under FSDP the ranks keep in step, which a sequence that has to run alone would break."""
        limits = [context_length(self.core.config), self.sharding.skeleton and self.packable_length]
        return min(filter(None, limits), default=None)

    def packs(self, length: int) -> bool:
        """Whether a sequence of this length may take the fast path."""
        return self.layout == "packed" and self.mixes(length)

    def mixes(self, length: int) -> bool:
        """Whether a sequence of this length gives the same result beside others."""
        return self.layout != "single" and (self.packable_length is None or length <= self.packable_length)

    def logits(self, prediction: Prediction) -> Logits:
        if self.head is None:
            assert prediction.logits is not None
            return Logits(prediction.logits, None)
        return self.head.logits(self.core.get_output_embeddings(), prediction.hidden, self.dtype)

    def predict(self, pack: PackedBatch) -> Prediction:
        """One row for each of the pack's targets."""
        longest = max(trajectory.length for trajectory in pack.trajectories)
        if self.packs(longest):
            ids, positions, rows = (x.to(self.device) for x in (pack.ids, pack.positions, pack.logits_indices))
            attend, ranks = PackedAttention(pack.prefix_groups, self.device), self.sharding.mesh.context
            if ranks.size == 1:
                return self.run_packed(ids, positions, attend, rows)
            shared = across(attend, len(ids), ranks)
            own = self.run_packed(own_rows(ids, ranks), own_rows(positions, ranks), shared, slice(None)).hidden
            return Prediction(ranks.all_gather_rows(own, len(own) * ranks.size)[rows])
        if self.mixes(longest):
            return self._predict_padded(pack.trajectories)
        parts = [self._predict_padded([trajectory]) for trajectory in pack.trajectories]
        logits = [part.logits for part in parts if part.logits is not None]
        return Prediction(torch.cat([part.hidden for part in parts]), torch.cat(logits) if logits else None)

    def run_packed(self, ids: Tensor, positions: Tensor, attend: Attend, rows: Tensor | slice) -> Prediction:
        """The model's own modules on one row of tokens, with `attend` in the place of its attention."""
        # With a mask of ones transformers does not read packing into the positions; `attend` knows the layout.
        inputs = {"position_ids": positions[None], "attention_mask": torch.ones_like(ids)[None], "use_cache": False}
        with attending(self.core.config, attend, self.windows):
            return self.run(ids[None], rows, **inputs)[0]

    def run(self, ids: Tensor, rows: Tensor | slice, **inputs: Any) -> tuple[Prediction, Any]:
        """The model's own forward on [batch, length] ids: these rows of the flattened result, and its whole output."""
        states: list[Tensor] = []

        def intercept(hidden: Tensor) -> Tensor:
            states.append(hidden)
            return hidden.new_empty(*hidden.shape[:-2], 0, self.profile.vocab_size)

        with ExitStack() as stack:
            stack.enter_context(self.autocast())
            stack.enter_context(self._fused())
            if self.head is not None:
                stack.enter_context(forwards_replaced({self.core.get_output_embeddings(): intercept}))
            if self.checkpointing and torch.is_grad_enabled():
                stack.enter_context(self._checkpointed())
            output = self.core(input_ids=ids, output_hidden_states=self.head is None, return_dict=True, **inputs)
        if self.head is not None:
            return Prediction(states[0].flatten(0, 1)[rows]), output
        return Prediction(output.hidden_states[-1].flatten(0, 1)[rows], output.logits.flatten(0, 1)[rows]), output

    def autocast(self) -> AbstractContextManager[Any]:
        # Each weight is used once in a pass, and a cache of casts cannot be captured in a CUDA graph.
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False)

    def forget_long_sequences(self) -> None:
        """Dynamic RoPE keeps the frequencies of the longest sequence that it has seen, until it sees a short one."""
        if self.packable_length is not None:
            with torch.no_grad():
                self.run(torch.zeros(1, 1, dtype=torch.int64, device=self.device), slice(0), use_cache=False)

    def _predict_padded(self, trajectories: Sequence[Trajectory]) -> Prediction:
        sequences = [torch.tensor(trajectory.prompt_ids + trajectory.completion_ids) for trajectory in trajectories]
        # On the right, where a causal model cannot see it, whatever its kind of position encoding.
        ids = pad_sequence(sequences, batch_first=True).to(self.device)
        rows = [
            index * ids.shape[1] + len(trajectory.prompt_ids) + place - 1
            for index, trajectory in enumerate(trajectories)
            for place in trajectory.actions
        ]
        self.forget_long_sequences()
        inputs = {"attention_mask": torch.ones_like(ids), "use_cache": False}
        return self.run(ids, torch.tensor(rows, device=self.device), **inputs)[0]

    @cached_property
    def _fused_forwards(self) -> dict[nn.Module, Callable[..., Any]]:
        return self.fusion.forwards(self.core)

    @cached_property
    def _accumulating_forwards(self) -> dict[nn.Module, Callable[..., Any]]:
        return accumulating_forwards(self.core, self.dtype)

    @contextmanager
    def _fused(self) -> Iterator[None]:
        layers = {layer: own for layer, own in self._accumulating_forwards.items() if "forward" not in vars(layer)}
        with forwards_replaced(self._fused_forwards | layers), self.fusion.rotating():
            yield

    def _checkpointed(self) -> AbstractContextManager[None]:
        # Not transformers' own switch, which acts only in train mode.
        name = self.core.config._attn_implementation

        @contextmanager
        def as_in_the_forward_pass() -> Iterator[None]:
            with implementation(self.core.config, name), self._fused():
                yield

        options: dict[str, Any] = {
            "use_reentrant": False,
            "preserve_rng_state": False,
            "context_fn": lambda: (nullcontext(), as_in_the_forward_pass()),
        }
        return forwards_replaced({layer: partial(checkpoint, layer.forward, **options) for layer in self.layers})
