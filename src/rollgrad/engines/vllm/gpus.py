"""Where started servers run: which GPUs each gets, and how much of their memory."""

import os
import socket
from dataclasses import replace

import torch

from rollgrad.config.vllm import SHARED_GPU_FRACTION, SLEEPING_FREE_FRACTION, VllmConfig
from rollgrad.engines.vllm.launch import ServerSpec, free_port
from rollgrad.errors import UserError
from rollgrad.parallel import RankGroup

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def colocated(spec: ServerSpec, device: torch.device, world: RankGroup) -> ServerSpec:
    """`spec` for servers on the GPUs of rank 0's node. All ranks call it, once all that they keep there is loaded."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    visible = os.environ.get(_VISIBLE)
    gpu = visible.split(",")[device.index].strip() if visible else str(device.index)
    ranks = world.all_gather_object(((socket.gethostname(), os.environ.get("GROUP_RANK")), gpu, free / total))
    free_fractions = {gpu: fraction for node, gpu, fraction in ranks if node == ranks[0][0]}
    fraction = SLEEPING_FREE_FRACTION * min(free_fractions.values()) if spec.sleep_level else SHARED_GPU_FRACTION
    return replace(spec, gpus=tuple(free_fractions), memory_fraction=fraction)


def plan_servers(settings: VllmConfig, spec: ServerSpec) -> list[tuple[VllmConfig, ServerSpec]]:
    """What to start each server with: its own GPUs, port and log."""
    gpus = settings.env[_VISIBLE].replace(",", " ").split() if _VISIBLE in settings.env else spec.gpus
    size = settings.gpus_per_server()
    # vLLM's own config file may spread a server over any number of GPUs.
    is_single = settings.port is not None or settings.flag("--config") is not None
    count = settings.servers or (1 if is_single else max(len(gpus) // size, 1))
    if count == 1:
        return [(settings, spec)]
    if gpus and count * size > len(gpus):
        raise UserError(
            f"rollout.vllm.servers: {count} servers need {count * size} GPUs, and there are {len(gpus)}. Lower it."
        )
    ports: set[int] = set()
    while len(ports) < count:
        ports.add(free_port(settings.host, 0, "rollout.vllm.host"))
    plans = []
    for index, port in enumerate(ports):
        own = {_VISIBLE: ",".join(gpus[index * size : (index + 1) * size])} if gpus else {}
        log = spec.log and spec.log.with_stem(f"{spec.log.stem}-{index}")
        plans.append((settings.model_copy(update={"env": settings.env | own, "port": port}), replace(spec, log=log)))
    return plans
