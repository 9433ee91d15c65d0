"""A server that rollgrad starts and stops."""

import logging
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from rollgrad.config.vllm import VllmConfig
from rollgrad.engines.vllm.command import command, environment, is_loopback
from rollgrad.engines.vllm.policy import Served
from rollgrad.errors import UserError

log = logging.getLogger(__name__)

_TAIL_LINES = 12
_CHATTER = re.compile(r"nanobind|^ - (leaked|\.\.\. skipped)|% Completed")  # progress bars, and a list printed at exit


class ServerProcess:
    def __init__(self, settings: VllmConfig, served: Served) -> None:
        if os.name != "posix":
            raise UserError("rollgrad cannot start vLLM on this system. Start it elsewhere and set rollout.vllm.urls.")
        port = free_port(settings.host, settings.port or 0, "rollout.vllm.host and port")
        words = command(settings, served, port)
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        if not is_loopback(settings.host):
            log.warning("vLLM will listen on %s. Whoever reaches it controls it, even without a key.", settings.host)

        self._path = served.log
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        self._log = self._path.open("a+b") if self._path else tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._log.write(f"$ {shlex.join(words)}\n".encode())
        self._log.flush()
        self._log_start = self._log.tell()
        self._lock = threading.Lock()
        log.info("Starting vLLM at %s.%s", self.url, f" Its log is {self._path}." if self._path else "")
        self._guardian = subprocess.Popen(
            [sys.executable, "-I", "-S", Path(__file__).with_name("guardian.py"), str(os.getpid()), *words],
            env=environment(settings, served),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C then reaches the trainer alone, which may want to finish its step
        )

    def ended(self) -> bool:
        with self._lock:
            if self._guardian.returncode is None and self._guardian.poll() is not None:
                self._kill()  # in case the guardian itself was killed
            return self._guardian.returncode is not None

    def tail(self) -> str:
        """The end of the log, and before it the first exception, as vLLM ends with "see root cause above"."""
        size = os.fstat(self._log.fileno()).st_size
        start = max(self._log_start, size - 2**16)
        text = os.pread(self._log.fileno(), max(size - start, 0), start).decode(errors="replace")
        lines = [line.rstrip() for line in text.splitlines() if line.strip() and not _CHATTER.search(line)]
        causes = [line for line in lines[:-_TAIL_LINES] if "Error: " in line and "WARNING" not in line]
        shown = [*causes[:1], "..."] * bool(causes) + lines[-_TAIL_LINES:]
        return "\n".join([f"The end of {self._path or 'its log'}:", *(f"  {line[:400]}" for line in shown)])

    def stop(self) -> None:
        with self._lock:
            if self._guardian.returncode is None:
                self._guardian.terminate()
                with suppress(subprocess.TimeoutExpired):
                    self._guardian.wait(10)
                self._kill()
                self._guardian.wait()
            self._log.close()

    def _kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guardian.pid, signal.SIGKILL)


def free_port(host: str, port: int, keys: str) -> int:
    """`port` if nothing listens there, or for 0 any such port."""
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
            return trial.getsockname()[1]
    except OSError as error:
        raise UserError(f"Cannot listen on {host}: {error.strerror}. Check {keys}.") from None
