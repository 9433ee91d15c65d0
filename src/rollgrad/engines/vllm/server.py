"""The HTTP client of one server: timeouts, retries, error messages, and a check of its configuration."""

import asyncio
import json
import logging
import os
import re
import time
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

import httpx2
import pydantic_core
import torch

from rollgrad.config.vllm import VllmConfig
from rollgrad.engines.vllm.launch import ServerProcess, ServerSpec, lora_capacity
from rollgrad.errors import UserError, first_line, printable
from rollgrad.event_loop import cancel_tasks

log = logging.getLogger(__name__)

RESUME = "The run can be resumed from its last checkpoint: give the same command again."
WITHOUT_REPLAY = "Set objective.routing_replay=false, or sample with the builtin engine."
COMPLETIONS, GENERATE = "/v1/completions", "/inference/v1/generate"
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_CONNECT_SECONDS = 10
_FIRST_BACKOFF = 0.5  # seconds before a retry; it doubles


@dataclass(frozen=True)
class Capabilities:
    model: str  # the name under which it serves the base weights
    max_logprobs: int
    dtype: torch.dtype  # to which it rounds the weights that it is sent
    quantized: bool
    max_length: int  # of a prompt and its completion


class Server:
    def __init__(self, url: str, settings: VllmConfig, process: ServerProcess | None = None) -> None:
        self.url, self._settings, self._process = url, settings, process
        self._last_sampled = 0.0  # when it last finished a completion request
        self._key = os.environ.get("VLLM_API_KEY", "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError("VLLM_API_KEY has characters that HTTP cannot carry. Set it to the server's key.")
        self._client = httpx2.AsyncClient(
            base_url=url,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
            # A kept connection would race with the server's idle timeout, and saves nothing next to sampling.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # a proxy meant for the internet must not get the prompts and the key
        )

    async def wait_until_ready(self) -> None:
        start, told = time.monotonic(), self._process is not None
        while True:
            try:
                reply = await self._client.get("/health", timeout=min(_CONNECT_SECONDS, self._settings.start_timeout))
                if reply.status_code < 500:
                    return
                problem = f"HTTP {reply.status_code}"
            except httpx2.RequestError as error:
                problem = first_line(error)
            if self._process and self._process.ended():
                if re.search("AuxOutput|routed.experts (is|capture)", self._process.tail(), re.IGNORECASE):
                    raise self.failure("cannot report its choice of experts.", WITHOUT_REPLAY)
                raise self.failure("ended while starting.", "Fix what its log says, with rollout.vllm.args or env.")
            if time.monotonic() - start > self._settings.start_timeout:
                raise self.failure(
                    f"was not ready after {self._settings.start_timeout:g} s ({problem}).",
                    "Check that it runs at that address, or raise rollout.vllm.start_timeout.",
                )
            if not told:
                log.warning("Waiting for the vLLM server at %s (%s).", self.url, problem)
                told = True
            await asyncio.sleep(0.25)

    async def call(self, path: str, body: Any = None, *, retry: bool = True, allow: Container[int] = ()) -> Any:
        """The JSON reply to a GET, or to a POST of `body`. None if it is no JSON, or its status is in `allow`."""
        route = path.partition("?")[0]
        for attempt in range(1 + self._settings.retries * retry):
            if attempt:
                await asyncio.sleep(min(_FIRST_BACKOFF * 2 ** (attempt - 1), 30))
            try:
                reply = await self._request(path, body)
            except TimeoutError:
                raise self.failure(
                    f"did not answer {route} in {self._settings.timeout:g} s.",
                    f"If it is only slow, raise rollout.vllm.timeout. {RESUME}",
                ) from None
            except httpx2.RequestError as error:
                problem = first_line(error)
            else:
                if reply.status_code in allow:
                    return None
                if reply.is_success:
                    return _json(reply)
                problem = f"HTTP {reply.status_code}: {_reason(reply)}"
                if reply.status_code == 403 and "--enable-scale-out" in problem:
                    raise self.failure("takes no ids with images.", "Start it with --enable-scale-out.", with_log=False)
                if reply.status_code in (401, 403):
                    raise self.failure("wants another API key.", "Put it in the environment variable VLLM_API_KEY.")
                if reply.status_code < 500 and reply.status_code != 429:
                    raise self.failure(f"refused {route} ({problem}).", f"Check its flags and its model. {RESUME}")
            if self._process and self._process.ended():
                raise self.failure("has died.", RESUME)
        fix = "" if self._process else "Check its log, and start it again if it has died. "
        raise self.failure(f"failed on {route} ({problem}).", fix + RESUME)

    async def _request(self, path: str, body: Any) -> httpx2.Response:
        """The timeout starts again whenever the server finishes a completion: this one may be waiting in its queue."""
        request = asyncio.ensure_future(self._client.request("GET" if body is None else "POST", path, json=body))
        sent = time.monotonic()
        try:
            while not request.done():
                left = max(sent, self._last_sampled) + self._settings.timeout - time.monotonic()
                if left <= 0:
                    raise TimeoutError
                await asyncio.wait([request], timeout=left)
        finally:
            await cancel_tasks([request])
        if request.result().is_success and path in (COMPLETIONS, GENERATE):
            self._last_sampled = time.monotonic()
        return request.result()

    def failure(self, what: str, fix: str, *, with_log: bool = True) -> UserError:
        tail = f"\n{self._process.tail()}" if self._process and with_log else ""
        text = f"The vLLM server at {self.url} {what}{tail}\n{fix}"
        return UserError(printable(text.replace(self._key, "***") if self._key else text))

    async def close(self) -> None:
        await self._client.aclose()


async def read_capabilities(server: Server, spec: ServerSpec, transfer: str) -> Capabilities:
    """Reads what a server can do from its own configuration, and refuses one that lacks what the run needs."""
    models = await server.call("/v1/models", allow=[404])
    try:
        name = next(card["id"] for card in models["data"] if not card.get("parent"))
    except (KeyError, TypeError, StopIteration):
        raise server.failure("lists no model at /v1/models.", "Check rollout.vllm.urls.") from None
    info = await server.call("/server_info?config_format=json", allow=[404])
    try:
        missing = (
            list(_missing_flags(info, spec, transfer)) if info else ["the environment variable VLLM_SERVER_DEV_MODE=1"]
        )
        if missing:
            raise server.failure("is not set up for this run.", f"Start it with {', '.join(missing)}.", with_log=False)
        if spec.images:  # only the route itself tells whether it is on. If it is, it refuses an empty request
            await server.call(GENERATE, {}, allow=[400, 422])
        model = info["vllm_config"]["model_config"]
        most = spec.vocabulary if model["max_logprobs"] < 0 else min(model["max_logprobs"], spec.vocabulary)
        dtype = _DTYPES[str(model["dtype"]).removeprefix("torch.")]
        return Capabilities(name, most, dtype, bool(model.get("quantization")), model["max_model_len"])
    except (KeyError, TypeError):
        raise server.failure("describes itself in an unknown form.", "Use vLLM 0.32.", with_log=False) from None


def _missing_flags(info: dict[str, Any], spec: ServerSpec, transfer: str) -> Iterator[str]:
    config = info["vllm_config"]
    if config["model_config"]["logprobs_mode"] != "processed_logprobs":
        yield "--logprobs-mode processed_logprobs"
    if config["model_config"]["max_model_len"] < spec.max_length:
        yield f"--max-model-len {spec.max_length}"
    if spec.lora_rank is not None:
        lora = config["lora_config"]
        if lora is None:
            yield "--enable-lora"
        if lora is None or lora["max_lora_rank"] < spec.lora_rank:
            yield f"--max-lora-rank {lora_capacity(spec.lora_rank)}"
        if not info["vllm_env"].get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
            yield "the environment variable VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
    if spec.images:
        theirs = (config["model_config"].get("multimodal_config") or {}).get("mm_processor_kwargs") or {}
        if theirs != json.loads(ours := json.dumps(dict(spec.processor_kwargs))):
            yield f"--mm-processor-kwargs '{ours}'"
    if spec.routers and not (config.get("aux_output_config") or {}).get("enable_return_routed_experts"):
        yield "--enable-return-routed-experts"
    if transfer == "nccl" and (config.get("weight_transfer_config") or {}).get("backend") != "nccl":
        yield """--weight-transfer-config '{"backend": "nccl"}'"""


def _json(reply: httpx2.Response) -> Any:
    try:  # several times as fast as `json` on supports, whose keys are too many to cache
        return pydantic_core.from_json(reply.content, cache_strings=False)
    except ValueError:
        return None


def _reason(reply: httpx2.Response) -> str:
    match _json(reply):
        case {"error": {"message": str(text)}} | {"error": str(text)} | {"detail": str(text)}:
            return " ".join(text.split())[:400]
    return reply.reason_phrase
