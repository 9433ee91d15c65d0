import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
from typer.testing import CliRunner

from rollgrad.cli.commands import app

REWARDS = """
def vowels(completions, **_):
    print("a reward may print")
    return [sum(map(text.count, "aeiou")) for text in completions]

def broken(completions, **_):
    raise KeyError("\\x1b[31mno such answer")

def wrong(completions, **_):
    return "good"
"""


@pytest.fixture
def project(llama, tmp_path, monkeypatch):
    """A user's folder, beside the working directory."""
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "rewards.py").write_text(REWARDS)
    (folder / "prompts.jsonl").write_text('{"prompt": "a cat"}\n{"prompt": "why"}\n')
    (folder / "mine.yaml").write_text(
        f"model: {{name: {llama}, dtype: float32}}\ndata: {{train: prompts.jsonl, eval: prompts.jsonl}}\n"
        "rewards: [rewards.py:vowels]\nsampling: {max_new_tokens: 6}\nrollout: {prompts: 2}\nsteps: 2\n"
    )
    monkeypatch.chdir(tmp_path)
    return folder


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_train_prints_plain_lines_and_its_config_file_repeats_the_run(project):
    done = command("train", "project/mine.yaml")
    assert done.exit_code == 0, done.output
    for expected in ("step 2/2", "reward", "entropy", "tokens/s", "left", "Before training", "After training"):
        assert expected in done.stdout
    assert "\x1b" not in done.output
    assert "\r" not in done.output
    assert command("train", "runs/mine/config.yaml", "out=again").exit_code == 0
    assert Path("runs/mine/model/model.safetensors").read_bytes() == Path("again/model/model.safetensors").read_bytes()


def test_on_a_terminal_the_display_is_live(project):
    ours, theirs = pty.openpty()
    arguments = [sys.executable, "-m", "rollgrad", "train", "project/mine.yaml"]
    with subprocess.Popen(arguments, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how Linux reports the other end closing
            while more := os.read(ours, 4096):
                shown += more
    assert process.returncode == 0, shown
    assert b"\x1b[2K" in shown  # a line was redrawn
    assert b"step 2/2" in shown and b"% cut off)" in shown and b"Sample (reward" in shown


def test_eval_prints_one_json_object(project):
    done = command("eval", "project/mine.yaml", "eval.k=[1,4]", "--json")
    result = json.loads(done.stdout)
    assert 0 < result["pass@1"] < result["pass@4"] <= 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["quikstart"], "Did you mean quickstart?"),
        (["missing.yaml"], "no file or recipe called missing.yaml"),
        (["project/mine.yaml", "stpes=3"], "Did you mean steps?"),
        (["project/mine.yaml", "seed=0,1"], "use rollgrad sweep"),
        (["project/mine.yaml", "rewards=[reasoning_gym]"], "data.train=reasoning_gym:TASK"),
        (["project/mine.yaml", "rewards=[project/rewards.py:vowel]"], "Did you mean vowels?"),
        (["project/mine.yaml", "rewards=[project/rewards.py:wrong]"], "wrong"),
        (["project/mine.yaml", "out=project/mine.yaml"], "is a file"),
    ],
)
def test_a_mistake_gets_a_few_lines_and_no_traceback(project, arguments, message):
    done = command("train", *arguments)
    assert done.exit_code == 1
    assert message in done.stderr
    assert len(done.stderr.splitlines()) <= 3


def test_a_rewards_own_exception_shows_its_traceback_as_text(project):
    done = command("train", "project/mine.yaml", "rewards=[project/rewards.py:broken]")
    assert done.exit_code == 1
    assert "Traceback" in done.stderr
    assert 'rewards.py", line 7' in done.stderr
    assert "\x1b" not in done.stderr


def test_a_bad_key_is_reported_without_loading_torch():
    program = (
        "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules)); import rollgrad.cli as c; c.main()"
    )
    done = subprocess.run([sys.executable, "-c", program, "train", "quickstart", "x=1"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "False\n")


def test_check_describes_the_run_without_loading_weights_or_writing(project):
    (project / "prompts.jsonl").write_text('{"prompt": "a cat", "answer": "oui"}\n{"prompt": "why", "answer": "no"}')
    with mock.patch("transformers.PreTrainedModel.from_pretrained", side_effect=AssertionError):
        done = command("check", "project/mine.yaml", "update.epochs=2", "update.minibatches=3")
    assert done.exit_code == 0, done.output
    for expected in (
        "data.train: 2 prompts of 4 to 6 tokens",
        "  | <s>a cat",
        "'oui': 3 (vowels 3)",
        "2 prompts x 8 = 16 completions of up to 6 tokens, and makes 6 updates (2 epochs of 3 mini-batches)",
        "2 steps and 12 updates. Passes over the data: 2.",
        "is free",
    ):
        assert expected in done.stdout
    assert not Path("runs").exists()


def test_check_plays_the_environment(project):
    source = "class Game:\n def reset(self): return 'go'\n def step(self, reply): return 'again', 0.5, False"
    (project / "game.py").write_text(source)
    overrides = [
        "environment=project/game.py:Game",
        "environment.max_turns=2",
        "sampling.max_new_tokens=60",
        "rewards=[]",
    ]
    done = command("check", "project/mine.yaml", *overrides)
    assert "| <s>go" in done.stdout and ": 1 (" in done.stdout and "answers: 'again'" in done.stdout


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rewards=[project/rewards.py:wrong]", "returned the str 'good'"),
        ("rewards=[project/rewards.py:broken]", "no such answer"),
        ("eval.rewards=[project/rewards.py:wrong]", "eval.rewards[0]"),
        ("sampling.max_new_tokens=125", "row 1"),
        ("objective.anchors.base.model=./nowhere", "no folder"),
        ("model.lora.targets=[vproj]", "no module is called vproj"),
    ],
)
def test_check_finds_what_would_stop_the_run(project, override, message):
    done = command("check", "project/mine.yaml", override)
    assert done.exit_code == 1 and message in done.stderr


def test_a_prompt_that_the_terminal_cannot_encode_is_spelled_out(project):
    (project / "prompts.jsonl").write_text('{"prompt": "a cat", "größe": 1}', encoding="utf-8")
    command = [sys.executable, "-m", "rollgrad", "check", "project/mine.yaml"]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}, check=True)
    assert rb"gr\xf6\xdfe" in done.stdout
