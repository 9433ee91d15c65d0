"""Loads models and tokenizers. Weights are read from safetensors only, so nothing is unpickled."""

import copy
import inspect
import json
import logging
import tempfile
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from rollgrad.errors import UserError
from rollgrad.models import adapter_files
from rollgrad.models.adapters import adapter_configs, check_runnable, rewrites_base, uncompiled, unwrapped
from rollgrad.models.quantization import is_4bit_layer, keep_exact, nf4_options
from rollgrad.models.sources import ADAPTER_CONFIG, TOKENIZER_FILES, UNQUANTIZED, find_file, loading
from rollgrad.models.text_model import freeze_towers, is_multimodal, tower_weights
from rollgrad.models.weight_files import stored_dtypes

log = logging.getLogger(__name__)

DEQUANTIZED = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}  # as their kernels have no backward pass


def load_model(
    source: Any,
    key: str,
    trust_remote_code: bool,
    *,
    trainable: bool,
    nf4_on: torch.device | None = None,
    needs_head: bool = True,
    revision: str | None = None,
    train_vision: bool = False,
) -> Any:
    """Loads a language model from a hub id, a folder of weights or a peft adapter. A multimodal one is loaded whole.

    Its weights are memory-mapped in their files' dtype, and read only when used. With `nf4_on`, its linear layers are
    quantized, and it is on that device. The towers of a `trainable` one are frozen, unless `train_vision`.
    """
    model = _load_any(source, key, trust_remote_code, nf4_on, needs_head, revision)
    if trainable and not train_vision:
        freeze_towers(model)
    return model if trainable or model is source else model.requires_grad_(False)


def _load_any(
    source: Any, key: str, trust_remote_code: bool, nf4_on: torch.device | None, needs_head: bool, revision: str | None
) -> Any:
    if not isinstance(source, str):
        if not hasattr(source, "get_output_embeddings") or not hasattr(source, "config"):
            raise UserError(f"{key}: a {type(source).__name__} is no transformers causal language model. Pass one.")
        for config in adapter_configs(source).values():
            check_runnable(config, key)
        _check_runs_on_text(source, key)
        if nf4_on and not any(map(is_4bit_layer, source.modules())):
            raise UserError(
                f"model.quantize would destroy the weights of the model that was passed as {key}. Name its folder "
                "or hub id instead, or load it in 4 bits yourself."
            )
        return source
    with loading(source, key):
        if not find_file(source, ADAPTER_CONFIG, revision):
            return _load_causal(source, key, trust_remote_code, needs_head, revision, nf4_on=nf4_on)
        adapter = adapter_files.read_adapter(source, key)
        check_runnable(adapter.config, key)
        widen = rewrites_base(adapter.config)  # it would do so in the files' dtype
        if widen and nf4_on:
            raise UserError(f"model.quantize: the adapter in {source} rewrites its base's weights. Remove the key.")
        with loading(adapter.base, its_base := f"{key} (its base)"):
            base = _load_causal(
                adapter.base, its_base, trust_remote_code, needs_head, adapter.config.revision, widen, nf4_on
            )
        if adapter.base_quantization and not any(map(is_4bit_layer, base.modules())):
            cure = " Set model.quantize=nf4 for the model that was trained." * (key == "model.name")
            log.warning(f"{key}: {source} was trained on a 4-bit base, and is now on one that is not quantized.{cure}")
        if find_file(source, "generation_config.json"):
            base.generation_config = transformers.GenerationConfig.from_pretrained(source)
        return adapter_files.attach(adapter, base, key, needs_head=needs_head)


def load_classifier(source: str, key: str, trust_remote_code: bool) -> Any:
    """Loads a sequence classifier: on a GPU in its files' dtype if there is one, and else in float32."""
    cuda, auto_class = torch.cuda.is_available(), transformers.AutoModelForSequenceClassification
    options: dict[str, Any] = {"dtype": "auto" if cuda else torch.float32, "trust_remote_code": trust_remote_code}
    with loading(source, key, "a sequence classifier"):
        if find_file(source, ADAPTER_CONFIG):
            adapter = adapter_files.read_adapter(source, key)
            options |= {"revision": adapter.config.revision, **adapter_files.classifier_settings(adapter)}
            model, report = _from_pretrained(auto_class, adapter.base, key, **options)
            missing = [name for name in report["missing_keys"] if f"base_model.model.{name}" not in adapter.shapes]
            model = model if missing else adapter_files.attach(adapter, model, key)
        else:
            model, report = _from_pretrained(auto_class, source, key, **options)
            missing = report["missing_keys"]
    if missing:
        raise UserError(
            f"{key}: {source} has no weights for {min(missing)}, so its scores would be random. "
            "Name a trained sequence classifier."
        )
    return model.to("cuda" if cuda else "cpu").eval()


