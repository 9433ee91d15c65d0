"""Temporary changes to a model, so that outside rollgrad's own calls it is an ordinary transformers model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def forwards_replaced(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Each module calls the given function in the place of its `forward`. Its hooks still run."""
    before = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, earlier in before.items():
            if earlier is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = earlier


def is_kind(module: nn.Module | None, kind: type[nn.Module]) -> bool:
    """Whether the module's class has the forward of `kind`."""
    return isinstance(module, kind) and type(module).forward is kind.forward


def is_stock(module: nn.Module | None, kind: type[nn.Module]) -> bool:
    """Whether the module's forward is `kind.forward`, so that one that computes the same may replace it."""
    return is_kind(module, kind) and "forward" not in vars(module)


def has_hooks(module: nn.Module) -> bool:
    """A module with hooks must be called, and cannot be skipped in favour of its weights."""
    return bool(module._forward_hooks or module._forward_pre_hooks)
