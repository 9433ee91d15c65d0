"""Run a function in a fresh process, so that no measurement inherits another's imports, caches or peak memory."""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pkgutil import resolve_name
from typing import Any

QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "TRL_EXPERIMENTAL_SILENCE": "1",
}


def isolated(function: str, *args: Any) -> Any:
    """Call `module:function`. It goes by name so that this process, and so each child, need not import it."""
    os.environ.update(QUIET)
    # With several GPUs in sight, TRL would spread its batch over all of them.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(_call, function, *args).result()


def _call(function: str, *args: Any) -> Any:
    sys.stdout = sys.stderr  # The command's own output holds results alone.
    return resolve_name(function)(*args)
