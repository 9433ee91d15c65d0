"""Loads models and tokenizers. Weights are read from safetensors only, so nothing is unpickled."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file
from transformers.utils import logging as hf_logging

from rollgrad.config.schema import ModelConfig
from rollgrad.errors import UserError, first_line
from rollgrad.models.lora import add_lora, has_adapters

log = logging.getLogger(__name__)

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


def load_policy(settings: ModelConfig, dtype: torch.dtype, seed: int, *, mapped: bool) -> Any:
    """Loads the model to train, and adds LoRA. Unless it is `mapped`, every trained weight is in float32."""
    model = load_model(settings.name, "model.name", settings.trust_remote_code, trainable=True, mapped=mapped)
    if settings.lora is not None and not has_adapters(model):
        model = add_lora(model, settings.lora, seed)
    elif settings.lora is not None:
        adapter = model.peft_config[model.active_adapter]
        log.info("model.name already has an adapter, of rank %s. It goes on training as it is.", adapter.r)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    if not trained:
        raise UserError("model.name: every weight is frozen. Unfreeze some, or load an adapter with is_trainable=True.")
    if not mapped:
        for weight in model.parameters() if dtype == torch.float32 or not has_adapters(model) else trained:
            weight.data = weight.data.float()
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        log.warning("The model's config asks for a router (load-balancing) loss. rollgrad does not apply it.")
    return model


def load_model(
    source: Any, key: str, trust_remote_code: bool, *, trainable: bool, mapped: bool, needs_head: bool = True
) -> Any:
    """Loads a causal language model from a hub id, a folder of weights or a peft adapter.

    Its weights are float32; or, if `mapped`, memory-mapped in their files' dtype, and read only when used.
    """
    if not isinstance(source, str):
        if not hasattr(source, "get_output_embeddings") or not hasattr(source, "config"):
            raise UserError(f"{key}: a {type(source).__name__} is no transformers causal language model. Pass one.")
        return source
    with _loading(source, key):
        if not _has(source, "config.json") and _has(source, "adapter_config.json"):
            return _load_adapter(source, key, trust_remote_code, trainable, mapped)
        model, missing = _from_pretrained(
            transformers.AutoModelForCausalLM, source, trust_remote_code, widen=not mapped
        )
        if mapped:
            _recompute_buffers(model, trust_remote_code)
    missing = [name for name in missing if needs_head or name.startswith(model.base_model_prefix)]
    if missing:
        raise UserError(
            f"{key}: {source} has no weights for {missing[0]} ({len(missing)} missing in all), which would start at "
            "random. Use a whole checkpoint of a causal language model."
        )
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # the default kernel has no soft cap
    return model if trainable else model.requires_grad_(False)


def load_classifier(source: str, key: str, trust_remote_code: bool) -> Any:
    """Loads a sequence classifier: on a GPU in its files' dtype if there is one, and else in float32."""
    cuda, auto_class = torch.cuda.is_available(), transformers.AutoModelForSequenceClassification
    with _loading(source, key, "a sequence classifier"):
        model, missing = _from_pretrained(auto_class, source, trust_remote_code, widen=not cuda)
    if missing:
        raise UserError(
            f"{key}: {source} has no weights for {missing[0]}, so its scores would be random. "
            "Name a trained sequence classifier."
        )
    return model.to("cuda" if cuda else "cpu")


def load_on_meta(source: str, key: str, trust_remote_code: bool, auto_class: Any) -> Any:
    """Builds the model on the meta device, where weights have shapes and take no memory."""
    with _loading(source, key), torch.random.fork_rng(devices=[]):
        if not _has(source, "config.json") and _has(source, "adapter_config.json"):
            import peft

            adapter = peft.PeftConfig.from_pretrained(source)
            base = load_on_meta(
                adapter.base_model_name_or_path or "", f"{key} (its base)", trust_remote_code, auto_class
            )
            adapter.inference_mode = False
            with torch.device("meta"):
                return base if adapter.is_prompt_learning else peft.get_peft_model(base, adapter)
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
        with torch.device("meta"):
            return auto_class.from_config(config, trust_remote_code=trust_remote_code)


def check_weights(source: Any, key: str) -> None:
    """Refuses a folder with no weights that can be read. A hub model's are not fetched to find out."""
    if isinstance(source, str) and Path(source).is_dir() and not any(Path(source).glob("*.safetensors")):
        raise UserError(f"{key}: {source} holds no weights as safetensors, the only kind that is read. Convert them.")


