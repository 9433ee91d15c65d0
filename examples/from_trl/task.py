"""What with_trl.py and with_rollgrad.py share: the data, three rewards, the LoRA settings and the callbacks."""

import random
import re
import sys
from collections.abc import Callable
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import EarlyStoppingCallback

Chats = list[list[dict[str, str]]]

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 40


def question(seed: int) -> dict[str, Any]:
    values = random.Random(seed).sample(range(10, 100), 3)
    text = f"Which is the largest: {', '.join(map(str, values))}?"
    chat = [{"role": "system", "content": "Reply with one number."}, {"role": "user", "content": text}]
    return {"prompt": chat, "answer": str(max(values))}


def correct(completions: Chats, answer: list[str], log_metric: Callable[[str, float], None], **_: Any) -> list[float]:
    found = [re.findall(r"\d+", chat[-1]["content"]) for chat in completions]
    log_metric("numbers_per_reply", sum(map(len, found)) / len(found))
    return [float(numbers[-1:] == [right]) for numbers, right in zip(found, answer, strict=True)]


def has_one_number(completions: Chats, **_: Any) -> list[float]:
    return [float(len(re.findall(r"\d+", chat[-1]["content"])) == 1) for chat in completions]


def brevity(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [-len(ids) / 16 for ids in completion_ids]


train_dataset = Dataset.from_list([question(seed) for seed in range(500)])
eval_dataset = Dataset.from_list([question(seed) for seed in range(500, 516)])
peft_config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
callbacks = [EarlyStoppingCallback(early_stopping_patience=2, early_stopping_threshold=0.05)]
