"""Compiles the C++ files beside it for this processor, keeps the result in the user's cache, and calls into it."""

import ctypes
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from rollgrad.errors import first_line

log = logging.getLogger(__name__)

_SOURCES = sorted(path for path in Path(__file__).parent.iterdir() if path.suffix in (".cpp", ".h"))
# Not -ffast-math: it reorders sums, drops NaN, and changes the whole process's handling of denormals.
_FLAGS = ["-std=c++17", "-O3", "-march=native", "-fopenmp", "-ffp-contract=fast", "-fno-trapping-math", "-fPIC"]


_PLAIN = (Tensor, torch.nn.Parameter)  # a subclass may have no memory of its own
_C_TYPES = {int: ctypes.c_int64, float: ctypes.c_float}


def serves(*tensors: Tensor) -> bool:
    """Whether the kernels can take these tensors."""
    for x in tensors:
        if type(x) not in _PLAIN or x.dtype is not torch.float32 or not x.is_cpu:
            return False
    return library() is not None


def call(name: str, tensors: Sequence[Tensor], *numbers: float) -> int:
    """Tensors go as addresses, so the caller answers for their shapes and strides."""
    function = getattr(library(), name)
    if function.argtypes is None:
        function.argtypes = [ctypes.c_void_p] * len(tensors) + [_C_TYPES[type(number)] for number in numbers]
    return function(*map(Tensor.data_ptr, tensors), *numbers)


@cache
def panel_width() -> int:
    """How many columns a product takes at once. Attention needs a head's width to be a multiple of it."""
    return call("panel_width", ())


@cache
def library() -> ctypes.CDLL | None:
    if os.environ.get("ROLLGRAD_NATIVE") == "0":
        return None
    try:
        return _load(shlex.split(os.environ.get("CXX") or "c++"))
    except (OSError, RuntimeError, ValueError, subprocess.SubprocessError) as error:
        log.info("The CPU kernels need a C++ compiler with OpenMP (%s). Using plain torch.", first_line(error))
        return None


def _load(compiler: list[str]) -> ctypes.CDLL:
    # What the compiler defines tells its version and this processor's instructions apart from any other's, which
    # matters for a home folder that many machines share.
    macros = _run([*compiler, *_FLAGS, "-dM", "-E", "-x", "c++", os.devnull])
    key = hashlib.sha256(b"".join([*map(Path.read_bytes, _SOURCES), macros, repr(_FLAGS).encode()])).hexdigest()[:16]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rollgrad"
    path = folder / f"kernels-{key}.so"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as aside:
            units = [str(path) for path in _SOURCES if path.suffix == ".cpp"]
            _run([*compiler, *_FLAGS, "-shared", *units, "-o", f"{aside}/built.so"])
            Path(aside, "built.so").replace(path)
    return ctypes.CDLL(str(path))


def _run(command: list[str]) -> bytes:
    done = subprocess.run(command, capture_output=True, timeout=120, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr.decode(errors="replace") or f"{command[0]} failed")
    return done.stdout
