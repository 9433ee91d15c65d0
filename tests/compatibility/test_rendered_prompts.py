"""Version 0.1.0 passed messages to the chat template as they were, and stored a digest of the ids."""

import json

import pytest

import rollgrad
from rollgrad.data.chat_template import ChatTemplate
from rollgrad.run.trainer import Trainer
from tests.data.real_templates import source, tokenizer_for
from tests.plain import tiny


def test_a_first_release_run_resumes_if_only_the_rendering_of_its_prompts_has_changed(monkeypatch, tmp_path, caplog):
    tokenizer = tokenizer_for(source("llama3_1"))
    for part in (tiny.model("llama", vocab_size=len(tokenizer), max_position_embeddings=1024), tokenizer):
        part.save_pretrained(tmp_path / "model")

    def train(name, content, steps):
        file = tmp_path / f"{name}.jsonl"
        file.write_text(json.dumps({"prompt": [{"role": "user", "content": content}]}))
        return rollgrad.train(tiny.run_keys(str(tmp_path / "model"), tmp_path / name), data=file, steps=steps)

    def state_of_the_release(self, state=Trainer.state):
        saved = state(self)
        saved.metadata.pop("policy_as_anchor")
        return saved

    parts = [{"type": "text", "text": "2+2?"}]
    with monkeypatch.context() as release:
        release.setattr(Trainer, "state", state_of_the_release)
        release.setattr(ChatTemplate, "_adapted", lambda self, message: message)
        train("parts", parts, 1)
        train("plain", "2+2?", 1)
    assert len(train("parts", parts, 2).metrics) == 2
    assert "Version 0.1.0 rendered such chats in another way" in caplog.text
    with pytest.raises(rollgrad.UserError, match="another experiment"):
        train("plain", "3+3?", 2)
    with pytest.raises(rollgrad.UserError, match="another experiment"):
        train("parts", [{"type": "text", "text": "3+3?"}], 3)
