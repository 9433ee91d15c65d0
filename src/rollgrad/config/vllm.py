"""The section `rollout.vllm`."""

import math
import shlex
from itertools import pairwise
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, field_validator, model_validator

from rollgrad.config.section import Count, FilePath, Positive, Seconds, Section, Whole, as_list
from rollgrad.errors import UserError

_KEY_FROM_ENVIRONMENT = "would be saved with the run. Put the API key in the environment variable VLLM_API_KEY."

# What a started server gets of a GPU that the trainer is on too. Both are guesses.
SHARED_GPU_FRACTION = 0.35  # of all its memory, if the server stays awake
SLEEPING_FREE_FRACTION = 0.8  # of what the trainer leaves free between updates. Reward models run in the rest
_PARALLEL_FLAGS = {"-tp": "tensor", "-pp": "pipeline", "-dp": "data", "-pcp": "prefill-context"}


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


def _words(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else as_list(value)


Text = Annotated[str, BeforeValidator(_text)]
Words = Annotated[tuple[Text, ...], BeforeValidator(_words)]
Port = Annotated[Count, Field(le=65535)]


class VllmConfig(Section):
    urls: tuple[str, ...] = ()
    """The URLs of running servers, such as `http://127.0.0.1:8000`. rollgrad overwrites their weights."""
    start: bool | None = None
    """Start a server, and stop it when the run ends. null: start one if there are no `urls`."""
    transfer: Literal["files", "nccl"] = "files"
    """The weight sync method. `nccl` is for full fine-tuning on GPUs."""
    folder: FilePath | None = None
    """For `files`: where weights are written. The servers must see it at the same path. null: a temporary folder."""
    tolerance: Positive | None = None
    """The largest mean server-trainer log-prob difference allowed after a sync. null: derived from rounding noise."""
    concurrency: Annotated[Count, Field(le=10**6)] = 128
    """The maximum number of prompts in flight per server."""
    timeout: Seconds = 1800.0
    """Seconds that a server may take to load weights, or go without finishing any prompt's completions."""
    start_timeout: Seconds = 900.0
    """Seconds to wait for the servers to be ready."""
    retries: Annotated[Whole, Field(le=1000)] = 3
    """How many times to retry after a lost connection or a server error."""
    servers: Annotated[Count, Field(le=1000)] | None = None
    """With `start`: how many servers to start. null: as many as there are GPUs for."""
    sleep: bool | None = None
    """With `start`: servers free their GPU memory during updates. null: if they share the trainer's GPUs and can."""
    python: FilePath | None = None
    """With `start`: a Python interpreter that has vLLM installed. null: the trainer's interpreter."""
    command: Words = ()
    """With `start`: a command to run instead of `python`, such as `vllm serve`. The model and flags are appended."""
    args: Words = ()
    """With `start`: extra flags for `vllm serve`. They override the flags that rollgrad sets."""
    env: dict[str, Text] = Field(default={})
    """With `start`: extra environment variables, such as CUDA_VISIBLE_DEVICES."""
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """With `start`: the address to listen on. Anyone who can reach it can control the server."""
    port: Port | None = None
    """With `start`: the port to listen on. null: a free port."""
    nccl_host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """For `nccl`: the IPv4 address at which the servers reach the trainer."""

    @field_validator("urls", mode="before")
    @classmethod
    def _are_plain(cls, value: Any) -> tuple[str, ...]:
        urls = tuple(_plain_url(url) for url in as_list(value))
        if len(set(urls)) < len(urls):
            raise ValueError("a server is listed twice. Remove one.")
        return urls

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.urls and self.start:
            raise ValueError("`urls` names running servers and `start` starts one. Give one of the two.")
        if not self.urls and self.start is False:
            raise ValueError("start=false needs `urls`, the servers to use.")
        if self.urls and (keys := self.changed("python", "command", "args", "env", "host", "port", "servers", "sleep")):
            raise ValueError(f"`{keys[0]}` is for a server that rollgrad starts. Remove it, or remove `urls`.")
        if self.port and (self.servers or 1) > 1:
            raise ValueError("several servers cannot listen on one `port`. Remove it, or set servers=1.")
        if self.python and self.command:
            raise ValueError("`command` replaces `python`. Give one of the two.")
        flags = {word.partition("=")[0].replace("_", "-") for word in self.args + self.command}
        if "--api-key" in flags or "VLLM_API_KEY" in self.env:
            raise ValueError(f"a key given here {_KEY_FROM_ENVIRONMENT}")
        if taken := sorted({"--host", "--port"} & set(self.args)):
            raise ValueError(f"rollgrad must know where its server listens. Set `{taken[0][2:]}`, not {taken[0]}.")
        return self

    def is_colocated(self, trainer_device: str) -> bool:
        """Whether the servers are started on the trainer's GPUs. `trainer_device` is the type of its device."""
        return trainer_device == "cuda" and not self.urls and "CUDA_VISIBLE_DEVICES" not in self.env

    def sleeps(self, trainer_device: str, max_staleness: int) -> bool:
        return self.is_colocated(trainer_device) and not max_staleness if self.sleep is None else self.sleep

    def flag(self, *names: str) -> str | None:
        """The last value that `command` or `args` give to one of these flags of vLLM's."""
        words = [part for word in self.command + self.args for part in word.split("=", 1)]
        return next((value for name, value in reversed(list(pairwise(words))) if name.replace("_", "-") in names), None)

    def gpus_per_server(self) -> int:
        sizes = (self.flag(short, f"--{name}-parallel-size") for short, name in _PARALLEL_FLAGS.items())
        return math.prod(max(int(size), 1) for size in sizes if size and size.isdecimal())


def check_sampling(temperature: float, top_p: float, min_p: float, key: str = "sampling") -> None:
    """Refuses the settings that vLLM rejects, or for which it samples from another distribution."""
    if 0 < temperature < 0.01:
        raise UserError(f"{key}.temperature: vLLM raises any value below 0.01 to 0.01. Use at least that.")
    if temperature > 2:
        raise UserError(f"{key}.temperature: vLLM takes no value above 2. Lower it, or use rollout.engine=builtin.")
    if temperature > 0 and top_p < 1 and min_p > 0:
        raise UserError(
            f"{key}: vLLM applies min_p before top_p and rollgrad after, which keeps other tokens. Set only one of "
            "the two, or use rollout.engine=builtin."
        )


def _plain_url(url: Any) -> str:
    """No message here repeats the URL, which may hold a password."""
    if isinstance(url, str) and any(mark in url for mark in "@?#"):
        raise ValueError(f"a user, password or query in a URL {_KEY_FROM_ENVIRONMENT}")
    try:
        parts = urlsplit(url.strip())
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and len(url.split()) == 1
    except (AttributeError, ValueError):
        valid = False
    if not valid:
        raise ValueError("expected URLs such as http://127.0.0.1:8000.")
    return parts.geturl().rstrip("/").removesuffix("/v1")