def _from_pretrained(auto_class: Any, source: str, trust_remote_code: bool, *, widen: bool) -> tuple[Any, list[str]]:
    """The model, in float32 if `widen`, and the names of the weights that its files lack."""
    model, report = auto_class.from_pretrained(
        source,
        dtype=torch.float32 if widen else "auto",
        use_safetensors=True,
        trust_remote_code=trust_remote_code,
        output_loading_info=True,
    )
    return model, sorted(report["missing_keys"])


def _recompute_buffers(model: Any, trust_remote_code: bool) -> None:
    """Recomputes in float32 the buffers, such as Gemma's embedding scale, that were built in the files' dtype."""
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
        options = {"dtype": torch.float32, "trust_remote_code": trust_remote_code}
        exact = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(model.config), **options)
    stored, computed = model.state_dict(), dict(exact.named_buffers())
    for name, buffer in model.named_buffers():
        buffer.data = buffer.data.to(computed[name].dtype) if name in stored else computed[name]


def _load_adapter(source: str, key: str, trust_remote_code: bool, trainable: bool, mapped: bool) -> Any:
    import peft

    if not _has(source, "adapter_model.safetensors"):
        raise UserError(f"{key}: {source} has no adapter_model.safetensors. Save the adapter as safetensors.")
    config = peft.PeftConfig.from_pretrained(source)
    if config.is_prompt_learning:
        raise UserError(f"{key}: {source} is a prompt-tuning adapter, which rollgrad cannot run. Use LoRA.")
    base = load_model(
        config.base_model_name_or_path or "", f"{key} (its base)", trust_remote_code, trainable=False, mapped=mapped
    )
    return peft.PeftModel.from_pretrained(base, source, is_trainable=trainable)


def load_tokenizer(source: Any, key: str, trust_remote_code: bool, *, required: bool = False) -> Any | None:
    """Loads a model's tokenizer. With none of the usual files the result is None, unless it is `required`."""
    if hasattr(source, "convert_ids_to_tokens"):
        return source
    name = source if isinstance(source, str) else getattr(source, "name_or_path", "")
    if not name and not isinstance(source, str):
        return None
    with _loading(name, key, "a tokenizer"):
        if required or any(_has(name, file) for file in _TOKENIZER_FILES):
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


@contextmanager
def quiet() -> Iterator[None]:
    """Keeps transformers' own bars and reports out of the progress display. Callers check what matters in them."""
    verbosity, bars = hf_logging.get_verbosity(), hf_logging.is_progress_bar_enabled()
    hf_logging.set_verbosity_error()
    hf_logging.disable_progress_bar()
    try:
        yield
    finally:
        hf_logging.set_verbosity(verbosity)
        if bars:
            hf_logging.enable_progress_bar()


def _has(source: str, file: str) -> bool:
    return cached_file(source, file, _raise_exceptions_for_missing_entries=False) is not None


@contextmanager
def _loading(source: str, key: str, expected: str = "a causal language model") -> Iterator[None]:
    """Turns a failure to load `source` into a `UserError` that names the cause and the fix."""
    path = Path(source)
    if path.is_file():
        raise UserError(f"{key}: {source} is a file. Give the folder that holds {expected}.")
    if not path.is_dir() and (not source or path.is_absolute() or source.startswith(".") or source.count("/") > 1):
        raise UserError(f"{key}: there is no folder {source}. Give the folder or hub id of {expected}.")
    if path.is_dir() and not any(
        (path / file).exists() for file in ("config.json", "adapter_config.json", *_TOKENIZER_FILES)
    ):
        inner = path / "model"
        hint = f" Did you mean {inner}?" if inner.is_dir() else f" Give a folder that holds {expected}."
        raise UserError(f"{key}: {source} holds no config.json.{hint}")
    try:
        with quiet():
            yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            fix = "If you trust its code, set model.trust_remote_code=true."
        elif "safetensors" in str(error):
            fix = "rollgrad reads weights from safetensors files only: convert them, or check that they are whole."
        elif path.is_dir():
            fix = f"Check that it holds all the files of {expected}."
        else:
            fix = f"No such folder exists here. Check that it names {expected}, your connection and any HF_TOKEN."
        raise UserError(f"{key}: cannot load {source}: {first_line(error)}\n{fix}") from None
