"""Reinforcement learning for language models: exact gradients, bounded memory, fast."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollgrad.api import Trainer, evaluate, export, train
    from rollgrad.errors import UserError
    from rollgrad.head import token_stats

__all__ = ["Trainer", "UserError", "evaluate", "export", "token_stats", "train"]

# Resolved on first use, so that `token_stats` does not import transformers and a bad flag does not wait for torch.
_HOMES = dict.fromkeys(("Trainer", "evaluate", "export", "train"), "api") | {
    "UserError": "errors",
    "token_stats": "head",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("rollgrad")
    if name == "rewards":
        return import_module("rollgrad.rewards")
    if name in _HOMES:
        return getattr(import_module(f"rollgrad.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'rollgrad' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
