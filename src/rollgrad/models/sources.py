"""A model's folder or hub repository: finding its files, and explaining a failure to load from it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from transformers.utils import cached_file
from transformers.utils import logging as hf_logging

from rollgrad.errors import UserError, first_line

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE_QUANTIZATION = "base_quantization"  # in the metadata of the weights of an adapter that trained on a 4-bit base
UNQUANTIZED = "Use a checkpoint that is not quantized."


def find_file(source: str, file: str, revision: str | None = None, *, fetch: bool = True) -> str | None:
    """The local path of one of the source's files, fetched if need be; or None if it has no such file."""
    local = {} if fetch else {"local_files_only": True, "_raise_exceptions_for_connection_errors": False}
    return cached_file(source, file, revision=revision, _raise_exceptions_for_missing_entries=False, **local)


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


@contextmanager
def loading(source: str, key: str, expected: str = "a causal language model") -> Iterator[None]:
    """Turns a failure to load `source` into a `UserError` that names the cause and the fix."""
    path = Path(source)
    if path.is_file():
        raise UserError(f"{key}: {source} is a file. Give the folder that holds {expected}.")
    if path.parent.name == "checkpoints" and (
        (path / "state.json").is_file() or (path.name in ("best", "last") and not path.exists())
    ):
        raise UserError(
            f"{key}: {source} is a checkpoint: name it in branch_from, or make a model of it with `rollgrad export`."
        )
    if not path.is_dir() and (not source or path.is_absolute() or source.startswith(".") or source.count("/") > 1):
        raise UserError(f"{key}: there is no folder {source}. Give the folder or hub id of {expected}.")
    if path.is_dir() and not any(
        (path / file).exists() for file in ("config.json", "adapter_config.json", *TOKENIZER_FILES)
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
        elif re.search("quantiz|bitsandbytes|gptq|awq|compressed.tensors", str(error), re.IGNORECASE):
            fix = UNQUANTIZED
        elif "ignore_mismatched_sizes" in str(error):
            raise UserError(
                f"{key}: the weights in {source} do not have the shapes that its config.json gives. Use the "
                "config.json that they were saved with."
            ) from None
        elif "safetensors" in str(error) or isinstance(error, SafetensorError):
            fix = "rollgrad reads weights from safetensors files only: convert them, or check that they are whole."
        elif path.is_dir():
            fix = f"Check that it holds all the files of {expected}."
        else:
            fix = f"No such folder exists here. Check that it names {expected}, your connection and any HF_TOKEN."
        raise UserError(f"{key}: cannot load {source}: {first_line(error)}\n{fix}") from None
