"""`rollgrad export`: writes a kept step as a model to serve, and measures what its dtype has cost."""

import json
import logging
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rollgrad.config.saving import NOT_STORED
from rollgrad.config.schema import ModelConfig
from rollgrad.errors import UserError, brief, without_warnings
from rollgrad.hardware import choose_device
from rollgrad.models import LanguageModel
from rollgrad.models.adapters import has_adapters
from rollgrad.models.layout import Layout
from rollgrad.models.loading import load_model, load_tokenizer
from rollgrad.models.merging import merge_adapter
from rollgrad.models.origin import published_files, read_origin
from rollgrad.models.quantization import is_4bit
from rollgrad.models.saving import save_model
from rollgrad.models.sharding.placement import Placement
from rollgrad.models.sources import loading
from rollgrad.parallel import Mesh, init_mesh
from rollgrad.run.assembly import build_frozen_policy
from rollgrad.run.kept_weights import load_step, settings_for, stored_settings
from rollgrad.run.rounding import logprobs, probe_samples
from rollgrad.storage.fingerprints import of_loaded_model
from rollgrad.storage.kept_steps import KeptStep, find_step

log = logging.getLogger(__name__)

RECORD = "rollgrad_export.json"  # it also marks a folder as one that a later export may replace
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_ERASES = 0.25  # a guess at the share of training's own shift from which rounding deserves a warning
_ON_CPU = Placement(Mesh(), torch.device("cpu"), torch.float32)


def export(run: Path, folder: Path, step: int | str | None, dtype: str | None, *, adapter: bool) -> dict[str, Any]:
    """Returns what it writes to the folder's `RECORD`. Under torchrun all ranks call it, and rank 0 does the work."""
    is_on_cpus = dist.is_initialized() and dist.get_backend() == "gloo"
    mesh = init_mesh(choose_device("cpu" if is_on_cpus else "auto"), 1, 1)
    return mesh.on_rank_zero(lambda: _export(run, folder, step, dtype, adapter))


def _export(run: Path, folder: Path, step: int | str | None, dtype: str | None, adapter: bool) -> dict[str, Any]:
    if dtype is not None and dtype not in _DTYPES:
        raise UserError(f"{brief(dtype)} is no dtype to export in. Choose from: {', '.join(_DTYPES)}.")
    kept = find_step(run, step)
    _check_folder(folder, kept)
    stored, settings = stored_settings(kept), settings_for(kept)
    tokenizer = load_tokenizer(settings.tokenizer or settings.name, "model.tokenizer", settings.trust_remote_code)
    with ExitStack() as resources:
        policy = load_step(kept, settings, _ON_CPU, resources)
        if adapter and not has_adapters(policy.module):
            raise UserError(f"{kept.folder.path} trained all its weights, so it has no adapter. Remove --adapter.")
        samples, are_own = probe_samples(kept, policy, tokenizer)
        trained, vocab_size = logprobs(policy, samples), policy.profile.vocab_size
        is_merged = has_adapters(policy.module) and not adapter
        if adapter:
            model, layout = policy, Layout(_DTYPES[dtype or "float32"])
        else:
            model, layout = _as_its_source(policy, stored, _DTYPES[dtype] if dtype else None)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / RECORD).touch()
        save_model(model, tokenizer, folder, layout)
        del policy, model

    def shift(name: str, quantize: str | None, fingerprint: str | None = None) -> torch.Tensor | None:
        with without_warnings():
            own = {"name": name, "lora": None, "quantize": quantize}
            other = build_frozen_policy(settings.model_copy(update=own), _ON_CPU)
        if fingerprint not in (None, of_loaded_model(other.module, name)):
            return None  # the run began with a model in memory that was not as its files have it
        return (logprobs(other, samples) - trained).abs() if other.profile.vocab_size == vocab_size else None

    rounding, training = shift(str(folder), settings.quantize if adapter else None), None
    assert rounding is not None
    with suppress(UserError):  # the model that the run began with may be gone
        training = shift(stored.name, settings.quantize, kept.folder.checkpoints.fingerprints().get("model.name"))
    record = {
        "run": kept.folder.path.resolve().name,
        "step": kept.step,
        "dtype": str(layout.dtype).removeprefix("torch."),
        "adapter": adapter,
        "measured_on": "samples" if are_own else "random tokens",
        "tokens": len(rounding),
        "rounding/mean_abs": float(rounding.mean()),
        "rounding/max_abs": float(rounding.max()),
        "training/mean_abs": None if training is None else float(training.mean()),
    }
    (folder / RECORD).write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    if training is not None and layout.dtype != torch.float32 and rounding.mean() > _ERASES * training.mean():
        log.warning(
            f"Rounding to {record['dtype']} moves the log-probs by {rounding.mean():.2g}, and training had moved them "
            f"by only {training.mean():.2g}, so it may have erased much of what was learned. Export with --dtype "
            f"float32{', or with --adapter' * is_merged}."
        )
    return record


