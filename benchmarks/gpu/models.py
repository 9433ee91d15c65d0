"""Random models of Qwen3's shapes, and the configuration of a run on one of them."""

import json
import random
import time
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

from benchmarks.device import DEVICE, describe
from benchmarks.gpu.runner import Session
from benchmarks.memory import GB
from benchmarks.workloads import GROUP_SIZE, KL_COEF

_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "tie_word_embeddings"),
)
SHAPES = {
    "0.6b": (151_936, 1_024, 3_072, 28, 16, 8, 128, True),
    "1.7b": (151_936, 2_048, 6_144, 28, 16, 8, 128, True),
    "4b": (151_936, 2_560, 9_728, 36, 32, 8, 128, True),
    "8b": (151_936, 4_096, 12_288, 36, 32, 8, 128, False),
    "14b": (151_936, 5_120, 17_408, 40, 40, 8, 128, False),
    "32b": (151_936, 5_120, 25_600, 64, 64, 8, 128, False),
    "tiny": (256, 64, 128, 2, 2, 1, 32, False),
}


def config_of(shape: str) -> Qwen3Config:
    """It has no end-of-sequence id, so every completion has the full length."""
    rope = {"rope_type": "default", "rope_theta": 1e6}
    sizes = dict(zip(_FIELDS, SHAPES[shape], strict=True))
    return Qwen3Config(**sizes, max_position_embeddings=40_960, rope_parameters=rope)


def matmul_weights(config: Qwen3Config) -> tuple[int, int]:
    """How many weights are in the layers' matrices, and in the head."""
    with torch.device("meta"):
        model = Qwen3ForCausalLM(config)
    body = sum(weight.numel() for weight in model.model.layers.parameters() if weight.ndim > 1)
    return body, model.lm_head.weight.numel()


def build(shape: str, folder: Path) -> int:
    """Writes a checkpoint in bfloat16, with a tokenizer in which the word `7` is id 7. Returns its weight count."""
    torch.manual_seed(0)
    config = config_of(shape)
    with torch.device(DEVICE):  # a CPU takes minutes to draw 8 billion numbers
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="4GB")
    words = Tokenizer(models.WordLevel({str(token): token for token in range(config.vocab_size)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return model.num_parameters()


def build_all(session: Session) -> None:
    machine = describe()
    (session.scratch / "machine.json").write_text(json.dumps(asdict(machine)))
    session.record(
        machine.name,
        free_gb=machine.free_bytes / GB,
        matmul_tflops=machine.matmul_rate / 1e12,
        **{name: version(name) for name in ("torch", "transformers", "peft")},
    )
    for shape in ("1.7b", "8b"):
        start = time.perf_counter()
        weights = build("tiny" if session.tiny else shape, session.scratch / shape)
        session.record(shape, weights=weights, seconds=time.perf_counter() - start)


def write_run(session: Session, shape: str, prompts: int, prompt_tokens: int, new_tokens: int, **keys: Any) -> Path:
    """Writes the config file of a run on random prompts, in bfloat16, with a KL penalty and rewards that vary."""
    folder, data, file = (session.scratch / name for name in (shape, f"{session.stage}.jsonl", f"{session.stage}.yaml"))
    if not (folder / "tokenizer.json").exists():
        raise RuntimeError(f"the stage `models` did not finish the {shape} model")
    texts = (" ".join(map(str, random_ids(prompt_tokens, seed))) for seed in range(prompts))
    data.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    config = {
        "model": {"name": str(folder), "dtype": "bfloat16", **keys.pop("model", {})},
        "data": {"train": str(data)},
        "rewards": ["benchmarks.workloads:noise"],
        "sampling": {"max_new_tokens": new_tokens, **keys.pop("sampling", {})},
        "rollout": {"prompts": prompts, "group_size": GROUP_SIZE},
        "objective": {"anchors": {"start": {"coef": KL_COEF}}, **keys.pop("objective", {})},
    }
    file.write_text(json.dumps(config | keys))
    return file


def random_ids(length: int, seed: int) -> tuple[int, ...]:
    """Ids that every shape has."""
    return tuple(random.Random(seed).choices(range(SHAPES["tiny"][0]), k=length))
