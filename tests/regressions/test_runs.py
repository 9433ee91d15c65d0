"""A run never loses work, and never goes on in silence from something other than it saved."""

import errno
import json
import multiprocessing
import os
import pty
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors import SafetensorError
from typer.testing import CliRunner

import rollgrad
from rollgrad import UserError
from tests.plain import tiny
from tests.plain.forked_ranks import on_two_ranks
from tests.plain.run_folders import OnCall, checkpoints, contents, fail, outcome, rows, zero_the_middle

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="forks the test's process, or uses Linux's devices")
EVERY_STEP = {"checkpoint.every": 1}


def flat(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def evaluated(keys):
    return keys | {"data": {"train": keys["data"], "eval": keys["data"][:2]}, "eval": {"samples": 2}}


def command(name, keys, *overrides):
    file = Path(keys["out"]).with_name("config.yaml")
    file.write_text(json.dumps(keys | {"rewards": "tests.plain.tiny:vowels"}))
    app = sys.modules[import_module("rollgrad.cli").main.__module__].app
    done = CliRunner().invoke(app, [name, str(file), *overrides])
    assert isinstance(done.exception, SystemExit | None), "it ends with a traceback"
    return done


@pytest.mark.parametrize("changes", [{}, {"model.lora": {"rank": 2}}, EVERY_STEP], ids=["full", "lora", "checkpoints"])
def test_the_model_is_saved_before_the_last_evaluation_which_the_same_command_makes_up_for(keys, tmp_path, changes):
    keys, changes = evaluated(keys), {"checkpoint.every": None} | changes
    whole = rollgrad.train(keys, rewards=[OnCall()], **changes, out=tmp_path / "whole")
    with pytest.raises(RuntimeError, match="the judge is down"):
        rollgrad.train(keys, rewards=[OnCall(4, fail)], **changes)
    assert Path(keys["out"], "model").is_dir()
    assert outcome(keys["out"])[0] == outcome(whole.out)[0]
    rollgrad.train(keys, rewards=[reward := OnCall()], **changes)
    assert reward.calls == 1
    assert outcome(keys["out"]) == outcome(whole.out)


def test_a_resume_makes_up_for_an_evaluation_that_failed_between_steps(keys):
    keys = evaluated(keys) | {"steps": 3}
    with pytest.raises(RuntimeError, match="the judge is down"):
        rollgrad.train(keys, rewards=[OnCall(3, fail)], **{"eval.every": 1})
    result = rollgrad.train(keys, rewards=[OnCall()], **{"eval.every": 1})
    assert [row["step"] for row in result.evaluations] == [0, 1, 2, 3]


def exit_code(work):
    """Runs `work` in a process of its own, which a signal may kill. 128 + n: it stopped in order on signal n."""

    def main():
        try:
            work()
        except KeyboardInterrupt as stop:
            sys.exit(128 + getattr(stop, "number", signal.SIGINT))

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    process.join(300)
    process.kill()
    return process.exitcode


def sending(*numbers):
    return lambda *_: [signal.raise_signal(number) for number in numbers]


@pytest.fixture(scope="module")
def undisturbed(llama, tmp_path_factory):
    keys = evaluated(tiny.run_keys(llama, tmp_path_factory.mktemp("undisturbed") / "run")) | {"steps": 3}
    return outcome(rollgrad.train(keys, rewards=[OnCall()]).out)


@on_linux
@pytest.mark.parametrize(
    ("names", "call", "saved"),
    [
        (["SIGHUP"], 3, [2]),
        (["SIGHUP", "SIGHUP"], 3, [2]),
        (["SIGTERM", "SIGHUP"], 3, [2]),
        (["SIGINT", "SIGINT"], 4, [2]),
        (["SIGTERM"], 1, []),
        (["SIGTERM"], 5, [3]),
        (["SIGTERM"], None, [3]),
    ],
    ids=["hang-up", "closed terminal", "logout", "twice", "first evaluation", "last evaluation", "saving the model"],
)
def test_a_signal_in_any_phase_stops_the_run_in_order(keys, undisturbed, names, call, saved):
    keys, numbers = evaluated(keys) | {"steps": 3}, [getattr(signal, name) for name in names]
    save = transformers.PreTrainedModel.save_pretrained

    def interrupted_save(*arguments, **options):
        save(*arguments, **options)
        sending(*numbers)()

    with mock.patch.object(transformers.PreTrainedModel, "save_pretrained", save if call else interrupted_save):
        code = exit_code(lambda: rollgrad.train(keys, rewards=[OnCall(call, sending(*numbers))]))
    assert code == 128 + numbers[0]
    assert checkpoints(keys["out"]) == saved
    assert Path(keys["out"], "model").is_dir() == (saved == [3])
    assert not list(Path(keys["out"]).rglob("*.partial"))
    assert outcome(rollgrad.train(keys, rewards=[OnCall()]).out) == undisturbed


def swallows(*numbers):
    with suppress(BaseException):
        sending(*numbers)()
        return False
    return True


def loses_its_subprocess():
    return subprocess.call(["sh", "-c", f"kill -TERM {os.getpid()} $$"]) != 0


@on_linux
@pytest.mark.parametrize(
    ("call", "is_wrong", "saved"),
    [
        (3, loses_its_subprocess, [1]),
        (3, lambda: swallows(signal.SIGTERM, signal.SIGTERM), [1]),
        (5, lambda: swallows(signal.SIGTERM), [3]),
    ],
    ids=["subprocess", "caught in a step", "caught in an evaluation"],
)
def test_rewards_that_a_stop_signal_has_spoiled_are_not_used(keys, undisturbed, call, is_wrong, saved):
    keys, calls = evaluated(keys) | {"steps": 3}, []

    class OnCall:
        def __call__(self, completions):
            calls.append(None)
            return [0] * len(completions) if len(calls) == call and is_wrong() else tiny.vowels(completions)

    assert exit_code(lambda: rollgrad.train(keys, rewards=[OnCall()])) == 128 + signal.SIGTERM
    assert checkpoints(keys["out"]) == saved
    call = None
    assert outcome(rollgrad.train(keys, rewards=[OnCall()]).out) == undisturbed


@on_linux
def test_a_reward_can_terminate_its_own_processes(keys):
    def exit_codes(completions):
        processes = [multiprocessing.get_context("fork").Process(target=time.sleep, args=(5,)) for _ in completions]
        for process in processes:
            process.start()
            process.terminate()  # as `with Pool()` does at its end
        return [process.join() or process.exitcode for process in processes]

    result = rollgrad.train(keys, rewards=[exit_codes], steps=1, rollout={"prompts": 1, "group_size": 2})
    assert result.metrics[0]["reward/mean"] == -signal.SIGTERM


@on_linux
def test_a_signal_to_the_eval_command_leaves_no_partial_file(keys, tmp_path):
    def work():
        with mock.patch.object(tiny, "vowels", lambda completions: sending(signal.SIGTERM)()):
            sys.exit(command("eval", evaluated(keys), "--save", str(tmp_path / "samples.jsonl")).exit_code)

    assert exit_code(work) == 128 + signal.SIGTERM
    assert not list(tmp_path.glob("*samples*"))


@on_linux
@pytest.mark.parametrize("nohup", [False, True])
def test_a_terminal_that_closes_costs_no_step_and_under_nohup_does_not_stop_the_run(keys, nohup):
    def work():
        ours, theirs = pty.openpty()
        for descriptor in (1, 2):
            os.dup2(theirs, descriptor)
        sys.stdout, sys.stderr = (os.fdopen(descriptor, "w") for descriptor in (1, 2))
        os.environ["TERM"] = "xterm"
        signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else signal.SIG_DFL)
        rollgrad.train(keys, steps=3, rewards=[OnCall(2, lambda: (os.close(ours), sending(signal.SIGHUP)()))])

    assert exit_code(work) == (0 if nohup else 128 + signal.SIGHUP)
    assert checkpoints(keys["out"]) == [3 if nohup else 2]