def describe_export(record: dict[str, Any], folder: Path) -> str:
    training = record["training/mean_abs"]
    on = "of the run's samples" if record["measured_on"] == "samples" else "at random"
    return (
        f"Step {record['step']} is in {folder}, as {'an adapter' if record['adapter'] else 'a whole model'} in "
        f"{record['dtype']}.\nOn {record['tokens']:,} tokens {on}, rounding moved the log-probs by "
        f"{record['rounding/mean_abs']:.2g} on average, and {record['rounding/max_abs']:.2g} at most."
        + ("" if training is None else f" Training had moved them by {training:.2g}.")
    )


def _check_folder(folder: Path, kept: KeptStep) -> None:
    if any(
        folder.resolve().is_relative_to(own.resolve()) for own in (kept.folder.model, kept.folder.checkpoints.folder)
    ):
        raise UserError(f"{folder} is a part of the run. Name a new folder.")
    if folder.exists() and not (folder.is_dir() and ((folder / RECORD).exists() or not any(folder.iterdir()))):
        raise UserError(f"{folder} holds something other than an export, which could be lost. Name a new folder.")
    if folder.resolve() == Path(stored_settings(kept).name).resolve():
        raise UserError(f"{folder} holds the model that the run began with. Name a new folder.")


def _as_its_source(
    policy: LanguageModel, stored: ModelConfig, dtype: torch.dtype | None
) -> tuple[LanguageModel, Layout]:
    """The whole model, with the side files and in the layout of the checkpoint that it came from."""
    is_adapted = has_adapters(policy.module)
    source = (policy.origin.base if is_adapted else stored.name) or ""
    try:
        with loading(source, "model.name"):
            layout = Layout.of(source, policy.origin.revision, dtype)
    except UserError:
        if not source.endswith(NOT_STORED):
            log.warning(f"{source} cannot be read, so the export has the layout of the run's own model/.")
        layout, source = Layout(dtype or torch.float32), ""
    if is_adapted:
        policy = _merged(policy, stored, layout.dtype, source)
    weights = dict(policy.module.named_parameters(remove_duplicate=False))
    firsts = {weight: name for name, weight in policy.module.named_parameters()}
    tied = {name: firsts[weight] for name, weight in weights.items() if firsts[weight] != name and name in layout.files}
    carried = replace(policy.origin.carried, tied={**tied, **policy.origin.carried.tied})
    own_tokenizer = stored.tokenizer in (None, source) and stored.name == source
    files = published_files(source, policy.hf_model.config, own_tokenizer=own_tokenizer) if source else {}
    return replace(
        policy, origin=replace(policy.origin, files={**files, **policy.origin.files}, carried=carried)
    ), layout


def _merged(policy: LanguageModel, stored: ModelConfig, dtype: torch.dtype, source: str) -> LanguageModel:
    """The adapter is loaded anew, on a base that is as its files have it."""
    with tempfile.TemporaryDirectory() as saved, without_warnings():
        save_model(policy, None, Path(saved))
        adapted = load_model(saved, "model.name", stored.trust_remote_code, trainable=False)
        quantized = {name: weight for name, weight in policy.module.named_parameters() if is_4bit(weight)}
        merged = merge_adapter(adapted, dtype, quantized)
    origin = read_origin(merged, source)
    return LanguageModel(merged, torch.float32, origin=replace(origin, files={**origin.files, **policy.origin.files}))
