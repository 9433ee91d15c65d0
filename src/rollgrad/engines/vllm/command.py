"""The command line and the environment of a server that rollgrad starts."""

import ipaddress
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import torch

from rollgrad.config.vllm import VllmConfig
from rollgrad.engines.vllm.policy import Served
from rollgrad.errors import UserError

# Not `vllm serve`, which fails on builds with another package name.
_SERVER_MODULE = "vllm.entrypoints.launchers.api_server.entry"
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # all that --max-lora-rank takes
# Each log-prob travels as JSON, so beyond some size the trainer derives a support faster. The figure is a guess.
_LARGEST_SUPPORT = 256
_TIES = 4  # top-k keeps ties, which are common in bfloat16
_SHARED_GPU = 0.35  # of a GPU's memory, when the trainer is on it too. A guess
# vLLM would take itself for one of the trainer's ranks.
_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")


def command(settings: VllmConfig, served: Served, port: int) -> list[str]:
    words = [*_program(settings), served.model, "--host", settings.host, "--port", str(port)]
    words += ["--dtype", served.dtype, "--max-model-len", str(max(served.max_length, 3))]
    words += ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
    words += ["--max-logprobs", str(max(20, support_entries(served.max_support))), "--disable-uvicorn-access-log"]
    if served.lora_rank is not None:
        words += ["--enable-lora", "--max-lora-rank", str(lora_capacity(served.lora_rank))]
    if served.trust_remote_code:
        words += ["--trust-remote-code"]
    if settings.transfer == "nccl":
        words += ["--weight-transfer-config", '{"backend": "nccl"}']
    if not torch.cuda.is_available():
        words += ["--enforce-eager"]  # compiling for a CPU takes minutes
    elif "CUDA_VISIBLE_DEVICES" not in settings.env:
        words += ["--gpu-memory-utilization", str(_SHARED_GPU)]
    return [*words, *settings.args]


def environment(settings: VllmConfig, served: Served) -> dict[str, str]:
    defaults = {"HF_HUB_OFFLINE": "1", "VLLM_CPU_KVCACHE_SPACE": "1"}  # the trainer has fetched the model
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_TORCHRUN)}
    # Without VLLM_HOST_IP, vLLM turns to a public address to learn its own, and its workers listen there.
    ours = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_SERVER_DEV_MODE": "1"}
    if sys.platform == "linux":
        ours["GLOO_SOCKET_IFNAME"] = "lo"
    if served.lora_rank is not None:
        ours["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    if settings.python:  # vLLM runs tools of its venv, such as ninja
        ours["PATH"] = os.pathsep.join([str(Path(_program(settings)[0]).parent), os.environ.get("PATH", os.defpath)])
    return defaults | inherited | ours | settings.env


def lora_capacity(rank: int) -> int:
    if rank > _LORA_RANKS[-1]:
        raise UserError(f"model.lora.rank: vLLM serves ranks up to {_LORA_RANKS[-1]}, not {rank}. Lower it.")
    return min(capacity for capacity in _LORA_RANKS if capacity >= rank)


def support_entries(top_k: int | None) -> int:
    """How many log-probs to ask for at each token, to see the whole support."""
    return 0 if top_k is None or top_k > _LARGEST_SUPPORT else top_k + _TIES


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _program(settings: VllmConfig) -> list[str]:
    if not settings.command and not settings.python and find_spec("vllm") is None:
        raise UserError(
            "rollout.engine=vllm: this Python has no vLLM. Install it, set rollout.vllm.python to a Python that has "
            "it, or set rollout.vllm.urls to running servers."
        )
    name, *rest = settings.command or (settings.python or sys.executable, "-m", _SERVER_MODULE, "--model")
    if (found := shutil.which(name)) is None:
        key = "command" if settings.command else "python"
        raise UserError(f"rollout.vllm.{key}: there is no program {name}. Give its path, such as .venv/bin/python.")
    return [str(Path(found).absolute()), *rest]  # not resolved: a venv's python is a link
