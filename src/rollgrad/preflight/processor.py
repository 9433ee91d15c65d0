"""Loads the processor of a vision-language model, which turns a prompt's images into the model's inputs."""

import copy
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import transformers

from rollgrad.config.schema import ModelConfig
from rollgrad.errors import UserError, brief, did_you_mean
from rollgrad.image_files import NEEDS_PILLOW
from rollgrad.models.sources import ADAPTER_CONFIG, find_file, loading
from rollgrad.records.images import PROCESSOR_KWARGS, process

_FILES = ("processor_config.json", "preprocessor_config.json")
# Settings of the form of the processor's input and output, on which rollgrad relies.
_FIXED = re.compile(r"return_\w+|device|(input_)?data_format")
_Source = tuple[str, str | None]  # a folder or hub id, and its revision


def is_processor(value: Any) -> bool:
    return hasattr(value, "tokenizer") and hasattr(value, "image_processor")


def load_processor(settings: ModelConfig, tokenizer: Any, kwargs: Mapping[str, Any], where: str) -> Any:
    """The processor, with `kwargs` in effect. `where` names the first row that has an image."""
    if find_spec("PIL") is None:
        raise UserError(NEEDS_PILLOW)
    sources = _with_base(settings.name, "model.name")
    if not takes_images(settings.name):
        raise UserError(
            f"{where} has an image, and model.name takes only text. Use a vision-language model. If it should not "
            "see the images, remove the image parts."
        )
    if is_processor(settings.tokenizer):
        processor = copy.copy(settings.tokenizer)
    else:
        own = _with_base(settings.tokenizer, "model.tokenizer")
        source = next((s for s in own + sources if any(find_file(s[0], file, s[1]) for file in _FILES)), None)
        processor = source and _from_pretrained(source, settings.trust_remote_code)
        if processor is None or not is_processor(processor):
            raise UserError(
                f"{where} has an image, and model.name comes with no processor. Set model.tokenizer to a model that "
                "has one, or from Python pass the processor as tokenizer=."
            )
        if settings.tokenizer is not None and source not in own:
            processor.tokenizer = tokenizer
    _set_kwargs(processor, kwargs)
    return processor


def with_processor_template(tokenizer: Any, processor: Any | None, settings: ModelConfig) -> Any:
    """The tokenizer, or a copy with the processor's chat template, which is the one that writes image parts.

    A run on text takes that template only if the tokenizer has none, and reads it with no processor.
    """
    template = getattr(processor or settings.tokenizer, "chat_template", None)
    if processor is None and (tokenizer is None or tokenizer.chat_template):
        return tokenizer
    if not template:
        sources = _with_base(settings.tokenizer or settings.name, "model.name")
        if file := next(filter(None, (find_file(name, "chat_template.json", at) for name, at in sources)), None):
            with loading(str(Path(file).parent), "model.name", "a chat template"):
                template = json.loads(Path(file).read_bytes())["chat_template"]
    if template and template != tokenizer.chat_template:
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = template
    return tokenizer


def _with_base(model: Any, key: str) -> list[_Source]:
    """Where a model's or a tokenizer's files may be: in its own folder, and in that of an adapter's base."""
    name = model if isinstance(model, str) else getattr(model, "name_or_path", "")
    if not name or (name is not model and Path(name).is_absolute() and not Path(name).is_dir()):
        return []
    with loading(name, key):
        file = find_file(name, ADAPTER_CONFIG)
        adapter = json.loads(Path(file).read_bytes()) if file else {}
    base = adapter.get("base_model_name_or_path")
    return [(name, None), *([(base, adapter.get("revision"))] if base else [])]


def takes_images(model: Any) -> bool:
    """`model` is `model.name`."""
    if isinstance(model, str):
        name, revision = _with_base(model, "model.name")[-1]
        with loading(name, "model.name"):
            config, _ = transformers.PreTrainedConfig.get_config_dict(name, revision=revision)
    else:
        config = model.config.to_dict()
    return any(re.match(r"(vision|visual|image|img)_\w*(config|token)", key) and config[key] for key in config)


def _from_pretrained(source: _Source, trust_remote_code: bool) -> Any:
    name, revision = source
    with loading(name, "model.name", "a processor"), _videos_optional():
        try:
            return transformers.AutoProcessor.from_pretrained(
                name, revision=revision, trust_remote_code=trust_remote_code
            )
        except Exception as error:
            text = " ".join(str(error).split())
            if "torchvision" in text.lower():
                cure = "needs torchvision. Install the build of it that goes with your torch."
            elif isinstance(error, ImportError):
                cure = f"needs a package that is not installed: {text[:300]}"
            else:
                raise
            raise UserError(f"model.name: the processor of {name} {cure}") from None


@contextmanager
def _videos_optional() -> Iterator[None]:
    """Without torchvision, leaves out a processor's part for videos, which needs it. That for images has Pillow."""
    with ExitStack() as stack:
        if not transformers.utils.is_torchvision_available():
            from transformers.models.auto.video_processing_auto import AutoVideoProcessor

            check = transformers.ProcessorMixin.check_argument_for_proper_class

            def check_unless_absent(processor: Any, name: str, part: Any) -> Any:
                return None if part is None else check(processor, name, part)

            stack.enter_context(patch.object(AutoVideoProcessor, "from_pretrained", lambda *_, **__: None))
            stack.enter_context(patch.object(transformers.ProcessorMixin, check.__name__, check_unless_absent))
        yield


def _set_kwargs(processor: Any, kwargs: Mapping[str, Any]) -> None:
    """They go to each call, as a processor's own defaults override those that its image processor was made with."""
    from PIL import Image

    setattr(processor, PROCESSOR_KWARGS, dict(kwargs))
    if not kwargs:
        return
    schemas = (
        getattr(processor.image_processor, "valid_kwargs", None),
        processor.valid_processor_kwargs.__annotations__.get("images_kwargs"),
    )
    known = {name for x in schemas for name in getattr(x, "__annotations__", ()) if not _FIXED.fullmatch(name)}
    if unknown := [name for name in kwargs if name not in known]:
        raise UserError(
            f"data.processor_kwargs: {type(processor).__name__} has no setting {brief(unknown[0])}. "
            f"{did_you_mean(unknown[0], sorted(known))}"
        )
    warnings.filterwarnings("ignore", "Passing `min_pixels` and `max_pixels`")  # it is about the call, not the key
    try:
        process(processor, str(getattr(processor, "image_token", "")), [Image.new("RGB", (64, 64))])
    except Exception as error:
        reason = " ".join(str(error).split()).partition(" Errors: ")[0][:300]
        raise UserError(f"data.processor_kwargs: the processor refuses {brief(dict(kwargs), 200)}: {reason}") from None
