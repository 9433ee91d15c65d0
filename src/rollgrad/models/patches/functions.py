"""Replaces functions of transformers' modeling files inside a context."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn


def modeling_files(model: nn.Module) -> list[str]:
    """The names of the Python modules that define the model's parts."""
    return sorted({kind.__module__ for module in model.modules() for kind in type(module).__mro__})


@contextmanager
def patch_functions(functions: Mapping[tuple[str, str], Callable[..., Any]]) -> Iterator[None]:
    """By file and name. Each is called with the original first.

    The patch is global, so it acts in this thread only: other threads' models must compute what they did.
    """
    thread, originals = threading.get_ident(), {key: getattr(sys.modules[key[0]], key[1]) for key in functions}

    def call(key: tuple[str, str], /, *inputs: Any, **options: Any) -> Any:
        if threading.get_ident() != thread:
            return originals[key](*inputs, **options)
        return functions[key](originals[key], *inputs, **options)

    for file, name in functions:
        setattr(sys.modules[file], name, partial(call, (file, name)))
    try:
        yield
    finally:
        for (file, name), original in originals.items():
            setattr(sys.modules[file], name, original)
