"""How many tokens go in one forward pass."""

from collections.abc import Sequence
from typing import Literal

import torch

from rollgrad.hardware import free_bytes
from rollgrad.learner.micro_batches import Budget
from rollgrad.models import LanguageModel

# On a CPU, products reach their full rate at some 500 rows, and more only costs memory. Narrow models need more rows
# to outweigh Python's own time, and can afford them. The figure for a GPU is a guess.
_CPU_ROWS = (512, 4096)
_CPU_ACTIVATIONS = 640 * 2**20
_GPU_ROWS = 16384


def choose_budget(
    setting: int | Literal["auto"], trained: Sequence[LanguageModel], frozen: Sequence[LanguageModel], reserved: int
) -> Budget:
    """`trained` starts with the policy. `reserved` is memory that is free now, but will not be."""
    mesh = trained[0].sharding.mesh
    if setting == "auto":
        device, row_bytes = trained[0].device, sum(map(_row_bytes, trained))
        row_bytes += sum(_logits_bytes(model) for model in frozen)
        # Half, for the backward pass's own temporaries; a power of two, so that a little more or less free memory
        # does not change the batches, and with them the rounding.
        limit = 1 << max((free_bytes(device) - reserved) // (2 * row_bytes), 64).bit_length() - 1
        target = useful_rows(device, row_bytes)
        limit, target = min(mesh.world.all_gather_object(limit)) * mesh.context.size, target * mesh.context.size
    else:
        limit = target = setting
    limit = min([limit, *(model.packable_length for model in (*trained, *frozen) if model.packable_length)])
    return Budget(limit, min(target, limit), all(model.layout == "packed" for model in trained))


def useful_rows(device: torch.device, row_bytes: int) -> int:
    """More than these gain no speed."""
    fewest, most = _CPU_ROWS
    return min(max(_CPU_ACTIVATIONS // row_bytes, fewest), most) if device.type == "cpu" else _GPU_ROWS


def _row_bytes(model: LanguageModel) -> int:
    activations = max(model.profile.activation_bytes, 1)
    if model.checkpointing:
        # Each layer's input, and the insides of the one that is being computed again.
        activations = 4 * model.profile.hidden_size * len(model.layers) + 2 * activations // len(model.layers)
    return activations + 3 * _logits_bytes(model)


def _logits_bytes(model: LanguageModel) -> int:
    return 4 * model.profile.vocab_size if model.head is None else 0
