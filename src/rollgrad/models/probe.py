"""Compares each fast path with the model's own forward at start-up, and keeps those that agree."""

import logging
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rollgrad.errors import UserError, first_line
from rollgrad.fast_paths import is_enabled
from rollgrad.hardware import matmul_error
from rollgrad.head import Logits
from rollgrad.models.adapters import uncompiled
from rollgrad.models.attention.eager import AttentionParams
from rollgrad.models.attention.packed import PackedAttention
from rollgrad.models.language_model import LanguageModel, LinearHead, ModelProfile
from rollgrad.models.lora import is_mergeable
from rollgrad.models.patches.attention_interface import UnsupportedError
from rollgrad.models.patches.forwards import has_hooks, is_unpatched
from rollgrad.models.patches.fusion import Fusion, find_fusion
from rollgrad.models.patches.recurrence_interface import find_recurrent_functions, reference_recurrence
from rollgrad.models.patches.widening import Widened
from rollgrad.models.recurrence.packed import PackedRecurrence
from rollgrad.models.spec import context_length
from rollgrad.native.scan import ScanInputs
from rollgrad.records import PackedBatch, PrefixGroup, Trajectory, pack

log = logging.getLogger(__name__)

_GROWTH = 60  # from one matmul's error to the most that a whole model's logits may differ by
_PER_LAYER = 1e-5  # depth magnifies rounding: two passes through the 30 layers of a 4-bit SmolLM2 differ by 6e-5


def probe(module: Any, dtype: torch.dtype, *, key: str, checkpointing: bool = False) -> LanguageModel:
    """Wraps `module` with the fastest paths that match its own forward. `key` names it in messages."""
    with reference_recurrence(module):
        return _probe(module, dtype, key, checkpointing)


def _probe(module: Any, dtype: torch.dtype, key: str, checkpointing: bool) -> LanguageModel:
    model = LanguageModel(module.eval(), torch.float32)  # as bfloat16's noise would hide a small difference
    batch = pack(probe_trajectories(model))
    expected = _expected_logits(model, batch, key)
    model = replace(model, profile=ModelProfile(vocab_size=expected.shape[1]))

    def attempt(fallback: str, make: Callable[[], LanguageModel], *, profiled: bool = True) -> LanguageModel | None:
        try:
            candidate = make()
            with torch.no_grad():
                logits = candidate.logits(candidate.predict(batch)).tile(slice(None), slice(None))
            if not agree(logits, expected, model):
                raise UnsupportedError("its own forward gives other logits")
            return replace(candidate, profile=_profile(candidate, batch)) if profiled else candidate
        except Exception as error:
            reason = first_line(error) if isinstance(error, UnsupportedError) else f"trying raised {error!r:.120}"
            log.warning("%s (%s) takes a plain path, as %s: %s.", key, type(model.hf_model).__name__, reason, fallback)
            return None

    if is_enabled("tiled_head"):
        held = "the logits of a whole micro-batch are held in memory"
        model = attempt(held, lambda: _with_linear_head(model), profiled=False) or model  # each layout below is
    padded = "batches are padded, each completion computes its prompt, and sampling takes one group at a time"
    packed = replace(model, layout="packed", recurrent_functions=find_recurrent_functions(model.hf_model))
    model = (
        (attempt(padded, lambda: packed) if is_enabled("packing") else None)
        or attempt("sequences run one at a time", lambda: replace(model, layout="padded"))
        or replace(model, profile=_profile(model, batch))
    )
    with model.widened():
        fusion = find_fusion(model.hf_model, dtype) if is_enabled("fused_layers") else Fusion()
    if fusion != Fusion():
        model = attempt("its elementwise steps are not fused", lambda: replace(model, fusion=fusion)) or model
    if checkpointing and not model.layers:
        raise UserError("model.activation_checkpointing: this model marks no layers to checkpoint. Turn it off.")
    return replace(model, dtype=dtype, checkpointing=checkpointing)


