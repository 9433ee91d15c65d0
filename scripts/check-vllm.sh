#!/usr/bin/env bash
# Trains SmolLM2-135M-Instruct against a real vLLM server, in full and with LoRA, and checks every step's mismatch.
# Usage: check-vllm.sh PYTHON_WITH_ROLLGRAD PYTHON_WITH_VLLM
set -euo pipefail
exec "$1" - "$2" <<'PROGRAM'
import random
import sys
import tempfile

import rollgrad

# Over 300 tokens, so that a prefix cache left over from old weights would show.
story = " ".join(f"On day {day} the ferry carried {day * 7 % 40} people across the bay." for day in range(1, 21))
for lora, lr in ((None, 1e-5), ({"rank": 8}, 2e-4)):
    with tempfile.TemporaryDirectory() as out:
        result = rollgrad.train(
            model={"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "dtype": "float32", "lora": lora},
            data=[story],
            rewards=[lambda completions, **_: [random.random() for _ in completions]],
            sampling={"temperature": 0.7, "top_k": 20, "top_p": 0.95, "max_new_tokens": 6},
            rollout={"engine": "vllm", "vllm": {"python": sys.argv[1]}, "prompts": 1, "group_size": 6},
            update={"lr": lr},
            objective={"entropy_bonus": 0.1},
            checkpoint={"every": None},
            steps=6,
            out=out,
        )
    tokens, gaps = len(result.tokenizer(story).input_ids), [row["mismatch/mean_abs"] for row in result.metrics]
    print(f"{'LoRA' if lora else 'Full'}, {tokens}-token prompts: mismatch/mean_abs", *(f"{gap:.1e}" for gap in gaps))
    if tokens < 300 or max(gaps) >= 1e-3 or not all(row["grad_norm"] for row in result.metrics):
        sys.exit("The check failed.")
PROGRAM