def one_digit(file):
    file.write_text(file.read_text().replace('"position": {"": [6', '"position": {"": [7'))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("weights-00000.safetensors", zero_the_middle),
        ("optimizer-00000.safetensors", zero_the_middle),
        ("initial-00000.safetensors", zero_the_middle),
        ("weights-00000.safetensors", Path.unlink),
        ("state.json", one_digit),
        ("state.json", zero_the_middle),
    ],
)
def test_a_damaged_checkpoint_is_noticed_and_the_one_before_is_used(keys, tmp_path, caplog, name, damage):
    changes = EVERY_STEP | {"objective.anchors.start.coef": 0.1}
    out = rollgrad.train(keys, **changes).out
    shutil.copytree(out, tmp_path / "sound")
    damage(out / "checkpoints" / "step-000002" / name)
    rollgrad.train(keys, **changes, steps=3, progress=False)
    assert "step-000002 is damaged" in caplog.text and name in caplog.text
    assert outcome(out) == outcome(rollgrad.train(keys, **changes, steps=3, out=tmp_path / "sound").out)


def test_on_two_ranks_damage_to_one_ranks_file_sends_both_back_and_an_overflow_stops_both(keys, tmp_path):
    def work():
        out = rollgrad.train(keys, **EVERY_STEP).out
        sound = outcome(out)
        if torch.distributed.get_rank() == 1:
            zero_the_middle(out / "checkpoints" / "step-000002" / "weights-00001.safetensors")
        rollgrad.train(keys, **EVERY_STEP)
        assert (out / "checkpoints" / "damaged-step-000002").is_dir() and outcome(out) == sound
        with pytest.raises(UserError, match="step 3 overflowed"):
            rollgrad.train(keys, steps=3, **{"update.lr": 3e38})

    on_two_ranks(work, tmp_path)
    assert checkpoints(keys["out"]) == [1, 2]