def agree(logits: Tensor, expected: Tensor, model: LanguageModel) -> bool:
    """Whether two sets of logits differ by no more than rounding in the model's arithmetic explains."""
    finite = expected.isfinite()
    in_float32 = max(_PER_LAYER * max(len(model.layers), 3), _GROWTH * matmul_error(logits.device))
    tolerance = min(in_float32, 5e-2) if model.dtype == torch.float32 else 5e-2
    close = (logits - expected)[finite].norm() <= tolerance * expected[finite].norm()
    return bool(close) and torch.equal(logits.isfinite(), finite)


def probe_trajectories(model: LanguageModel) -> list[Trajectory]:
    """Two prompts and their completions, all of unequal lengths."""
    vocab_size = model.hf_model.get_input_embeddings().weight.shape[0]
    margin = vocab_size // 4  # special ids, which some models treat differently, lie at either end
    max_length = min(context_length(model.hf_model.config) or 10, model.packable_length or 10, 10) // 2
    generator = torch.Generator().manual_seed(0)

    def tokens(count: int) -> tuple[int, ...]:
        return tuple(
            torch.randint(margin, vocab_size - margin, (min(count, max_length),), generator=generator).tolist()
        )

    long, short = tokens(5), tokens(2)
    pairs = [(long, tokens(3)), (long, tokens(5)), (short, tokens(4))]
    return [Trajectory(0, prompt, completion) for prompt, completion in pairs]


@torch.no_grad()
def _expected_logits(model: LanguageModel, batch: PackedBatch, key: str) -> Tensor:
    def forward(ids: tuple[int, ...], module: Any = model.hf_model) -> Tensor:
        inputs = torch.tensor([ids], device=model.device)
        with model.widened():
            output = module(input_ids=inputs, attention_mask=torch.ones_like(inputs), use_cache=False)
        if getattr(output, "logits", None) is None or output.logits.ndim != 3:
            raise UserError(
                f"{key}: {type(model.hf_model).__name__} predicts no tokens. Load it with AutoModelForCausalLM."
            )
        return output.logits[0].float()

    logits = [
        forward(trajectory.prompt_ids + trajectory.completion_ids)[len(trajectory.prompt_ids) - 1 : -1]
        for trajectory in batch.trajectories
    ]
    if logits[0].isnan().any():
        raise UserError(f"{key}: this model's own forward gives NaN, so its weights are damaged. Use other weights.")
    if not agree(forward(batch.trajectories[0].prompt_ids)[-1], logits[0][0], model):
        raise UserError(f"{key}: {type(model.hf_model).__name__} looks at later tokens. Use a causal language model.")
    if model.module is not model.hf_model:  # only the model inside peft's wrapper is ever run
        first = batch.trajectories[0].prompt_ids
        if not agree(forward(first, uncompiled(model.module))[-1], logits[0][0], model):
            raise UserError(f"{key}: its adapter acts outside the model's layers, which rollgrad cannot run. Use LoRA.")
    return torch.cat(logits)


