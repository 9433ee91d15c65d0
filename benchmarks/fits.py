"""Prints the tables of what fits a GPU in docs/memory.md, from the estimate of `rollgrad check`. It needs no GPU."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks.gpu.models import SHAPES, config_of
from benchmarks.memory import GB
from rollgrad.config import parse_keywords, resolve
from rollgrad.config.schema import LoraConfig
from rollgrad.models.spec import ModelSpec, model_spec
from rollgrad.preflight.memory import USABLE_SHARE, estimate

MODELS = [shape for shape in SHAPES if shape != "tiny"]
GPUS = (16, 24, 80)
PROMPT_TOKENS = 512
RUN = {
    "data": [{"prompt": "unused"}],
    "objective.anchors.start": {},
    "rollout": {"prompts": 16, "group_size": 8},
    "sampling.max_new_tokens": 1024,
}
SETTINGS: dict[str, dict[str, Any]] = {
    "all weights": {},
    "all weights, `adamw_8bit`": {"update.optimizer": "adamw_8bit"},
    "all weights, `update.offload`": {"update.offload": True},
    "LoRA": {"model.lora": {}},
    "LoRA, `nf4`": {"model.lora": {}, "model.quantize": "nf4"},
}
_VLLM = {"rollout.engine": "vllm", "rollout.vllm.urls": ["http://localhost:8000"]}
LAYOUTS: dict[str, tuple[int, dict[str, Any]]] = {
    "8 GPUs": (8, {}),
    "8 GPUs, `parallel.tensor=4`": (8, {"parallel.tensor": 4}),
    "16 GPUs": (16, {}),
    "16 GPUs, vLLM on others": (16, _VLLM),
}


def tables() -> Iterator[str]:
    needs = {name: {model: least_gigabytes(model, keys) for model in MODELS} for name, keys in SETTINGS.items()}
    largest = {
        name: [next((m.upper() for m in reversed(MODELS) if row[m] <= USABLE_SHARE * gpu), "none") for gpu in GPUS]
        for name, row in needs.items()
    }
    yield _table("largest model (estimated)", [f"{gpu} GB" for gpu in GPUS], largest)
    columns = [model.upper() for model in MODELS]
    yield _table("least GB (estimated)", columns, {name: _rounded(row.values()) for name, row in needs.items()})
    sharded = {
        name: _rounded(least_gigabytes(model, keys, ranks) for model in MODELS[-3:])
        for name, (ranks, keys) in LAYOUTS.items()
    }
    yield _table("least GB on each GPU (estimated)", columns[-3:], sharded)


def least_gigabytes(model: str, keys: dict[str, Any], ranks: int = 1) -> float:
    config = resolve([parse_keywords(RUN | keys | {"model.name": model})])
    policy = _spec(model, config.model.lora and config.model.lora.model_dump_json())
    memory = estimate(config, policy, PROMPT_TOKENS, torch.device("cuda"), torch.bfloat16, ranks, GPUS[-1] * GB)
    return (memory.minimum + memory.runtime) / GB


@cache
def _spec(model: str, lora_json: str | None) -> ModelSpec:
    lora = LoraConfig.model_validate_json(lora_json) if lora_json else None
    with TemporaryDirectory() as folder:
        config_of(model).save_pretrained(folder)
        return replace(model_spec(folder, "model.name", False, lora), stored_bytes=2)


def _rounded(sizes: Iterable[float]) -> list[str]:
    return [f"{size:.{int(size < 10)}f}" for size in sizes]


def _table(corner: str, columns: list[str], rows: dict[str, list[str]]) -> str:
    lines = [[corner, *columns], ["---"] * (1 + len(columns)), *([name, *cells] for name, cells in rows.items())]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


if __name__ == "__main__":
    print(*tables(), sep="\n\n")
