"""The layout of an exported model: its source checkpoint's tensor names, dtypes and weight files."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from rollgrad.errors import UserError
from rollgrad.models.weight_files import stored_dtypes, weight_files

_SINGLE_FILE = "model.safetensors"


@dataclass(frozen=True)
class Layout:
    dtype: torch.dtype
    files: Mapping[str, str] = field(default_factory=dict)  # by each tensor's name in the source
    in_float32: frozenset[str] = frozenset()  # the tensors that the source keeps wider than the rest

    @classmethod
    def of(cls, source: str, revision: str | None, dtype: torch.dtype | None) -> Self:
        """With no `dtype`, that of most of the source's weights."""
        files: dict[str, str] = {}
        for file in weight_files(source, revision):
            with safe_open(file, "pt") as weights:
                files |= dict.fromkeys(weights.keys(), Path(file).name)
        if (stored := stored_dtypes(source, revision)) is None:
            raise UserError(f"{source} holds no weights as safetensors.")
        wide = frozenset(name for name, file in stored.exceptions.items() if _is_float32(name, file))
        return cls(dtype or stored.usual, files, wide)

    def write(self, weights: Iterable[tuple[str, Tensor]], prefix: str, folder: Path) -> tuple[dict[str, str], int]:
        """Writes each file once it is complete. Returns each weight's file, and the bytes of all.

        `prefix` is that of the base model's names, which some checkpoints leave out.
        """
        missing, last = Counter(self.files.values()), max(self.files.values(), default=_SINGLE_FILE)
        pending: dict[str, dict[str, Tensor]] = {}
        written, size = dict[str, str](), 0
        for name, weight in weights:
            name = (
                short if name not in self.files and (short := name.removeprefix(f"{prefix}.")) in self.files else name
            )
            file = written[name] = self.files.get(name, last)
            if weight.is_floating_point():
                weight = weight.to(torch.float32 if name in self.in_float32 else self.dtype)
            pending.setdefault(file, {})[name], size = weight, size + weight.nbytes
            missing[file] -= name in self.files
            if not missing[file] and file != last:  # which also takes the tensors that the source lacks
                save_file(pending.pop(file), folder / file, {"format": "pt"})
        for file, tensors in pending.items():
            save_file(tensors, folder / file, {"format": "pt"})
        return written, size


def _is_float32(name: str, file: str) -> bool:
    with safe_open(file, "pt") as weights:
        return bool(weights.get_slice(name).get_dtype() in ("F32", "F64"))
