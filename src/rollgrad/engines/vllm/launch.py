"""A server that rollgrad starts and stops: its command line, its environment and its process."""

import ipaddress
import json
import logging
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from rollgrad.config.vllm import VllmConfig
from rollgrad.engines.vllm.images import ImagePrompts
from rollgrad.engines.vllm.routing import RouterLayers
from rollgrad.errors import UserError

log = logging.getLogger(__name__)

# Not `vllm serve`, which fails on builds with another package name.
_SERVER_MODULE = "vllm.entrypoints.launchers.api_server.entry"
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # all that --max-lora-rank takes
# Each log-prob travels as JSON, so beyond some size the trainer derives a support faster. The figure is a guess.
_MAX_SUPPORT = 256
_TIES = 4  # top-k keeps ties, which are common in bfloat16
# vLLM would take itself for one of the trainer's ranks.
_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")
_TAIL_LINES = 12
_LOG_NOISE = re.compile(
    r"nanobind|^ - (leaked|\.\.\. skipped)|% Completed"
)  # progress bars, and a list printed at exit


@dataclass(frozen=True)
class ServerSpec:
    """What the run needs a server to serve."""

    model: str  # hub id or folder of the base weights, for a server that rollgrad starts
    dtype: str  # "float32" or "bfloat16"
    lora_rank: int | None
    max_length: int  # of a prompt and its completion
    vocabulary: int
    max_support: int | None  # the largest top-k in use
    trust_remote_code: bool
    # The rest is for servers that rollgrad starts.
    log: Path | None
    sleep_level: int | None = None  # 1 moves the weights to host memory, and 2 drops them. Both drop the KV cache
    gpus: tuple[str, ...] = ()  # the trainer's, if they share them, as CUDA_VISIBLE_DEVICES names them
    memory_fraction: float | None = None  # of each of those
    has_towers: bool = False  # the checkpoint takes images, videos or sound
    # And these are for any server again.
    images: ImagePrompts | None = None  # if prompts have images
    processor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    routers: RouterLayers | None = None  # if their choices are recorded


class ServerProcess:
    def __init__(self, settings: VllmConfig, spec: ServerSpec) -> None:
        if os.name != "posix":
            raise UserError("rollgrad cannot start vLLM on this system. Start it elsewhere and set rollout.vllm.urls.")
        port = free_port(settings.host, settings.port or 0, "rollout.vllm.host and port")
        argv = command(settings, spec, port)
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        if not is_loopback(settings.host):
            log.warning("vLLM will listen on %s. Whoever reaches it controls it, even without a key.", settings.host)

        self._path = spec.log
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        self._log = self._path.open("a+b") if self._path else tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._log.write(f"$ {shlex.join(argv)}\n".encode())
        self._log.flush()
        self._log_start = self._log.tell()
        self._lock = threading.Lock()
        log.info("Starting vLLM at %s.%s", self.url, f" Its log is {self._path}." if self._path else "")
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", Path(__file__).with_name("watchdog.py"), str(os.getpid()), *argv],
            env=environment(settings, spec),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C then reaches the trainer alone, which may want to finish its step
        )

    def ended(self) -> bool:
        with self._lock:
            if self._watchdog.returncode is None and self._watchdog.poll() is not None:
                self._kill()  # in case the watchdog itself was killed
            return self._watchdog.returncode is not None

    def tail(self) -> str:
        """The end of the log, and before it the first exception, as vLLM ends with "see root cause above"."""
        size = os.fstat(self._log.fileno()).st_size
        start = max(self._log_start, size - 2**16)
        text = os.pread(self._log.fileno(), max(size - start, 0), start).decode(errors="replace")
        lines = [line.rstrip() for line in text.splitlines() if line.strip() and not _LOG_NOISE.search(line)]
        causes = [line for line in lines[:-_TAIL_LINES] if "Error: " in line and "WARNING" not in line]
        shown = [*causes[:1], "..."] * bool(causes) + lines[-_TAIL_LINES:]
        return "\n".join([f"The end of {self._path or 'its log'}:", *(f"  {line[:400]}" for line in shown)])

    def terminate(self) -> None:
        """Asks it to end, and does not wait."""
        with self._lock:
            if self._watchdog.returncode is None:
                os.kill(self._watchdog.pid, signal.SIGTERM)

    def stop(self) -> None:
        self.terminate()
        with self._lock:
            if self._watchdog.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    self._watchdog.wait(10)
                self._kill()
                self._watchdog.wait()
            self._log.close()

    def _kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._watchdog.pid, signal.SIGKILL)


def command(settings: VllmConfig, spec: ServerSpec, port: int) -> list[str]:
    argv = [*_program(settings), spec.model, "--host", settings.host, "--port", str(port)]
    argv += ["--dtype", spec.dtype, "--max-model-len", str(max(spec.max_length, 3))]
    argv += ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
    argv += ["--max-logprobs", str(max(20, support_entries(spec.max_support))), "--disable-uvicorn-access-log"]
    if spec.lora_rank is not None:
        argv += ["--enable-lora", "--max-lora-rank", str(lora_capacity(spec.lora_rank))]
    if spec.has_towers:  # a tower that no prompt uses is not loaded, and no memory is kept for its inputs
        unused = ("video", "audio") if spec.images else ("image", "video", "audio")
        argv += ["--limit-mm-per-prompt", json.dumps(dict.fromkeys(unused, 0))]
    if spec.images:
        argv += ["--enable-scale-out", "--mm-processor-kwargs", json.dumps(dict(spec.processor_kwargs))]
    if spec.routers:
        argv += ["--enable-return-routed-experts"]
    if spec.trust_remote_code:
        argv += ["--trust-remote-code"]
    if settings.transfer == "nccl":
        argv += ["--weight-transfer-config", '{"backend": "nccl"}']
    if not torch.cuda.is_available():
        argv += ["--enforce-eager"]  # compiling for a CPU takes minutes
    elif spec.sleep_level:  # vLLM refuses the flag on a CPU, where sleep only pauses it
        argv += ["--enable-sleep-mode"]
    if spec.memory_fraction is not None:
        argv += ["--gpu-memory-utilization", f"{spec.memory_fraction:.3g}"]
    return [*argv, *settings.args]


def environment(settings: VllmConfig, spec: ServerSpec) -> dict[str, str]:
    defaults = {"HF_HUB_OFFLINE": "1", "VLLM_CPU_KVCACHE_SPACE": "1"}  # the trainer has fetched the model
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_TORCHRUN)}
    # Without VLLM_HOST_IP, vLLM turns to a public address to learn its own, and its workers listen there.
    ours = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_SERVER_DEV_MODE": "1"}
    if sys.platform == "linux":
        ours["GLOO_SOCKET_IFNAME"] = "lo"
    if spec.lora_rank is not None:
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
    return 0 if top_k is None or top_k > _MAX_SUPPORT else top_k + _TIES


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


def free_port(host: str, port: int, keys: str) -> int:
    """`port` if nothing listens there, or for 0 any such port."""
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
            return listener.getsockname()[1]
    except OSError as error:
        raise UserError(f"Cannot listen on {host}: {error.strerror}. Check {keys}.") from None