def load_on_meta(source: str, key: str, trust_remote_code: bool, *, classifier: bool = False) -> tuple[Any, Any | None]:
    """The model's config, and the model on the meta device, where weights have shapes and take no memory.

    The model is None if its code needs real values.
    """
    adapter, revision, model = None, None, None
    with loading(source, key):
        if find_file(source, ADAPTER_CONFIG):
            adapter = adapter_files.read_adapter(source, key)
            if not classifier:
                check_runnable(adapter.config, key)
            source, key, revision = adapter.base, f"{key} (its base)", adapter.config.revision
    with loading(source, key), torch.random.fork_rng(devices=[]):
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code, revision=revision)
        stored = config.to_dict()
        auto_class = (
            transformers.AutoModelForSequenceClassification if classifier else _auto_class(stored, trust_remote_code)
        )
        _check_decoder_only(config, auto_class, key)
        with torch.device("meta"), suppress(RuntimeError):
            model = auto_class.from_config(config, trust_remote_code=trust_remote_code)
        if adapter and model is not None:
            model = adapter_files.attach_on_meta(adapter, model)
    return config, model


def check_weights(source: Any, key: str) -> None:
    """Refuses a folder with no weights that can be read. A hub model's are not fetched to find out."""
    if isinstance(source, str) and Path(source).is_dir() and not any(Path(source).glob("*.safetensors")):
        raise UserError(f"{key}: {source} holds no weights as safetensors, the only kind that is read. Convert them.")


def _auto_class(stored: dict[str, Any], trust_remote_code: bool) -> Any:
    """The class that loads all of a checkpoint with this config.json. The causal one may take only the text model."""
    kind, custom = stored.get("model_type"), stored.get("auto_map") or {}
    whole = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind)
    if (trust_remote_code or not whole) and custom.keys() & {"AutoModelForCausalLM", "AutoModelForImageTextToText"}:
        is_whole = "AutoModelForCausalLM" not in custom
    else:
        is_causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind) in (stored.get("architectures") or ())
        is_whole = bool(whole) and not is_causal
    return transformers.AutoModelForImageTextToText if is_whole else transformers.AutoModelForCausalLM


def _load_causal(
    source: str,
    key: str,
    trust: bool,
    needs_head: bool,
    revision: str | None,
    widen: bool = False,
    nf4_on: torch.device | None = None,
) -> Any:
    stored, _ = transformers.PreTrainedConfig.get_config_dict(source, revision=revision)
    options: dict[str, Any] = {"trust_remote_code": trust, "revision": revision}
    quantization = stored.get("quantization_config") or {}
    if nf4_on and quantization and not quantization.get("load_in_4bit"):
        raise UserError(f"model.quantize: {source} is quantized already, in another way. Remove the key.")
    if kind := DEQUANTIZED.get(quantization.get("quant_method", "")):
        options["quantization_config"] = getattr(transformers, kind).from_dict(quantization | {"dequantize": True})
    elif nf4_on and not quantization:
        options |= nf4_options(nf4_on)
    dtypes = None if widen or quantization else stored_dtypes(source, revision)
    options["dtype"] = dtypes.usual if dtypes else torch.float32 if widen or kind else "auto"
    auto_class = _auto_class(stored, trust)
    model, report = _from_pretrained(auto_class, source, key, **options)
    _check_decoder_only(model.config, auto_class, key)
    _check_runs_on_text(model, key)
    if _lacks_towers(model, report["missing_keys"]):
        auto_class = transformers.AutoModelForCausalLM
        model, report = _from_pretrained(auto_class, source, key, **options)
    if dtypes and not dtypes.restore(model, report["unexpected_keys"]):
        options["dtype"] = torch.float32
        model, report = _from_pretrained(auto_class, source, key, **options)
    if missing := [name for name in report["missing_keys"] if needs_head or name.startswith(model.base_model_prefix)]:
        raise UserError(
            f"{key}: {source} has no weights for {min(missing)} ({len(missing)} missing in all), which would start at "
            "random. Use a whole checkpoint of a causal language model."
        )
    name = type(model).__name__
    if "text_config" in stored and not hasattr(model.config, "text_config"):
        log.warning(f"{key}: {source} is loaded as {name}, a text-only model, and is saved as one.")
    elif needs_head and (unused := report["unexpected_keys"]):
        fate = (
            "used, and are saved as they are" if is_multimodal(model.config) and not quantization else "used or saved"
        )
        log.warning(
            f"{key}: {name} has no place for {len(unused)} tensor(s) of {source}, such as {min(unused)}. They are not "
            f"{fate}."
        )
    if options["dtype"] != torch.float32:
        _recompute_buffers(model, auto_class, trust)
    keep_exact(model)
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # the default kernel has no soft cap
    return model


