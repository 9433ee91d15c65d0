"""Runs that were begun when the same configuration trained other tensors go on as they would have."""

import shutil

import pytest
import torch
import transformers

import rollgrad
from rollgrad.models import loading, lora_targets, policy
from tests.plain import multimodal_checkpoints as multimodal
from tests.plain import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def as_released(patch):
    """The causal class, towers that count as trained, and no LoRA on experts."""
    add_lora = policy.add_lora
    patch.setattr(loading, "_auto_class", lambda *_: transformers.AutoModelForCausalLM)
    for module in (loading, policy):
        patch.setattr(module, "freeze_towers", lambda _: None)
    patch.setattr(lora_targets, "text_modules", lambda model: set(model.modules()))
    patch.setattr(
        policy,
        "add_lora",
        lambda model, lora, seed, **_: add_lora(model, lora.model_copy(update={"experts": False}), seed),
    )


@pytest.mark.parametrize(("family", "lora"), [("qwen3_5", None), ("llama4", {}), ("gemma3", {})])
def test_a_run_on_a_multimodal_checkpoint_resumes(keys, tmp_path, monkeypatch, family, lora):
    source = multimodal.save(tmp_path / "source", family)
    objective = {"anchors": {"start": {"model": "initial", "coef": 0.1}}}
    objective |= {} if lora is not None else {"advantage": {"baseline": "gae", "critic": source}}
    changes = {"model.name": source, "model.lora": lora, "objective": objective, "sampling.max_new_tokens": 4}
    with monkeypatch.context() as patch:
        as_released(patch)
        expected = rollgrad.train(keys, **changes, steps=3, checkpoint={"every": 1, "keep": 3}, progress=False)
    for later in ("model", "checkpoints/step-000002", "checkpoints/step-000003"):
        shutil.rmtree(expected.out / later)
    for steps in (2, 3):  # the second time from a checkpoint of today
        resumed = rollgrad.train(keys, **changes, steps=steps, progress=False)
    torch.testing.assert_close(tiny.logits(resumed.model), tiny.logits(expected.model), rtol=0, atol=1e-3)
    if lora is None:
        assert tiny.stored_tensors(resumed.out / "model").keys() == tiny.stored_tensors(source).keys()