def test_a_damaged_checkpoint_with_none_before_it_is_refused_and_nothing_is_touched(keys):
    out = rollgrad.train(keys).out
    zero_the_middle(out / "checkpoints" / "step-000002" / "weights-00000.safetensors")
    before = contents(out)
    with pytest.raises(UserError, match=r"step-000002 is damaged.*no checkpoint before"):
        rollgrad.train(keys, steps=3)
    assert contents(out) == before


def test_damage_to_the_saved_model_is_noticed_and_it_can_be_saved_again(keys, tmp_path, caplog):
    sound = outcome(out := rollgrad.train(keys).out)
    zero_the_middle(out / "model" / "model.safetensors")
    rollgrad.train(keys)
    assert f"model.safetensors is not as it was saved, so it may be damaged. Move {out}/model away" in caplog.text
    (out / "model").rename(tmp_path / "away")
    assert outcome(rollgrad.train(keys).out) == sound
    rollgrad.train(keys)
    assert caplog.text.count("not as it was saved") == 1


def test_a_log_that_has_lost_its_end_is_named(keys, caplog):
    file = rollgrad.train(keys).out / "metrics.jsonl"
    file.write_bytes(file.read_bytes()[:-20])
    rollgrad.train(keys, steps=3)
    assert f"{file} has lost its lines from step 2 to 2" in caplog.text


def test_a_change_that_is_made_in_the_runs_own_config_file_is_logged(keys, caplog):
    (data := Path(keys["out"]).with_name("prompts.json")).write_text(json.dumps(keys["data"]))
    file = rollgrad.train(keys, rewards="tests.plain.tiny:vowels", data=data).out / "config.yaml"
    file.write_text(file.read_text().replace("lr: 0.003", "lr: 0.001"))
    assert rollgrad.train(file, steps=3).metrics[-1]["lr"] == 0.001
    assert "update.lr has changed from 0.003 to 0.001" in caplog.text


def test_a_finished_run_goes_on_once_its_last_checkpoint_is_moved_away(keys, tmp_path):
    out = rollgrad.train(keys, **EVERY_STEP).out
    (out / "checkpoints" / "step-000002").rename(tmp_path / "away")
    rollgrad.train(keys, **EVERY_STEP, steps=3)
    assert outcome(out) == outcome(rollgrad.train(keys, steps=3, out=tmp_path / "whole").out)


def test_a_last_update_that_overflows_is_an_error_and_the_checkpoint_before_it_is_kept(keys):
    scale = iter([1.0, 1e14])

    def reward(completions, **_):
        factor = next(scale)
        return [factor * x for x in tiny.vowels(completions)]

    update = {"optimizer": "sgd", "lr": 1e-2, "max_grad_norm": None}
    changes = {"update": update, "objective.advantage.scale": "none", "checkpoint": {"every": 1, "keep": 1}}
    with pytest.raises(UserError, match=r"step 2 overflowed.*Lower update\.lr"):
        rollgrad.train(keys, rewards=[reward], **changes)
    assert checkpoints(keys["out"]) == [1]
    assert not Path(keys["out"], "model").exists()


