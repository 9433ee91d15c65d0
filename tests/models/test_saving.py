"""The saver of sharded models against transformers' own, and models that come with their own code."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import rollgrad
from rollgrad.models import LanguageModel
from rollgrad.models.saving import _write_gathered
from tests.plain import tiny

CODE = """
import transformers

class OwnModel(transformers.LlamaForCausalLM):
    pass
"""


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_gathering_a_layer_at_a_time_writes_what_transformers_does(family, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path / "theirs", tiny.model(family)))
    (tmp_path / "ours").mkdir()
    _write_gathered(LanguageModel(model, torch.float32), tmp_path / "ours")
    torch.testing.assert_close(*(tiny.stored_tensors(tmp_path / name) for name in ("ours", "theirs")), rtol=0, atol=0)


def test_a_models_own_code_is_saved_with_it(keys, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = Path(tiny.save(tmp_path / "model", tiny.model("llama")))
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "modeling_own.OwnModel"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "modeling_own.py").write_text(CODE)
    result = rollgrad.train(keys, steps=1, **{"model.name": folder, "model.trust_remote_code": True})
    (tmp_path / "gathered").mkdir()
    _write_gathered(LanguageModel(result.model, torch.float32), tmp_path / "gathered")
    for saved in (result.out / "model", tmp_path / "gathered"):
        model = transformers.AutoModelForCausalLM.from_pretrained(saved, trust_remote_code=True)
        assert type(model).__name__ == "OwnModel"
        torch.testing.assert_close(tiny.logits(model), tiny.logits(result.model))