@torch.enable_grad()
def _profile(model: LanguageModel, batch: PackedBatch) -> ModelProfile:
    """Profiles a pass with gradients, which also shows whether anything leaks between packed sequences."""
    weights = {weight.untyped_storage().data_ptr() for weight in model.module.parameters()}
    saved: dict[int, int] = {}
    zeros: list[Tensor] = []  # added to the embeddings, to get a gradient there even if they are frozen
    layers = _MeasuredLayers(batch.prefix_groups, model.device)

    def count(tensor: Tensor) -> Tensor:
        is_dense = tensor.layout == torch.strided and not isinstance(tensor, Widened)
        if is_dense and (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    def add_zeros(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        zeros.append(torch.zeros_like(output, requires_grad=True))
        return output + zeros[-1]

    with (
        torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor),
        model.hf_model.get_input_embeddings().register_forward_hook(add_zeros),
    ):
        if model.layout == "packed":
            ids, positions, indices = (x.to(model.device) for x in (batch.ids, batch.positions, batch.logits_indices))
            hidden = model.run_packed(ids, positions, layers.attend, indices, model.recurrence_patches(layers)).hidden
        else:
            hidden = model.predict(batch).hidden
    if model.layout == "packed":
        # A convolution or recurrence with small weights can hide inside the tolerance; its gradient is not 0.
        (gradient,) = torch.autograd.grad(hidden[-1].square().cumsum(0).sum(), zeros[0])
        leaks = gradient.flatten(0, -2)[: batch.prefix_groups[-1].prompt.start].any()
        if leaks or not (layers.kv_elements or layers.state_elements):
            raise UnsupportedError("it mixes tokens outside transformers' shared attention, convolutions and scans")
    tokens = sum(zero.shape[:-1].numel() for zero in zeros) or len(batch.ids)
    sizes = layers.kv_elements, tuple(layers.kv_layers), layers.state_elements
    return ModelProfile(model.profile.vocab_size, hidden.shape[1], sum(saved.values()) // tokens, *sizes)


class _MeasuredLayers(PackedRecurrence):
    """Runs the layers that mix a packed batch's tokens, and counts what an engine would have to cache for them."""

    def __init__(self, prefix_groups: Sequence[PrefixGroup], device: torch.device) -> None:
        super().__init__(prefix_groups, device)
        self.kv_elements = self.state_elements = 0
        self.kv_layers: list[int] = []
        self._distinct: dict[Hashable, tuple[Tensor, Tensor]] = {}  # held, so that no others get their addresses

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        views = tuple((x.data_ptr(), x.shape, x.stride()) for x in (key, value))
        if views not in self._distinct:
            self._distinct[views] = key.detach(), value.detach()
            self.kv_elements += key[0].numel() + value[0].numel()
        self.kv_layers.append(list(self._distinct).index(views))
        return PackedAttention(self.prefix_groups, self.device)(query, key, value, params)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
        self.state_elements += weight.numel() - len(weight)
        return super().convolve(x, weight, bias, silu=silu)

    def scan(self, inputs: ScanInputs) -> Tensor:
        self.state_elements += math.prod(inputs.state_shape)
        return super().scan(inputs)


def _with_linear_head(model: LanguageModel) -> LanguageModel:
    """Replaces the LM head's output with known values, and fits a scale and a soft cap to the logits that result."""
    lm_head = model.hf_model.get_output_embeddings()
    if lm_head is None or has_hooks(lm_head) or not (is_unpatched(lm_head, nn.Linear) or is_mergeable(lm_head)):
        raise UnsupportedError("its output layer is not a plain linear one")
    tiny, huge = 2.0**-20, 2.0**40
    generator = torch.Generator().manual_seed(0)
    injected = []

    def inject(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        values = (6 * torch.rand(output.shape, generator=generator) - 3).to(output.device)
        values = values * values.abs().mul(2).exp()  # up to 1,200 either way, most of them small
        values.view(-1)[:2] = values.new_tensor([tiny, huge])
        injected.append(values)
        return values.clone()

    ids = torch.tensor([probe_trajectories(model)[0].prompt_ids], device=model.device)
    with model.widened(), lm_head.register_forward_hook(inject), torch.enable_grad():
        logits = model.hf_model(input_ids=ids, use_cache=False).logits
    # The injected values carry no gradient, so any that arrives comes from a weight or state after the layer.
    if len(injected) != 1 or logits.requires_grad or logits.shape != injected[0].shape:
        raise UnsupportedError("its logits depend on more than its output layer")
    at_tiny, at_huge = logits.flatten()[:2].tolist()
    # Seven digits undo the rounding of float32, so that a model with no scale gets exactly 1.
    scale = float(f"{at_tiny / tiny:.7g}")
    scale = 1.0 if abs(scale - 1) < 3e-7 else scale
    head = LinearHead(scale, at_huge if 0 < at_huge < scale * huge / 2 else None)
    fitted = Logits(injected[0].flatten(0, -2), None, None, scale, head.softcap).tile(slice(None), slice(None))
    if not torch.allclose(fitted, logits.flatten(0, -2).float(), rtol=1e-5, atol=1e-6):
        raise UnsupportedError("it changes its logits by more than a scale and a soft cap")
    return replace(model, head=head)
