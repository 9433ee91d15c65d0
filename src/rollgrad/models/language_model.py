"""Runs a causal language model: from a packed batch to the hidden states and log-probs of its targets."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_layers import GradientCheckpointingLayer

from rollgrad.head import ExactKL, Logits, TokenStats, View, token_stats
from rollgrad.models.adapters import unwrapped
from rollgrad.models.attention.eager import Attend, Window
from rollgrad.models.attention.packed import PackedAttention
from rollgrad.models.lora import merged_weight
from rollgrad.models.origin import Origin
from rollgrad.models.patches.attention_interface import patch_attention
from rollgrad.models.patches.expert_lora import ExpertLora
from rollgrad.models.patches.forwards import Patch, checkpoint_layers, patch_forwards, skip_lm_head
from rollgrad.models.patches.fusion import FusedKernels, Fusion
from rollgrad.models.patches.linear import has_gradient, linear_forwards
from rollgrad.models.patches.recurrence_interface import RecurrentFunctions, patch_recurrence
from rollgrad.models.patches.widening import Widening, stored
from rollgrad.models.recurrence import Recurrence
from rollgrad.models.recurrence.packed import PackedRecurrence
from rollgrad.models.sharding.context_parallel import gather_tokens, local_tokens, ulysses_attention
from rollgrad.models.sharding.layout import Sharding
from rollgrad.models.spec import context_length, packable_length
from rollgrad.models.text_model import text_modules
from rollgrad.models.vision.cache import ImageCache
from rollgrad.models.vision.encoding import ImageEncoder
from rollgrad.models.vision.spans import ImageSpan, row_spans
from rollgrad.models.vision.splicing import splice_images
from rollgrad.records import PackedBatch, Support, Trajectory
from rollgrad.records.images import PromptImages
from rollgrad.records.tensors import to_device

# Of a micro-batch's logits, kept for its backward pass. A CPU's has some hundreds of tokens, so this is most of them.
LOGITS_CACHE_BYTES = {"cpu": 128 * 2**20}


@dataclass(frozen=True)
class Prediction:
    """The output of a forward pass."""

    hidden: Tensor  # [tokens, hidden]: the input of the LM head
    logits: Tensor | None = None  # [tokens, vocabulary]: only from a model that has no `LinearHead`


@dataclass(frozen=True)
class LinearHead:
    """An LM head that `token_stats` can tile: a linear layer, then at most a scale and a soft cap."""

    scale: float = 1.0
    softcap: float | None = None


@dataclass(frozen=True)
class ModelProfile:
    """The sizes that the probe measured."""

    vocab_size: int = 0  # of the LM head, which may exceed the tokenizer's
    hidden_size: int = 0
    activation_bytes: int = 0  # kept for the backward pass, per token, in float32
    kv_elements: int = 0  # in the keys and values of all layers, per token
    kv_layers: tuple[int, ...] = ()  # for each call of attention, whose keys and values it takes: layers may share them
    state_elements: int = 0  # in the convolutions' and scans' states of all layers, per sequence


@dataclass(frozen=True)
class LanguageModel:
    """A model with the fast paths that `probe` chose for it. It stays in eval mode, so that no dropout acts."""

    module: Any  # a transformers model, or a peft model around one
    dtype: torch.dtype  # the compute dtype
    layout: Literal["packed", "padded", "single"] = "single"  # how sequences are batched
    head: LinearHead | None = None
    profile: ModelProfile = ModelProfile()
    fusion: Fusion = field(default_factory=Fusion)
    recurrent_functions: RecurrentFunctions = ()  # of a hybrid model that is packed
    sharding: Sharding = field(default_factory=Sharding)
    checkpointing: bool = False
    origin: Origin = field(default_factory=Origin)  # of the policy
    own_vocab_size: int | None = None  # of a reference model whose head was padded to the policy's size
    processor: Any = None  # transformers' own, if the run has images
    image_cache: ImageCache = field(default_factory=ImageCache)  # shared by the models that have one frozen tower
    windows: dict[int, Window] = field(default_factory=dict)  # a cache for `patch_attention`

    @cached_property
    def hf_model(self) -> Any:
        return unwrapped(self.module)

    @cached_property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    @cached_property
    def layers(self) -> list[nn.Module]:
        """Those of the text model. FSDP's ranks run them in lockstep, which they cannot do with a tower's."""
        text = text_modules(self.hf_model)
        return [layer for layer in _outermost_layers(self.hf_model) if layer in text]

    @cached_property
    def image_encoder(self) -> ImageEncoder:
        return ImageEncoder(self.hf_model, self.processor, self.image_cache, self.dtype)

    @cached_property
    def packable_length(self) -> int | None:
        return packable_length(self.hf_model.config)

    @property
    def context_length(self) -> int | None:
        """The longest sequence allowed. FSDP's ranks run in lockstep, so under FSDP none may need to run alone."""
        limits = [context_length(self.hf_model.config), self.sharding.fsdp_template and self.packable_length]
        return min(filter(None, limits), default=None)

    def can_pack(self, length: int) -> bool:
        """Whether a sequence of this length may go in a packed batch."""
        return self.layout == "packed" and self.can_batch(length)

    def can_batch(self, length: int) -> bool:
        """Whether a sequence of this length gives the same result in a batch as alone."""
        return self.layout != "single" and (self.packable_length is None or length <= self.packable_length)

    def logits(self, prediction: Prediction) -> Logits:
        if self.head is None:
            assert prediction.logits is not None
            return Logits(prediction.logits, None)
        lm_head = self.hf_model.get_output_embeddings()
        weight = stored(merged_weight(lm_head))
        weight = weight if self.dtype == torch.float32 else weight.to(self.dtype)  # a narrow one is widened by tiles
        return Logits(prediction.hidden.to(self.dtype), weight, lm_head.bias, self.head.scale, self.head.softcap)

    def head_gradient(self) -> Tensor | None:
        """The gradient of the LM head's own weight, if the tiles of its logits can be added straight to it."""
        lm_head = self.hf_model.get_output_embeddings()
        is_own = self.head is not None and isinstance(lm_head, nn.Linear) and has_gradient(lm_head.weight)
        return lm_head.weight.grad if is_own and lm_head.weight.dtype == torch.float32 else None

    def predict(self, batch: PackedBatch, patches: Sequence[Patch] = ()) -> Prediction:
        """The forward pass, with one hidden state for each of the batch's targets."""
        longest = max(trajectory.length for trajectory in batch.trajectories)
        if self.can_pack(longest):
            groups, shifted = [group for group in batch.prefix_groups if group.images], batch.positions.clone()
            spans = [ImageSpan(group.prompt.start, group.images) for group in groups if group.images]
            for group, span in zip(groups, spans, strict=True):
                after = slice(span.start + span.images.length, group.completion_tokens.stop)
                shifted[after] += self.position_offset(span.images)
            ids, positions, indices = (to_device(x, self.device) for x in (batch.ids, shifted, batch.logits_indices))
            attend, ranks = PackedAttention(batch.prefix_groups, self.device), self.sharding.mesh.context
            patches = [*patches, *self.recurrence_patches(PackedRecurrence(batch.prefix_groups, self.device))]
            if ranks.size == 1:
                return self.run_packed(ids, positions, attend, indices, patches, spans)
            ulysses = ulysses_attention(attend, len(ids), ranks)
            ids, positions = local_tokens(ids, ranks), local_tokens(positions, ranks)
            spans = [replace(span, start=span.start - ranks.rank * len(ids)) for span in spans]
            local = self.run_packed(ids, positions, ulysses, slice(None), patches, spans)
            return Prediction(_rows(ranks.all_gather_rows(local.hidden, len(local.hidden) * ranks.size), indices))
        if self.can_batch(longest):
            return self._predict_padded(batch.trajectories, patches)
        parts = [self._predict_padded([trajectory], patches) for trajectory in batch.trajectories]
        logits = [part.logits for part in parts if part.logits is not None]
        return Prediction(torch.cat([part.hidden for part in parts]), torch.cat(logits) if logits else None)

    def recurrence_patches(self, recurrence: Recurrence) -> list[Patch]:
        """What `run_packed` needs to keep the sequences apart in a hybrid model's convolutions and scans."""
        return [partial(patch_recurrence, self.recurrent_functions, recurrence)] if self.recurrent_functions else []

    def position_offset(self, images: PromptImages | None) -> int:
        """What to add to the position of every token after the first `images.length`. Multi-axis RoPE has one."""
        return self.image_encoder.position_offset(images) if images else 0

    def row_positions(self, images: Sequence[PromptImages | None], start: int, stop: int) -> dict[str, Tensor]:
        """`position_ids` for the columns [start, stop) of rows that begin with these prompts, if the model needs it."""
        if self.processor is None or not self.image_encoder.shifts_positions:
            return {}
        offsets = torch.tensor([self.position_offset(each) for each in images])
        return {"position_ids": to_device(torch.arange(start, stop) + offsets[:, None], self.device)}

    def run_packed(
        self,
        ids: Tensor,
        positions: Tensor,
        attend: Attend,
        indices: Tensor | slice,
        patches: Sequence[Patch] = (),
        images: Sequence[ImageSpan] = (),
    ) -> Prediction:
        """The forward pass on packed [tokens] ids, with `attend` as the attention function.

        The positions inside `images` are the model's own. Those after them must include `position_offset`.
        """
        # With a mask of ones transformers does not infer packing from the positions; `attend` knows the layout.
        inputs = {"position_ids": positions[None], "attention_mask": torch.ones_like(ids)[None], "use_cache": False}
        with patch_attention(self.hf_model.config, attend, self.windows):
            return self.run(ids[None], indices, patches, images, **inputs)[0]

    def run(
        self,
        ids: Tensor,
        indices: Tensor | slice,
        patches: Sequence[Patch] = (),
        images: Sequence[ImageSpan] = (),
        **inputs: Any,
    ) -> tuple[Prediction, Any]:
        """The forward pass on [batch, length] ids: the flattened tokens at `indices`, and transformers' output."""
        assert self.processor is not None or not images, "a model that is given images needs a processor"
        with self.autocast(), self._patches(patches), ExitStack() as stack:
            is_sharded = self.sharding.fsdp_template is not None
            if images or (is_sharded and self.processor is not None):
                stack.enter_context(splice_images(self.image_encoder, images, sharded=is_sharded))
            if self.head is not None:
                states = stack.enter_context(
                    skip_lm_head(self.hf_model.get_output_embeddings(), self.profile.vocab_size)
                )
            if self.checkpointing and torch.is_grad_enabled():
                stack.enter_context(
                    checkpoint_layers(self._recomputed, self.hf_model.config, partial(self._patches, patches))
                )
            inputs |= self._without_router_loss
            output = self.hf_model(input_ids=ids, output_hidden_states=self.head is None, return_dict=True, **inputs)
        if self.head is not None:
            return Prediction(_rows(states[0], indices)), output
        return Prediction(_rows(output.hidden_states[-1], indices), _rows(output.logits, indices)), output

    @contextmanager
    def widened(self) -> Iterator[None]:
        """Inside it the model's own forward computes as if its frozen weights were float32."""
        with self.widening.applied(), self.expert_lora.applied():
            yield

    @cached_property
    def expert_lora(self) -> ExpertLora:
        return ExpertLora(self.hf_model, self.dtype)

    @cached_property
    def widening(self) -> Widening:
        if self.sharding.gathers_in != torch.float32:  # all weights arrive in the arithmetic's dtype
            return Widening(nn.Module(), self.dtype)
        units = [*self.layers, self.hf_model] if self.sharding.fsdp_template is not None else []
        return Widening(self.hf_model, self.dtype, units)

    def autocast(self) -> AbstractContextManager[Any]:
        # Each weight is used once in a pass, and a cache of casts cannot be captured in a CUDA graph.
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False)

    def reset_dynamic_rope(self) -> None:
        """Runs one token, as dynamic RoPE keeps the frequencies of its longest input until it sees a short one."""
        if self.packable_length is not None:
            with torch.no_grad():
                self.run(torch.zeros(1, 1, dtype=torch.int64, device=self.device), slice(0), use_cache=False)

    def _predict_padded(self, trajectories: Sequence[Trajectory], patches: Sequence[Patch]) -> Prediction:
        sequences = [torch.tensor([*t.prompt_ids, *t.ids_array.tolist()]) for t in trajectories]
        # Padded on the right, where a causal model cannot see it, whatever its kind of position encoding.
        ids = to_device(pad_sequence(sequences, batch_first=True), self.device)
        indices = [
            index * ids.shape[1] + len(trajectory.prompt_ids) + action - 1
            for index, trajectory in enumerate(trajectories)
            for action in trajectory.actions
        ]
        self.reset_dynamic_rope()
        images, width = [trajectory.images for trajectory in trajectories], ids.shape[1]
        inputs = {"attention_mask": torch.ones_like(ids), "use_cache": False, **self.row_positions(images, 0, width)}
        return self.run(ids, to_device(indices, self.device), patches, row_spans(images, width), **inputs)[0]

    @cached_property
    def _without_router_loss(self) -> dict[str, bool]:
        """transformers' own would take the batch for one sequence, and nothing reads it."""
        configs = self.hf_model.config, self.hf_model.config.get_text_config()
        asks = any(getattr(config, "output_router_logits", False) for config in configs)
        return {"output_router_logits": False} if asks else {}

    @cached_property
    def _recomputed(self) -> list[nn.Module]:
        """The layers that checkpointing covers: the text model's, and those of a tower that trains."""

        def trains(layer: nn.Module) -> bool:
            # Under FSDP a tower's frozen weights are widened only inside the model's forward.
            return (any if self.sharding.fsdp_template is None else all)(w.requires_grad for w in layer.parameters())

        return [layer for layer in _outermost_layers(self.hf_model) if layer in self.layers or trains(layer)]

    @cached_property
    def _kernels(self) -> FusedKernels:
        return FusedKernels(self.hf_model, self.fusion)

    @cached_property
    def _linear_forwards(self) -> dict[nn.Module, Callable[..., Any]]:
        return linear_forwards(self.hf_model)

    @contextmanager
    def _patches(self, others: Sequence[Patch]) -> Iterator[None]:
        # Not the layers that are already patched, as by `SamplingWeights`.
        layers = {layer: forward for layer, forward in self._linear_forwards.items() if "forward" not in vars(layer)}
        with self.widened(), self._kernels.applied(), patch_forwards(layers), ExitStack() as stack:
            for patch in others:
                stack.enter_context(patch())
            yield


