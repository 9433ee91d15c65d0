"""The dtypes in a checkpoint's files. Its config names one too, which may be stale, or true of most tensors only."""

import json
import math
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from rollgrad.models.sources import find_file

_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float32}


@dataclass(frozen=True)
class StoredDtypes:
    usual: torch.dtype  # that of most weights
    exceptions: dict[str, str]  # the file of each tensor that `usual` would round, by name

    def restore(self, model: Any, unused: Container[str]) -> bool:
        """Reads the exceptions again into a model that was loaded in `usual`. False if one has another name there."""
        tensors = model.state_dict(keep_vars=True) if self.exceptions else {}
        for name, file in self.exceptions.items():
            if name in unused:
                continue
            with safe_open(file, "pt") as weights:
                exact = weights.get_tensor(name)
            if name not in tensors or tensors[name].shape != exact.shape:
                return False
            tensors[name].data = exact.to(tensors[name].device, torch.float32)
        return True


def weight_files(source: str, revision: str | None, *, fetch: bool = True) -> list[str]:
    """The local paths of a checkpoint's safetensors files. Unless `fetch`, only of those that are here already."""
    if single := find_file(source, "model.safetensors", revision, fetch=fetch):
        return [single]
    index = find_file(source, "model.safetensors.index.json", revision, fetch=fetch)
    names = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values())) if index else []
    return [file for name in names if (file := find_file(source, name, revision, fetch=fetch))]


def stored_dtypes(source: str, revision: str | None, *, fetch: bool = True) -> StoredDtypes | None:
    """From the files' headers. None if there are no such files; or, unless `fetch`, if they are not here yet."""
    counts, found = Counter[torch.dtype](), dict[str, tuple[torch.dtype, str]]()
    for file in weight_files(source, revision, fetch=fetch):
        with safe_open(file, "pt") as weights:
            for name in weights.keys():  # noqa: SIM118 - not a dict
                if dtype := _FLOATS.get((tensor := weights.get_slice(name)).get_dtype()):
                    counts[dtype] += math.prod(tensor.get_shape())
                    found[name] = dtype, file
    if not counts:
        return None
    usual = counts.most_common(1)[0][0]
    return StoredDtypes(
        usual, {name: file for name, (dtype, file) in found.items() if usual not in (dtype, torch.float32)}
    )