@pytest.mark.parametrize(
    ("key", "changes"),
    [
        ("lr", {}),
        ("lr", {"update.optimizer": "sgd", "model.lora": {"rank": 2}}),
        ("value_lr", {"algorithm": "ppo"}),
        ("value_lr", {"algorithm": "ppo", "objective.advantage.critic": tiny.model("llama")}),
    ],
    ids=["adam", "lora", "value head", "critic"],
)
def test_weights_that_are_not_finite_are_never_saved_and_a_lower_rate_goes_on(keys, key, changes):
    with pytest.raises(UserError, match=rf"step 1 overflowed.*Lower update\.{key}\."):
        rollgrad.train(keys, **changes, **{f"update.{key}": 3e38}, steps=1)
    assert not checkpoints(keys["out"]) and not Path(keys["out"], "model").exists()
    if "objective.advantage.critic" not in changes:  # a loaded model is trained in place
        assert flat(rollgrad.train(keys, **changes, **{f"update.{key}": 1e-3}).model).isfinite().all()


def test_a_lower_learning_rate_takes_effect_on_resume_and_is_logged(keys, caplog):
    before = flat(rollgrad.train(keys).model)
    result = rollgrad.train(keys, steps=3, progress=False, **{"update.lr": 1e-5})
    assert "from step 2, and update.lr has changed from 0.003 to 1e-05" in caplog.text
    assert [row["lr"] for row in result.metrics] == [3e-3, 3e-3, 1e-5]
    assert 0 < (flat(result.model) - before).abs().max() < 2e-5
    changes = json.loads((result.out / "run.json").read_text())["changes"]
    assert changes == [{"step": 2, "key": "update.lr", "before": 3e-3, "after": 1e-5}]


def slow_on_why(prompts, completions, **_):
    time.sleep(60 * (prompts == ["why"]))  # only in a worker, which gets one completion at a time
    return tiny.vowels(completions)


def test_a_reward_timeout_takes_effect_on_resume_and_is_logged(keys, caplog):
    keys |= {"data": ["why"], "rollout": {"prompts": 1, "group_size": 2}}
    rollgrad.train(keys, rewards=[slow_on_why], steps=1)
    result = rollgrad.train(keys, rewards=[{"function": slow_on_why, "timeout": 0.2}], progress=False)
    assert [row["reward/timeouts"] for row in result.metrics] == [0, 2]
    assert "rewards[0].timeout has changed from None to 0.2" in caplog.text


@on_linux
@pytest.mark.parametrize("writer", ["weights", "tokenizer"])
def test_a_full_disk_while_writing_the_model_is_a_message_with_the_path(keys, writer):
    def fill(self, folder, **_):
        if writer == "tokenizer":
            self.backend_tokenizer.save("/dev/full")
        raise SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)")

    owner = transformers.PreTrainedModel if writer == "weights" else transformers.PreTrainedTokenizerBase
    with mock.patch.object(owner, "save_pretrained", fill):
        done = command("train", keys)
    assert done.exit_code == 1
    assert f"{os.strerror(errno.ENOSPC)}: '{keys['out']}/model'" in done.stderr
    assert "step 1/2" not in command("train", keys).stdout
    assert transformers.AutoModelForCausalLM.from_pretrained(Path(keys["out"], "model"))


@on_linux
def test_a_full_disk_while_writing_a_log_is_a_message_with_the_path(keys):
    log = Path(keys["out"], "samples.jsonl")
    with pytest.raises(OSError, match=f"No space left on device: '{log}'"):
        rollgrad.train(keys, rewards=[OnCall(1, lambda: log.symlink_to("/dev/full"))])


@pytest.mark.parametrize("log", ["metrics.jsonl", "eval.jsonl"])
@pytest.mark.parametrize("garbage", [b'{"step": 1, "rew\0\0\xff\n', b"[]\n"])
def test_a_garbled_log_line_is_named_and_the_run_goes_on_without_it(keys, log, garbage):
    keys = evaluated(keys)
    command("train", keys)
    file = Path(keys["out"], log)
    last = file.read_bytes().splitlines(keepends=True)[1]
    file.write_bytes(garbage + last)
    for name in ("train", "check"):
        done = command(name, keys, "steps=3")
        assert done.exit_code == 1 and f"{file} is damaged at line 1" in done.stderr
    file.write_bytes(last.rstrip())  # as some editors leave it
    assert command("train", keys, "steps=3").exit_code == 0
    assert [row["step"] for row in rows(keys["out"], log)] == [2, 3]


