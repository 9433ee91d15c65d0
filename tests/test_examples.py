import json
import runpy
import sys
from pathlib import Path

import pytest
import torch

import rollgrad
from tests.environments.test_tools import TEMPLATES, byte_tokenizer
from tests.plain import tiny
from tests.plain.replaying import flat

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("name", ["loss_term", "advantage_rule", "correction_rule"])
def test_the_command_in_each_example_changes_the_update(name, keys, tmp_path, monkeypatch):
    monkeypatch.chdir(EXAMPLES.parent)
    command = next(line for line in (EXAMPLES / f"{name}.py").read_text().splitlines() if "rollgrad train" in line)
    *others, own = (override.split("=") for override in command.split()[3:])
    keys |= dict(others) | {"sampling.temperature": 0.3, "update.optimizer": "sgd", "update.lr": 0.1}
    plain = rollgrad.train(keys, out=tmp_path / "plain")
    assert not torch.allclose(flat(rollgrad.train(keys, **dict([own])).model), flat(plain.model), atol=1e-6, rtol=0)


def test_the_custom_loop_trains_and_saves(keys, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("prompts.jsonl").write_text('{"prompt": "a cat"}')
    Path("c.yaml").write_text(json.dumps(keys | {"data": "prompts.jsonl", "rewards": "tests.plain.tiny:vowels"}))
    monkeypatch.setattr(sys, "argv", ["custom_loop.py", "c.yaml"])
    runpy.run_path(str(EXAMPLES / "custom_loop.py"))
    assert "step 2: reward" in capsys.readouterr().out
    assert (
        Path("runs/custom_loop/model.safetensors").read_bytes()
        != Path(keys["model"]["name"], "model.safetensors").read_bytes()
    )


def test_the_own_task_learns_from_its_reward_with_only_its_model_changed(tmp_path):
    rows = (EXAMPLES / "own_task" / "prompts.jsonl").read_text().splitlines()
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([json.loads(row)["capital"] for row in rows])  # so that a random model says some of them
    model = tiny.model("llama", vocab_size=len(tokenizer))
    start, changes = flat(model), {"steps": 1, "out": tmp_path / "run", "rollout.save": True}
    result = rollgrad.train(EXAMPLES / "own_task" / "config.yaml", model=model, tokenizer=tokenizer, **changes)
    capitals = {
        tokenizer.decode(tokenizer.encode(row["prompt"][0]["content"] + ".")): row["capital"]
        for row in map(json.loads, rows)
    }
    lines = [json.loads(line) for line in (result.out / "rollouts.jsonl").read_text().splitlines()]
    assert [line["reward"] > 0 for line in lines] == [capitals[line["prompt"]] in line["completion"] for line in lines]
    assert result.metrics[0]["reward/names_the_capital/mean"] > 0
    assert not torch.equal(flat(result.model), start)
    reward = runpy.run_path(str(EXAMPLES / "own_task" / "reward.py"))["names_the_capital"]
    assert reward([[{"content": "Oslo"}], [{"content": "In Oslo."}]], ["Oslo", "Oslo"]) == [1, 0.5]


def test_the_game_runs_with_only_its_model_changed_and_pays_only_for_the_prize(tmp_path):
    model, tokenizer = (
        tiny.model("llama", vocab_size=259, max_position_embeddings=256),
        byte_tokenizer(TEMPLATES["json"]),
    )
    changes = {"model": model, "tokenizer": tokenizer, "data.eval": None, "steps": 1, "out": tmp_path / "run"}
    assert rollgrad.train(EXAMPLES / "ask_first" / "config.yaml", **changes).metrics[0]["completion/count"] == 32
    game = runpy.run_path(str(EXAMPLES / "ask_first" / "game.py"))["Boxes"]()
    game.reset(seed=1)
    hint, reward, done = game.step("A hint?")
    assert (game.prize in hint, reward, done) == (True, 0, False)
    assert game.step(f"The {game.prize.upper()} one.") == ("", 1, True)
    assert game.step("red, blue, green or yellow") == ("", 0, True)
