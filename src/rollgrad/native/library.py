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
from rollgrad.fast_paths import is_enabled, used

log = logging.getLogger(__name__)

_SOURCES = sorted(path for path in Path(__file__).parent.iterdir() if path.suffix in (".cpp", ".h"))
# Not -ffast-math: it reorders sums, drops NaN, and changes the whole process's handling of denormals.
_FLAGS = ["-std=c++17", "-O3", "-march=native", "-fopenmp", "-ffp-contract=fast", "-fno-trapping-math", "-fPIC"]
_PLAIN = (Tensor, torch.nn.Parameter)  # a subclass may have no memory of its own
_C_TYPES = {int: ctypes.c_int64, float: ctypes.c_float}


def accepts(*tensors: Tensor, dtypes: Sequence[torch.dtype] = (torch.float32,)) -> bool:
    """Whether the kernels can take these tensors."""
    for x in tensors:
        if type(x) not in _PLAIN or x.dtype not in dtypes or not x.is_cpu:
            return False
    return is_enabled("cpu_kernels") and library() is not None


def call(name: str, tensors: Sequence[Tensor], *scalars: float) -> int:
    """Calls a kernel. Tensors are passed as pointers, so the caller must check their shapes and strides."""
    function = getattr(library(), name)
    if tensors:  # the others only describe the processor
        used.add("cpu_kernels")
    if function.argtypes is None:
        function.argtypes = [ctypes.c_void_p] * len(tensors) + [_C_TYPES[type(scalar)] for scalar in scalars]
    return function(*map(Tensor.data_ptr, tensors), *scalars)


@cache
def panel_width() -> int:
    """How many columns the matmul microkernel takes at once. Attention needs head_dim to be a multiple of it."""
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
    # The predefined macros identify the compiler and the instruction set, as machines may share a home folder.
    macros = _run([*compiler, *_FLAGS, "-dM", "-E", "-x", "c++", os.devnull])
    key = hashlib.sha256(b"".join([*map(Path.read_bytes, _SOURCES), macros, repr(_FLAGS).encode()])).hexdigest()[:16]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rollgrad"
    path = folder / f"kernels-{key}.so"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            units = [str(path) for path in _SOURCES if path.suffix == ".cpp"]
            _run([*compiler, *_FLAGS, "-shared", *units, "-o", f"{temporary}/built.so"])
            Path(temporary, "built.so").replace(path)
    return ctypes.CDLL(str(path))


def _run(command: list[str]) -> bytes:
    done = subprocess.run(command, capture_output=True, timeout=120, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr.decode(errors="replace") or f"{command[0]} failed")
    return done.stdout
