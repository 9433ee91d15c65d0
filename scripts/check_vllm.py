"""Trains small models against real vLLM servers, one case at a time, and checks every step's mismatch.

Usage: python check_vllm.py PYTHON_WITH_VLLM [CASE...]
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2
import torch
from huggingface_hub import snapshot_download

import rollgrad
from rollgrad.config.vllm import SHARED_GPU_FRACTION, VllmConfig
from rollgrad.engines.vllm.launch import ServerProcess, ServerSpec, free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Over 300 tokens, so that a prefix cache left over from old weights would show.
STORY = " ".join(f"On day {day} the ferry carried {day * 7 % 40} people across the bay." for day in range(1, 21))
STORY += " The captain said"  # or the model would go on counting days, with log-probs of 0 whatever its weights


@dataclass(frozen=True)
class Case:
    lora: bool = False
    ranks: int = 1
    by_url: bool = False  # if not, rollgrad starts the servers, and they sleep between steps
    dtype: str = "float32"
    steps: int = 6
    max_mismatch: float = 1e-3
    images: bool = False
    agent: bool = False


CASES = {
    "full": Case(),
    "lora_two_ranks": Case(lora=True, ranks=2),
    "url_two_ranks": Case(ranks=2, by_url=True, steps=4),
    "bfloat16": Case(dtype="bfloat16", steps=3, max_mismatch=0.1),
    "images": Case(images=True, steps=3),
    "agent": Case(agent=True, steps=3),
}


def random_reward(completions: list[str], **_: Any) -> list[float]:
    return [random.random() for _ in completions]


def branching_agent(base_url: str, api_key: str, prompt: str) -> None:
    """Goes on twice from its first reply, once up to a stop string of its own."""
    with httpx2.Client(base_url=base_url, headers={"authorization": f"Bearer {api_key}"}, timeout=600) as client:

        def ask(*messages: Any, **fields: Any) -> Any:
            reply = client.post("chat/completions", json={"messages": messages, "max_tokens": 6, **fields})
            return reply.raise_for_status().json()["choices"][0]["message"]

        question, follow_up = ({"role": "user", "content": text} for text in (prompt, "Why?"))
        first = ask(question)
        for stop in (None, " "):
            ask(question, first, follow_up, stop=stop)


def with_a_picture() -> dict[str, Any]:
    from PIL import Image

    rows = [{"prompt": STORY, "images": [Image.radial_gradient("L")]}]
    return {"train": rows, "chat": True, "processor_kwargs": {"do_image_splitting": False}}


def train(name: str, server: str, out: str) -> None:
    """Runs on each rank. `server` is a URL, or a Python that has vLLM."""
    case = CASES[name]
    model = VISION_MODEL if case.images else MODEL
    started = {"python": server, "sleep": True}
    device = "auto" if torch.cuda.device_count() >= case.ranks else "cpu"
    result = rollgrad.train(
        model={"name": model, "dtype": case.dtype, "device": device, "lora": {"rank": 8} if case.lora else None},
        data=with_a_picture() if case.images else [STORY],
        rewards=[random_reward],
        sampling={"temperature": 0.7, "top_k": 20, "top_p": 0.95, "max_new_tokens": 40 if case.agent else 6},
        environment={"agent": branching_agent if case.agent else None},
        rollout={"engine": "vllm", "vllm": {"urls": server} if case.by_url else started, "prompts": 1, "group_size": 6},
        update={"lr": 2e-4 if case.lora else 1e-5},
        objective={"entropy_bonus": 0.1},
        checkpoint={"every": None},
        steps=case.steps,
        out=out,
        progress=False,
    )
    tokens, gaps = len(result.tokenizer(STORY).input_ids), [row["mismatch/mean_abs"] for row in result.metrics]
    if os.environ["RANK"] == "0":
        print(f"{name}, {tokens}-token prompts: mismatch/mean_abs", *(f"{gap:.1e}" for gap in gaps), flush=True)
    if tokens < 300 or max(gaps) >= case.max_mismatch or not all(row["grad_norm"] for row in result.metrics):
        sys.exit("The samples are not from the trainer's weights, or it did not train.")
    logs = [file.read_text() for file in Path(out).glob("vllm*.log")]
    if not case.by_url and {log.count("seconds to fall asleep") for log in logs} != {case.steps + 1}:
        sys.exit("The servers' logs do not show a sleep at the start and after each rollout.")


@contextmanager
def running_server(python: str, dtype: str) -> Iterator[str]:
    """The URL of a server that the trainer does not own."""
    snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    fraction = SHARED_GPU_FRACTION if torch.cuda.is_available() else None
    spec = ServerSpec(MODEL, dtype, None, 512, 0, 20, False, None, memory_fraction=fraction)
    process = ServerProcess(VllmConfig(python=python), spec)
    try:
        yield process.url
    except BaseException:
        print(process.tail())
        raise
    finally:
        process.stop()


def check(name: str, python: str) -> None:
    case, start = CASES[name], time.monotonic()
    port = free_port("127.0.0.1", 0, "the loopback interface")
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={case.ranks}"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with (
        tempfile.TemporaryDirectory() as out,
        running_server(python, case.dtype) if case.by_url else nullcontext(python) as server,
    ):
        if subprocess.run([*torchrun, __file__, name, server, out], env=environment, check=False).returncode:
            sys.exit(f"{name} failed.")
    print(f"{name} passed in {time.monotonic() - start:.0f} s.", flush=True)


if __name__ == "__main__":
    if "TORCHELASTIC_RUN_ID" in os.environ:
        train(*sys.argv[1:])
    elif len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(CASES):
        sys.exit(f"{__doc__}The cases are: {', '.join(CASES)}.")
    else:
        for each in sys.argv[2:] or CASES:
            check(each, sys.argv[1])