def test_a_line_removed_from_a_log_does_not_make_a_resume_write_steps_twice(keys):
    class Killed(BaseException):
        pass

    keys |= {"checkpoint": {"every": 2}, "steps": 4}
    with pytest.raises(Killed):
        rollgrad.train(keys, rewards=[OnCall(4, mock.Mock(side_effect=Killed))])
    file = Path(keys["out"], "metrics.jsonl")
    file.write_text(file.read_text().split("\n", 1)[1])
    assert [row["step"] for row in rollgrad.train(keys, rewards=[OnCall()]).metrics] == [2, 3, 4]


@on_linux
@pytest.mark.parametrize("out", ["/proc/run", "config.yaml/run", "new/" + "x" * 300, "broken/run"])
def test_check_refuses_an_out_that_cannot_be_made(keys, tmp_path, out):
    (tmp_path / "broken").symlink_to(tmp_path / "nowhere")
    done = command("check", keys, f"out={tmp_path / out}")
    assert done.exit_code == 1 and f"cannot write to {tmp_path / out}" in done.stderr


@on_linux
def test_check_refuses_a_read_only_out(keys):
    RunFolder = import_module("rollgrad.run.loop").RunFolder
    check, user = RunFolder.check, os.geteuid()

    def unprivileged(*arguments):  # root may write anywhere
        os.seteuid(user or 65534)
        try:
            check(*arguments)
        finally:
            os.seteuid(user)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(RunFolder, "check", unprivileged):
        Path(folder).chmod(0o555)
        done = command("check", keys, f"out={folder}/run")
    assert done.exit_code == 1 and f"cannot write to {folder}/run: Permission denied" in done.stderr


CODE = """
BONUS = {"a": 1}
calls = []

def count(text):
    return text.count("a") * BONUS["a"]

def reward(completions, **_):
    calls.append(None)
    return [count(text) for text in completions]

class Game:
    def reset(self): pass
    def step(self, reply): return "", 0.5, True

def term(tokens):
    return tokens.logprob * 0.25
"""


@pytest.mark.parametrize("every", [50, None])
def test_training_a_finished_run_again_warns_that_nothing_was_trained_and_of_an_edit(keys, tmp_path, caplog, every):
    (file := tmp_path / "mine.py").write_text(CODE)
    changes = {"rewards": [f"{file}:reward"], "checkpoint.every": every, "progress": False}
    first = rollgrad.train(keys, **changes)
    rollgrad.train(keys, **changes)
    assert "Nothing was trained" in caplog.text and "has changed" not in caplog.text
    file.write_text(CODE.replace('count("a")', 'count("e")'))
    for _ in range(2):
        caplog.clear()
        again = rollgrad.train(keys, **changes)
        assert "Nothing was trained" in caplog.text and "the code of rewards[0].function has changed" in caplog.text
    assert again.metrics == first.metrics and torch.equal(flat(again.model), flat(first.model))


@pytest.mark.parametrize("from_file", [True, False], ids=["file", "notebook"])
def test_a_resume_names_the_code_that_was_edited_and_no_other(keys, tmp_path, caplog, from_file):
    def warnings(source, steps):
        (file := tmp_path / "mine.py").write_text(source)
        exec(source, cell := {"__name__": "notebook"})
        reward, game, term = (f"{file}:{name}" if from_file else cell[name] for name in ("reward", "Game", "term"))
        caplog.clear()
        rollgrad.train(keys, rewards=[reward], environment=game, objective={"terms": [term]}, steps=steps)
        return [line.split("the code of ")[1].split()[0] for line in caplog.messages if "the code of" in line]

    assert warnings(CODE, 1) == warnings("# a comment\n" + CODE, 2) == []
    source = CODE.replace('count("a")', 'count("e")')
    assert warnings(source, 3) == ["rewards[0].function"]
    source = source.replace("0.5", "0.75").replace("0.25", "0.125")
    assert warnings(source, 4) == ["environment.function", "objective.terms[0].function"]
