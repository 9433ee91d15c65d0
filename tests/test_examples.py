import json
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import rollgrad
from tests.cli.test_commands import command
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


def test_the_example_callback_ends_a_run_whose_entropy_is_gone(keys, tmp_path):
    keys |= {"callbacks": f"{EXAMPLES}/callback.py:stop_on_collapse", "steps": 2}
    assert len(rollgrad.train(keys, out=tmp_path / "free").metrics) == 2
    assert len(rollgrad.train(keys, **{"sampling.temperature": 1e-3, "sampling.top_k": None}).metrics) == 1


def chat_model(folder, seed=0):
    tiny.model("llama", vocab_size=259, max_position_embeddings=256, seed=seed).save_pretrained(folder)
    byte_tokenizer(TEMPLATES["json"]).save_pretrained(folder)
    return str(folder)


def commands(page):
    """Those of the page's first shell block."""
    block = (EXAMPLES.parent / "docs" / page).read_text().split("```sh\n")[1].split("```")[0]
    return [shlex.split(line, comments=True) for line in block.splitlines()]


def test_the_documented_job_goes_from_demonstrations_to_an_export_with_only_its_model_changed(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES / "whole_job", tmp_path / "examples" / "whole_job", ignore=shutil.ignore_patterns("data"))
    monkeypatch.chdir(tmp_path)
    make_data, sft, rl, export = commands("whole-job.md")
    subprocess.run([sys.executable, *make_data[1:]], check=True)
    for _, *arguments in ([*sft, f"model.name={chat_model(tmp_path / 'model')}"], rl, export):
        assert (result := command(*arguments)).exit_code == 0, result.output
    evaluations = [json.loads(line) for line in Path("runs/rl/eval.jsonl").read_text().splitlines()]
    assert [row["step"] for row in evaluations] == [0, 10, 20]  # a random model gets none right, so it stops early
    assert {"source/numbers/pass@1", "source/cities/pass@1"} <= set(evaluations[-1])
    served, start = (transformers.AutoModelForCausalLM.from_pretrained(name) for name in (export[3], "model"))
    assert not torch.equal(flat(served), flat(start))


def test_the_documented_distillation_lowers_the_held_out_kl_with_only_its_models_changed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ((_, *arguments),) = commands("distillation.md")
    models = [f"model.name={chat_model('student')}", f"objective.anchors.teacher.model={chat_model('teacher', 1)}"]
    assert command(*arguments, *models, "steps=4", "update.lr=1e-3").exit_code == 0
    before, after = (json.loads(line) for line in Path("runs/distill/eval.jsonl").read_text().splitlines())
    assert after["kl/teacher"] < before["kl/teacher"]


def test_the_trl_script_and_its_port_both_train_an_adapter_on_the_same_rewards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES / "from_trl")
    monkeypatch.setattr(sys, "argv", ["script", chat_model(tmp_path / "model"), "4"])
    ran = {}
    for name in ("with_trl", "with_rollgrad"):
        ran |= runpy.run_path(str(EXAMPLES / "from_trl" / f"{name}.py"))
        del sys.modules["task"]
    theirs, ours = ran["trainer"].state.log_history, ran["result"].metrics[-1]
    for reward in ("correct", "has_one_number", "brevity"):
        assert any(f"rewards/{reward}/mean" in row for row in theirs) and f"reward/{reward}/mean" in ours
    assert any("numbers_per_reply" in row for row in theirs) and "numbers_per_reply" in ours
    theirs, ours = (
        load_file(f"runs/{name}/adapter_model.safetensors") for name in ("with_trl/best", "with_rollgrad-best")
    )
    assert {name: each.shape for name, each in ours.items()} == {name: each.shape for name, each in theirs.items()}
    assert all(each.any() for each in ours.values())
    page = (EXAMPLES.parent / "docs" / "from-trl.md").read_text()
    for name, block in zip(("with_trl", "with_rollgrad"), page.split("```python\n")[1:], strict=True):
        assert (EXAMPLES / "from_trl" / f"{name}.py").read_text().endswith(block.split("```")[0])