def _rows(tensor: Tensor, indices: Tensor | slice) -> Tensor:
    """Of the flattened tokens. With plain indexing, a CPU's threads would add a shared row's gradients in any order."""
    rows = tensor.flatten(0, -2)
    return rows[indices] if isinstance(indices, slice) else rows.index_select(0, indices)


def _outermost_layers(model: nn.Module) -> list[nn.Module]:
    """Zamba nests them. An inner one would be checkpointed in the forward pass, but not when it is recomputed."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    inner = {module for layer in layers for module in layer.modules() if module is not layer}
    return [layer for layer in layers if layer not in inner]


def model_stats(
    model: LanguageModel,
    prediction: Prediction,
    targets: Tensor,
    temperature: float,
    *,
    entropy: bool = False,
    top_k: int = 0,
    support: Support | None = None,
    views: tuple[View, ...] = (),
    exact: Mapping[str, ExactKL] | None = None,
    vocabulary: int | None = None,
) -> TokenStats:
    """`token_stats` for a model, sharded or not. Every rank gets all tokens, so a loss sees whole completions.

    With `vocabulary`, every distribution is over that many ids, and a target beyond them counts as the last.
    """
    ranks, shard, gradient = model.sharding.mesh.context, model.sharding.tp_plan.vocab_shard, model.head_gradient()
    span, columns = ranks.share(len(targets)), None
    if vocabulary is not None:
        columns, targets = vocabulary - (shard.start if shard else 0), targets.clamp(max=vocabulary - 1)
        shard, gradient = (
            shard and replace(shard, vocabulary=vocabulary),
            None if gradient is None else gradient[:columns],
        )

    def local(logits: Logits) -> Logits:
        logits = logits if columns is None else logits.first(columns)
        return logits if ranks.size == 1 else replace(logits, hidden=logits.hidden[span.start : span.stop])

    logits = local(model.logits(prediction))
    stats = token_stats(
        logits.hidden,
        logits.weight,
        targets[span.start : span.stop],
        temperature,
        entropy,
        top_k,
        bias=logits.bias,
        scale=logits.scale,
        softcap=logits.softcap,
        support=support if support is None or ranks.size == 1 else support.select(span),
        views=views,
        exact={name: replace(kl, anchor=local(kl.anchor)) for name, kl in (exact or {}).items()},
        shard=shard,
        weight_gradient=gradient,
        finite_weight=True,  # or the model's own backward would give NaN
        cache_bytes=LOGITS_CACHE_BYTES.get(model.device.type, 0),
    )
    return stats if ranks.size == 1 else gather_tokens(stats, ranks, len(targets))
