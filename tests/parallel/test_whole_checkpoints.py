"""Multimodal checkpoints and LoRA on experts, on two ranks."""

from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import save_file

import rollgrad
from tests.plain import multimodal_checkpoints as multimodal
from tests.plain import tiny
from tests.plain.forked_ranks import on_two_ranks
from tests.plain.replaying import SGD

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

# The family, its keys under `model`, and the tensor-parallel size.
CASES = [
    ("qwen3_5", {}, 1),
    ("gemma3", {"train_vision": True}, 2),
    ("gpt_oss", {"lora": {"rank": 2}, "activation_checkpointing": True}, 1),
    ("qwen3_vl_moe", {"lora": {"rank": 2}}, 2),
]


def test_two_ranks_save_what_one_does(tmp_path):
    assert peft  # imported before the fork
    sources = {}
    for family, *_ in CASES:
        made = multimodal.model(family) if family in multimodal.FAMILIES else tiny.model(family)
        sources[family] = tiny.save(tmp_path / family, made.bfloat16())
    tensors = tiny.stored_tensors(sources["qwen3_5"]) | {"mtp.fc.weight": torch.ones(2, 3)}
    save_file(tensors, Path(sources["qwen3_5"], "model.safetensors"), {"format": "pt"})

    def run(name, ranks):
        for family, model, tensor in CASES:
            keys = tiny.run_keys(sources[family], tmp_path / name / family)
            keys["model"] |= model
            keys |= {"update": SGD, "parallel": {"tensor": min(tensor, ranks)}, "sampling": {"max_new_tokens": 4}}
            keys["objective"] = {"anchors": {"start": {"model": "initial", "coef": 0.1}}}
            rollgrad.train(keys, steps=1, checkpoint={"every": None}, progress=False)

    on_two_ranks(lambda: run("two", 2), tmp_path)
    run("one", 1)
    for family, model, _ in CASES:
        one, two = (tiny.stored_tensors(tmp_path / name / family / "model") for name in ("one", "two"))
        torch.testing.assert_close(two, one, rtol=0, atol=2e-5)
        assert "lora" in model or two.keys() == tiny.stored_tensors(sources[family]).keys()
