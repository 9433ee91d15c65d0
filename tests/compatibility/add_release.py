"""Stores what a release writes and exports, for every later version to be tested against.

Run it once for each release, and whenever a file format changes, with that version of rollgrad on the path:

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE/src python -m tests.compatibility.add_release 0.2.0

The tests find the new folder by themselves. Add to `RUNS` whatever the release newly keeps in a run's folder. Never
write an existing folder again: releases/0.1.0 is from commit cb3c482, and only that code can say what it wrote.

| in releases/NAME | holds |
| --- | --- |
| interface.json | the public names, arguments and configuration keys |
| models/, task.py, *.jsonl | the runs' inputs |
| saved/RUN/ | a run's folder, without its lock and peft's model card |
| continued/RUN/ | the logs and weights that the release itself got by resuming that run |
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import yaml

from tests.compatibility import interface
from tests.compatibility.stored import FOLDER, LAST_STEP, PLACEHOLDER, SAVED_STEP, copy_replacing
from tests.parallel.launching import torchrun
from tests.plain import tiny

# Llama has no biases. A key's bias has no true gradient, so Adam would move it by rounding errors, unlike on each CPU.
NARROW = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
WIDE = NARROW | {"hidden_size": 4, "head_dim": 4, "vocab_size": 4224}
PROMPTS = {"train": ["a cat", "the dog ran", "why", "no, not so", "hello there!"], "eval": ["a bird", "who?"]}

COMMON = {
    "model": {"name": "models/narrow", "dtype": "float32", "device": "cpu"},
    "data": {"train": "train.jsonl"},
    "rewards": ["task.py:vowels"],
    "sampling": {"max_new_tokens": 5},
    "rollout": {"prompts": 2, "group_size": 3},
    "update": {"lr": 3e-3},
    "log": {"samples": 1},
    "steps": SAVED_STEP,
}
RUNS = {
    "full": {
        "sampling.temperature": 0.8,
        "sampling.top_k": 8,
        "sampling.top_p": 0.9,
        "objective.anchors.start": {"model": "initial", "coef": 0.5, "target": 0.01, "horizon": 10},
        "update.minibatches": 2,
        "update.warmup_steps": 6,
        "data.eval": "eval.jsonl",
        "eval": {"samples": 2, "k": [1, 2], "threshold": 1.0},
        "rollout.save": True,
    },
    "lora": {
        "model.lora": {"rank": 2},
        "objective.anchors": {"base": {"model": "base", "coef": 0.1}, "start": {"model": "initial"}},
    },
    # Killed in its last step, so its logs run past its checkpoint.
    "ppo": {"algorithm": "ppo", "update.schedule": "cosine", "steps": LAST_STEP, "checkpoint.every": SAVED_STEP},
    "critic_on_two_ranks": {"algorithm": "ppo", "objective.advantage.critic": "models/narrow"},
    "environment": {
        "environment": {"function": "task.py:Echo", "max_turn_tokens": 4},
        "sampling.max_new_tokens": 14,
        "sampling.stop": list("aeiou .,!?"),
        "rollout.max_staleness": 1,
        "rollout.save": True,
        "objective.correction": {},
    },
    # Its supports are large enough to be written as bitmaps. It is only replayed: among so many ids, another CPU's
    # rounding could change a draw.
    "bitmaps": {
        "model.name": "models/wide",
        "model.lora": {"rank": 2},
        "rewards": ["task.py:low_ids"],
        "sampling": {"max_new_tokens": 2, "top_k": 4100, "temperature": 2.0},
        "rollout.save": True,
        "checkpoint.every": None,
    },
}


def write_inputs(root):
    tiny.save(root / "models/narrow", tiny.model("llama", noise=0.3, **NARROW))
    tiny.save(root / "models/wide", tiny.model("llama", noise=0.3, **WIDE).to(torch.bfloat16))
    shutil.copy(Path(__file__).with_name("task.py"), root)
    for split, prompts in PROMPTS.items():
        (root / f"{split}.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in prompts))


def train(name, *arguments, killed=False):
    command = ["-m", "rollgrad", "train", *map(str, arguments)]
    if name.endswith("two_ranks"):
        done = torchrun(2, *command)
    else:
        variables = os.environ | {"DIE_AT_REWARD_CALL": str(LAST_STEP * killed), "OMP_NUM_THREADS": "1"}
        done = subprocess.run([sys.executable, *command], env=variables, capture_output=True, text=True)
    assert done.returncode == 9 * killed, done.stderr


def write_run(name, root, scratch):
    file, saved, resumed = root / "run.yaml", root / "saved" / name, scratch / name
    file.write_text(yaml.safe_dump(COMMON | RUNS[name], sort_keys=False))
    train(name, file, f"out={saved}", killed=RUNS[name].get("steps") == LAST_STEP)
    file.unlink()
    if (saved / "checkpoints").exists():
        shutil.copytree(saved, resumed)
        train(name, resumed / "config.yaml", f"out={resumed}", f"steps={LAST_STEP}")
        (continued := root / "continued" / name / "model").mkdir(parents=True)
        for kept in (*resumed.glob("metrics.jsonl"), *resumed.glob("eval.jsonl"), *resumed.glob("model/*.safetensors")):
            shutil.copy(kept, continued.parent / kept.relative_to(resumed))


def main(name):
    if (FOLDER / name).exists():
        sys.exit(f"{FOLDER / name} exists. A stored release is never written again.")
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary).resolve()
        write_inputs(root := scratch / "release")
        for run in RUNS:
            write_run(run, root, scratch)
        entries = (f"{json.dumps(key)}: {json.dumps(facts)}" for key, facts in interface.describe(scratch).items())
        (root / "interface.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")
        copy_replacing(root, FOLDER / name, str(root), PLACEHOLDER)


if __name__ == "__main__":
    main(*sys.argv[1:])
