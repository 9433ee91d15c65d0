"""What a server can do, read from its own configuration and checked against what the run needs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rollgrad.engines.vllm.command import lora_capacity
from rollgrad.engines.vllm.policy import Served
from rollgrad.engines.vllm.server import Server


@dataclass(frozen=True)
class Abilities:
    model: str  # the name under which it serves the base weights
    max_logprobs: int
    float32: bool


async def checked_abilities(server: Server, served: Served, transfer: str) -> Abilities:
    models = await server.call("/v1/models", allow=[404])
    try:
        name = next(card["id"] for card in models["data"] if not card.get("parent"))
    except (KeyError, TypeError, StopIteration):
        raise server.failure("lists no model at /v1/models.", "Check rollout.vllm.urls.") from None
    info = await server.call("/server_info?config_format=json", allow=[404])
    try:
        lacking = (
            list(_lacking(info, served, transfer)) if info else ["the environment variable VLLM_SERVER_DEV_MODE=1"]
        )
        if lacking:
            raise server.failure("is not set up for this run.", f"Start it with {', '.join(lacking)}.", with_log=False)
        model = info["vllm_config"]["model_config"]
        most = served.vocabulary if model["max_logprobs"] < 0 else min(model["max_logprobs"], served.vocabulary)
        return Abilities(name, most, str(model["dtype"]).endswith("float32") and not model.get("quantization"))
    except (KeyError, TypeError):
        raise server.failure("describes itself in an unknown form.", "Use vLLM 0.32.", with_log=False) from None


def _lacking(info: dict[str, Any], served: Served, transfer: str) -> Iterator[str]:
    config = info["vllm_config"]
    if config["model_config"]["logprobs_mode"] != "processed_logprobs":
        yield "--logprobs-mode processed_logprobs"
    if config["model_config"]["max_model_len"] < served.max_length:
        yield f"--max-model-len {served.max_length}"
    if served.lora_rank is not None:
        lora = config["lora_config"]
        if lora is None:
            yield "--enable-lora"
        if lora is None or lora["max_lora_rank"] < served.lora_rank:
            yield f"--max-lora-rank {lora_capacity(served.lora_rank)}"
        if not info["vllm_env"].get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
            yield "the environment variable VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
    if transfer == "nccl" and (config.get("weight_transfer_config") or {}).get("backend") != "nccl":
        yield """--weight-transfer-config '{"backend": "nccl"}'"""
