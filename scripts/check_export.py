"""Checks that a real vLLM server and plain transformers both load an exported model, and agree on its log-probs.

Usage: python check_export.py PYTHON_WITH_VLLM FOLDER [PROMPT]
"""

import sys
import time
from contextlib import suppress
from typing import Any

import httpx2
import torch
import transformers

from rollgrad.config.vllm import SHARED_GPU_FRACTION, VllmConfig
from rollgrad.engines.vllm.launch import ServerProcess, ServerSpec

MAX_MISMATCH = 1e-3


def vllm_reply(python: str, folder: str, chat: list[dict[str, str]]) -> dict[str, Any]:
    fraction = SHARED_GPU_FRACTION if torch.cuda.is_available() else None
    spec = ServerSpec(folder, "float32", None, 512, 0, None, False, None, memory_fraction=fraction)
    process = ServerProcess(VllmConfig(python=python), spec)
    request = {"messages": chat, "max_tokens": 16, "seed": 0, "logprobs": True, "return_token_ids": True}
    try:
        while not process.ended():
            with suppress(httpx2.ConnectError):
                reply = httpx2.post(f"{process.url}/v1/chat/completions", json=request, timeout=600)
                return dict(reply.raise_for_status().json())
            time.sleep(1)
        sys.exit(process.tail())
    finally:
        process.stop()


def check(python: str, folder: str, prompt: str = "Which is the largest: 31, 87, 52, 64?") -> None:
    chat = [{"role": "user", "content": prompt}]
    reply = vllm_reply(python, folder, chat)
    choice = reply["choices"][0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    if ids != reply["prompt_token_ids"]:
        sys.exit("vLLM and transformers read different chat templates or tokenizers from the folder.")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([ids + choice["token_ids"]])).logits[0, len(ids) - 1 : -1]
    plain = logits.log_softmax(-1).gather(-1, torch.tensor(choice["token_ids"])[:, None])[:, 0]
    gap = float((plain - torch.tensor([token["logprob"] for token in choice["logprobs"]["content"]])).abs().max())
    print(f"vLLM replied {choice['message']['content']!r}. Its log-probs are within {gap:.1e} of transformers'.")
    if not gap < MAX_MISMATCH:
        sys.exit("They did not load the same model.")


if __name__ == "__main__":
    check(*sys.argv[1:]) if len(sys.argv) in (3, 4) else sys.exit(__doc__)