def _check_decoder_only(config: Any, auto_class: Any, key: str) -> None:
    if config.is_encoder_decoder and auto_class is transformers.AutoModelForImageTextToText:
        raise UserError(f"{key}: {config.name_or_path} is an encoder-decoder model. Use a causal language model.")


def _check_runs_on_text(model: Any, key: str) -> None:
    hf_model = uncompiled(unwrapped(model))
    pixels = inspect.signature(hf_model.forward).parameters.get("pixel_values")
    if pixels and pixels.default is pixels.empty:
        raise UserError(f"{key}: {type(hf_model).__name__} cannot run without an image. Use a model that can.")


def _lacks_towers(model: Any, missing: Collection[str]) -> bool:
    """Whether the towers were stripped from a multimodal checkpoint, whose text model has a class of its own."""
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model.config.model_type)
    towers = tower_weights(model) if missing and causal not in (None, type(model).__name__) else set()
    return bool(towers) and all(name in missing for name, weight in model.named_parameters() if weight in towers)


def _from_pretrained(auto_class: Any, source: str, key: str, **options: Any) -> tuple[Any, Any]:
    """The model with no adapter, and transformers' report on its weights."""
    with ExitStack() as stack:
        folder = source
        if Path(source, ADAPTER_CONFIG).is_file():  # transformers would apply it, unchecked
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            for file in Path(source).absolute().iterdir():
                if file.name != ADAPTER_CONFIG:
                    Path(folder, file.name).symlink_to(file)
        # For a model that is loaded onto a GPU, transformers would fetch kernels from the Hub and patch them in.
        options |= {"use_safetensors": True, "use_kernels": False}
        model, report = auto_class.from_pretrained(folder, output_loading_info=True, **options)
    model.name_or_path = model.config.name_or_path = source
    if getattr(model.config, "quantization_config", None) and not getattr(model, "is_quantized", False):
        # transformers skips a method that it does not know, and reads the quantized numbers as weights.
        raise UserError(f"{key}: {source} is quantized in a way that transformers cannot read. {UNQUANTIZED}")
    return model, report


def _recompute_buffers(model: Any, auto_class: Any, trust_remote_code: bool) -> None:
    """Recomputes in float32 the buffers, such as Gemma's embedding scale, that were built in the files' dtype."""
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
        options = {"dtype": torch.float32, "trust_remote_code": trust_remote_code}
        exact = auto_class.from_config(copy.deepcopy(model.config), **options)
    stored, computed = model.state_dict(), dict(exact.named_buffers())
    for name, buffer in model.named_buffers():
        buffer.data = buffer.data.to(computed[name].dtype) if name in stored else computed[name].to(buffer.device)


def load_tokenizer(
    source: Any, key: str, trust_remote_code: bool, *, required: bool = False, revision: str | None = None
) -> Any | None:
    """Loads a model's tokenizer. With none of the usual files the result is None, unless it is `required`."""
    if hasattr(source, "convert_ids_to_tokens"):
        return source
    name = source if isinstance(source, str) else getattr(source, "name_or_path", "")
    if not name and not isinstance(source, str):
        return None
    with loading(name, key, "a tokenizer"):
        found = any(find_file(name, file, revision) for file in TOKENIZER_FILES)
        if not found and (file := find_file(name, ADAPTER_CONFIG, revision)):
            adapter = json.loads(Path(file).read_bytes())
            if (base := adapter.get("base_model_name_or_path")) and base != name:
                its_base, revision = f"{key} (its base)", adapter.get("revision")
                return load_tokenizer(base, its_base, trust_remote_code, required=required, revision=revision)
        if found or required:
            return transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=trust_remote_code, revision=revision
            )
        if name is source and not Path(name).is_dir():  # no file is found either on a hub that is out of reach
            transformers.utils.cached_file(name, "config.json", revision=revision)
    return None


def stop_ids(model: Any, tokenizer: Any) -> frozenset[int]:
    """Every id that the tokenizer, the model's config or its generation config calls an end of sequence."""
    ids: set[int] = set()
    for holder in (tokenizer, model.config, model.config.get_text_config(), getattr(model, "generation_config", None)):
        found = getattr(holder, "eos_token_id", None)
        ids.update([] if found is None else [found] if isinstance(found, int) else found)
    return frozenset(ids)
