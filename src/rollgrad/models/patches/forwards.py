"""Replaces modules' forwards inside a context: the mechanism, skipping the LM head, and activation checkpointing."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rollgrad.models.patches.attention_interface import attn_implementation

# Changes a model for one forward pass. It is entered again around each layer that checkpointing recomputes.
Patch = Callable[[], AbstractContextManager[Any]]


@contextmanager
def patch_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Each module calls the given function instead of its `forward`. Its hooks still run."""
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


@contextmanager
def skip_lm_head(lm_head: nn.Module, vocab_size: int) -> Iterator[list[Tensor]]:
    """The LM head computes no logits, and appends its input to the list instead."""
    inputs: list[Tensor] = []

    def capture(hidden: Tensor) -> Tensor:
        inputs.append(hidden)
        return hidden.new_empty(*hidden.shape[:-2], 0, vocab_size)

    with patch_forwards({lm_head: capture}):
        yield inputs


def checkpoint_layers(layers: Iterable[nn.Module], config: Any, patch: Patch) -> AbstractContextManager[None]:
    """Activation checkpointing that also works in eval mode, as transformers' does not."""
    attention = config._attn_implementation

    @contextmanager
    def recomputing() -> Iterator[None]:
        # The forward pass's patches have ended by the time of the backward pass.
        with attn_implementation(config, attention), patch():
            yield

    options: dict[str, Any] = {
        "use_reentrant": False,
        "preserve_rng_state": False,
        "context_fn": lambda: (nullcontext(), recomputing()),
    }
    return patch_forwards({layer: partial(checkpoint, layer.forward, **options) for layer in layers})


def inherits_forward(module: nn.Module | None, kind: type[nn.Module]) -> bool:
    """Whether the module is a `kind` whose class does not override `forward`."""
    return isinstance(module, kind) and type(module).forward is kind.forward


def is_unpatched(module: nn.Module | None, kind: type[nn.Module]) -> bool:
    """As `inherits_forward`, and the instance is not patched either, so an equivalent forward may replace it."""
    return inherits_forward(module, kind) and "forward" not in vars(module)


def has_hooks(module: nn.Module) -> bool:
    """Whether it has forward hooks. If so it must be called, and its weights cannot be used directly."""
    return bool(module._forward_hooks or module._forward_pre_hooks)
