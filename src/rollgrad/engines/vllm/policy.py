"""What the trainer tells the engine about the policy: once, and at each sync."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor


@dataclass(frozen=True)
class Served:
    model: str  # hub id or folder of the base weights, for a server that rollgrad starts
    dtype: str  # "float32" or "bfloat16"
    lora_rank: int | None
    max_length: int  # of a prompt and its completion
    vocabulary: int
    max_support: int | None  # the largest top-k in use
    trust_remote_code: bool
    log: Path | None  # for a server that rollgrad starts


@dataclass(frozen=True)
class Snapshot:
    version: int
    folder: Path | None  # files: from save_pretrained. The engine may add to it, and needs it until the next sync
    tensors: Iterable[tuple[str, Tensor]] | None  # nccl: under their checkpoint names, without a tied head
    shapes: Mapping[str, tuple[torch.Size, torch.dtype]] | None  # nccl: of `tensors`, in their order
    probe_ids: tuple[int, ...]  # the engine's
    probe_logprobs: tuple[float, ...]  # the trainer's raw log-probs of probe_ids[1:]
