"""Loads and saves models and tokenizers. Weights are read from safetensors only, so nothing is unpickled."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from rollgrad.config.schema import ModelConfig
from rollgrad.errors import UserError, first_line
from rollgrad.models.adapters import add_lora, has_adapters

log = logging.getLogger(__name__)

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


def load_policy(settings: ModelConfig, device: torch.device, dtype: torch.dtype, seed: int) -> Any:
    """The model to train, with its adapters, and with every trained weight in float32."""
    model = load_model(settings.name, "model.name", settings.trust_remote_code, trainable=True)
    if settings.lora is not None and not has_adapters(model):
        model = add_lora(model, settings.lora, seed)
    elif settings.lora is not None:
        own = model.peft_config[model.active_adapter]
        log.info("model.name already has an adapter, of rank %s. It goes on training as it is.", own.r)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    if not trained:
        raise UserError("model.name: every weight is frozen. Unfreeze some, or load an adapter with is_trainable=True.")
    if dtype == torch.float32 or not has_adapters(model):
        model.float()
    for weight in trained:
        weight.data = weight.data.float()
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        log.warning("The model's config asks for a router (load-balancing) loss. rollgrad does not apply it.")
    return model.to(device)


def load_model(source: Any, key: str, trust_remote_code: bool, *, trainable: bool, needs_head: bool = True) -> Any:
    """A causal language model in float32, from a hub id or from a folder of weights or of a peft adapter."""
    if not isinstance(source, str):
        if not hasattr(source, "get_output_embeddings") or not hasattr(source, "config"):
            raise UserError(f"{key}: a {type(source).__name__} is no transformers causal language model. Pass one.")
        return source
    with _explained(source, key):
        if not _has(source, "config.json") and _has(source, "adapter_config.json"):
            return _load_adapter(source, key, trust_remote_code, trainable)
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            source,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    missing = sorted(name for name in report["missing_keys"] if needs_head or name.startswith(model.base_model_prefix))
    if missing:
        raise UserError(
            f"{key}: {source} has no weights for {missing[0]} ({len(missing)} missing in all), which would start at "
            "random. Use a whole checkpoint of a causal language model."
        )
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # the default kernel has no soft cap
    return model if trainable else model.requires_grad_(False)


def _load_adapter(source: str, key: str, trust_remote_code: bool, trainable: bool) -> Any:
    import peft

    if not _has(source, "adapter_model.safetensors"):
        raise UserError(f"{key}: {source} has no adapter_model.safetensors. Save the adapter as safetensors.")
    config = peft.PeftConfig.from_pretrained(source)
    if config.is_prompt_learning:
        raise UserError(f"{key}: {source} is a prompt-tuning adapter, which rollgrad cannot run. Use LoRA.")
    base = load_model(config.base_model_name_or_path or "", f"{key} (its base)", trust_remote_code, trainable=False)
    return peft.PeftModel.from_pretrained(base, source, is_trainable=trainable)


def load_tokenizer(source: Any, key: str, trust_remote_code: bool) -> Any | None:
    """The tokenizer that comes with a model, or None when it has none."""
    if hasattr(source, "convert_ids_to_tokens"):
        return source
    name = source if isinstance(source, str) else getattr(source, "name_or_path", "")
    if not name and not isinstance(source, str):
        return None
    with _explained(name, key):
        if any(_has(name, file) for file in _TOKENIZER_FILES):
            return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
        if _has(name, "adapter_config.json"):
            import peft

            base = peft.PeftConfig.from_pretrained(name).base_model_name_or_path
            return load_tokenizer(base, key, trust_remote_code) if base else None
    return None


def stop_ids(model: Any, tokenizer: Any) -> frozenset[int]:
    """Every id that the tokenizer, the model's config or its generation config calls an end of sequence."""
    ids: set[int] = set()
    for holder in (tokenizer, model.config, model.config.get_text_config(), getattr(model, "generation_config", None)):
        found = getattr(holder, "eos_token_id", None)
        ids.update([] if found is None else [found] if isinstance(found, int) else found)
    return frozenset(ids)


def save_model(model: Any, tokenizer: Any | None, folder: Path) -> None:
    """A folder that plain transformers loads, or peft for an adapter."""
    generation = getattr(model, "generation_config", None)
    if generation is not None and not _is_valid(generation):
        # transformers loads sampling defaults that contradict each other, but refuses to save them.
        ids = {key: getattr(generation, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
        model.generation_config = transformers.GenerationConfig(**ids)
    with _quiet():
        # The embeddings are frozen under LoRA, even where an adapter sits on them.
        model.save_pretrained(folder, **({"save_embedding_layers": False} if has_adapters(model) else {}))
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)


def _is_valid(generation: Any) -> bool:
    try:
        generation.validate(strict=True)
    except ValueError:
        return False
    return True


def _has(source: str, file: str) -> bool:
    return cached_file(source, file, _raise_exceptions_for_missing_entries=False) is not None


@contextmanager
def _explained(source: str, key: str) -> Iterator[None]:
    path = Path(source)
    if path.is_file():
        raise UserError(f"{key}: {source} is a file. Give the folder that holds config.json and the weights.")
    if not path.is_dir() and (not source or path.is_absolute() or source.startswith(".") or source.count("/") > 1):
        raise UserError(f"{key}: there is no folder {source}. Give a model's folder or its hub id.")
    if path.is_dir() and not any(
        (path / file).exists() for file in ("config.json", "adapter_config.json", *_TOKENIZER_FILES)
    ):
        hint = (
            f" Did you mean {path / 'model'}?" if (path / "model").is_dir() else " Give a folder from save_pretrained."
        )
        raise UserError(f"{key}: {source} holds no config.json.{hint}")
    try:
        with _quiet():
            yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            cure = "If you trust its code, set model.trust_remote_code=true."
        elif "safetensors" in str(error):
            cure = "rollgrad reads weights from safetensors files only: convert them, or check that they are whole."
        elif path.is_dir():
            cure = "Check that it is a whole checkpoint of a causal language model."
        else:
            cure = "No such folder exists here: check the name, your connection and, for a gated model, HF_TOKEN."
        raise UserError(f"{key}: cannot load {source}: {first_line(error)}\n{cure}") from None


@contextmanager
def _quiet() -> Iterator[None]:
    """Keeps transformers' own bars and reports out of the progress display. What matters in them is checked here."""
    chatter = transformers.utils.logging
    verbosity, bars = chatter.get_verbosity(), chatter.is_progress_bar_enabled()
    chatter.set_verbosity_error()
    chatter.disable_progress_bar()
    try:
        yield
    finally:
        chatter.set_verbosity(verbosity)
        if bars:
            chatter.enable_progress_bar()
