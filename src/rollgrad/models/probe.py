"""Compares each fast path with the model's own forward at start-up, and keeps those that agree."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rollgrad.errors import UserError, first_line
from rollgrad.models.attention.packed import PackedAttention
from rollgrad.models.attention.params import AttentionParams
from rollgrad.models.language_model import LanguageModel, ModelProfile
from rollgrad.models.output_head import find_head_form
from rollgrad.models.patches.attention_interface import UnsupportedError
from rollgrad.models.patches.fusion import Fusion, find_fusion
from rollgrad.models.positions import context_length
from rollgrad.records import PackedBatch, Trajectory, pack

log = logging.getLogger(__name__)


def probe(module: Any, dtype: torch.dtype, *, key: str, checkpointing: bool = False) -> LanguageModel:
    """`module` on the fastest paths that compute what its own forward does. `key` names it in messages."""
    # In float32 if the weights allow it: bfloat16's noise would hide a small difference.
    stored = {weight.dtype for weight in module.parameters() if weight.is_floating_point()}
    model = LanguageModel(module.eval(), torch.float32 if stored == {torch.float32} else dtype)
    trial = pack(trial_trajectories(model))
    expected = _own_logits(model, trial, key)
    model = replace(model, profile=ModelProfile(vocab_size=expected.shape[1]))

    def attempt(fallback: str, make: Callable[[], LanguageModel]) -> LanguageModel | None:
        try:
            candidate = make()
            with torch.no_grad():
                logits = candidate.logits(candidate.predict(trial)).tile(slice(None), slice(None))
            if not agree(logits, expected, model.dtype):
                raise UnsupportedError("its own forward gives other logits")
            return replace(candidate, profile=_measure(candidate, trial))
        except Exception as error:
            reason = first_line(error) if isinstance(error, UnsupportedError) else f"trying raised {error!r:.120}"
            log.warning("%s (%s) takes a plain path, as %s: %s.", key, type(model.core).__name__, reason, fallback)
            return None

    def with_head() -> LanguageModel:
        ids = torch.tensor([trial.trajectories[0].prompt_ids], device=model.device)
        with model.autocast():
            form = find_head_form(model.core.get_output_embeddings(), lambda: model.core(input_ids=ids).logits)
        return replace(model, head=form)

    model = attempt("the logits of a whole micro-batch are held in memory", with_head) or model
    model = (
        attempt("batches are padded and each completion computes its prompt", lambda: replace(model, layout="packed"))
        or attempt("sequences run one at a time", lambda: replace(model, layout="padded"))
        or replace(model, profile=_measure(model, trial))
    )
    if (fusion := find_fusion(model.core)) != Fusion():
        model = attempt("its elementwise steps are not fused", lambda: replace(model, fusion=fusion)) or model
    if checkpointing and not model.layers:
        raise UserError("model.activation_checkpointing: this model marks no layers to checkpoint. Turn it off.")
    return replace(model, dtype=dtype, checkpointing=checkpointing)


def agree(logits: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether two sets of logits differ by no more than the arithmetic's rounding explains."""
    finite = expected.isfinite()
    tolerance = 3e-5 if dtype == torch.float32 else 5e-2
    close = (logits - expected)[finite].norm() <= tolerance * expected[finite].norm()
    return bool(close) and torch.equal(logits.isfinite(), finite)


def trial_trajectories(model: LanguageModel) -> list[Trajectory]:
    """Two prompts and their completions, all of unequal lengths."""
    ids = model.core.get_input_embeddings().weight.shape[0]
    room = min(context_length(model.core.config) or 10, model.packable_length or 10, 10) // 2
    generator = torch.Generator().manual_seed(0)

    def tokens(count: int) -> tuple[int, ...]:
        # Special ids, which some models treat in their own way, lie at either end of a vocabulary.
        return tuple(torch.randint(ids // 4, ids - ids // 4, (min(count, room),), generator=generator).tolist())

    long, short = tokens(5), tokens(2)
    pairs = [(long, tokens(3)), (long, tokens(5)), (short, tokens(4))]
    return [Trajectory(0, prompt, completion) for prompt, completion in pairs]


@torch.no_grad()
def _own_logits(model: LanguageModel, trial: PackedBatch, key: str) -> Tensor:
    def forward(ids: tuple[int, ...]) -> Tensor:
        batch = torch.tensor([ids], device=model.device)
        with model.autocast():
            output = model.core(input_ids=batch, attention_mask=torch.ones_like(batch), use_cache=False)
        if getattr(output, "logits", None) is None or output.logits.ndim != 3:
            raise UserError(
                f"{key}: {type(model.core).__name__} predicts no tokens. Load it with AutoModelForCausalLM."
            )
        return output.logits[0].float()

    logits = [
        forward(trajectory.prompt_ids + trajectory.completion_ids)[len(trajectory.prompt_ids) - 1 : -1]
        for trajectory in trial.trajectories
    ]
    if logits[0].isnan().any():
        raise UserError(f"{key}: this model's own forward gives NaN, so its weights are damaged. Use other weights.")
    if not agree(forward(trial.trajectories[0].prompt_ids)[-1], logits[0][0], model.dtype):
        raise UserError(f"{key}: {type(model.core).__name__} looks at later tokens. Use a causal language model.")
    return torch.cat(logits)


def _measure(model: LanguageModel, trial: PackedBatch) -> ModelProfile:
    """Runs the trial with gradients, which also shows whether anything carries one sequence over into another."""
    weights = {weight.untyped_storage().data_ptr() for weight in model.module.parameters()}
    saved: dict[int, int] = {}
    nudges: list[Tensor] = []
    kv_elements = 0

    def count(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    def nudge(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        nudges.append(torch.zeros_like(output, requires_grad=True))
        return output + nudges[-1]

    def attend(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        nonlocal kv_elements
        kv_elements += key[0].numel() + value[0].numel()
        return PackedAttention(trial.prefix_groups, model.device)(query, key, value, params)

    with (
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor),
        model.core.get_input_embeddings().register_forward_hook(nudge),
    ):
        if model.layout == "packed":
            ids, positions, rows = (x.to(model.device) for x in (trial.ids, trial.positions, trial.logits_indices))
            hidden = model.run_packed(ids, positions, attend, rows).hidden
        else:
            hidden = model.predict(trial).hidden
    if model.layout == "packed":
        # A convolution or recurrence with small weights can hide inside the tolerance; its gradient is not 0.
        (reach,) = torch.autograd.grad(hidden[-1].square().cumsum(0).sum(), nudges[0])
        if not kv_elements or reach.flatten(0, -2)[: trial.prefix_groups[-1].prompt.start].any():
            raise UnsupportedError("it mixes tokens outside transformers' attention interface")
    rows_run = sum(nudge.shape[:-1].numel() for nudge in nudges) or len(trial.ids)
    return ModelProfile(model.profile.vocab_size, hidden.shape[1], sum(saved.values()) // rows_run, kv_elements)
