import errno
import json
import os
import random
import signal
from datetime import UTC, datetime
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml

import rollgrad
from rollgrad import UserError
from rollgrad.config import parse_keywords
from rollgrad.errors import UserCodeError
from rollgrad.recipes import configure
from rollgrad.storage import checkpoints
from rollgrad.storage.run_folder import RunFolder
from tests.plain import tiny
from tests.plain.replaying import flat

STATEFUL = {
    "algorithm": "ppo",
    "rollout": {"save": True, "resample": 1},
    "update": {"schedule": "cosine", "warmup_steps": 3, "minibatches": 2, "epochs": 2},
    "objective.anchors.start": {"target": 0.01, "horizon": 10},
    "sampling.top_p": 0.9,
    "checkpoint.every": 2,
    "steps": 6,
}


class Noisy:
    """A reward that draws from the global generator, and runs `interruption` on one of its calls."""

    def __init__(self, interruption=None, at=None):
        self.calls, self.interruption, self.at = 0, interruption, at

    def __call__(self, completions, **_):
        self.calls += 1
        if self.at and self.calls >= self.at and self.interruption:
            self.interruption()
        return [score + random.random() for score in tiny.vowels(completions)]


def record(result):
    timeless = [{k: x for k, x in row.items() if "time/" not in k and "second" not in k} for row in result.metrics]
    return timeless, (result.out / "rollouts.jsonl").read_text(), flat(result.model).tolist()


def raising(error):
    return mock.Mock(side_effect=error)


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
@pytest.mark.parametrize(
    ("interruption", "error", "saved_step"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGTERM), KeyboardInterrupt, 4),
        (raising(OSError("the judge is down")), UserCodeError, 3),
        (raising(KeyboardInterrupt), KeyboardInterrupt, 2),
    ],
    ids=["signal", "reward raises", "killed"],
)
def test_an_interrupted_run_resumes_bit_for_bit(keys, tmp_path, lora, interruption, error, saved_step):
    changes = STATEFUL | {"model.lora": lora}
    whole = rollgrad.train(keys, rewards=[Noisy()], **changes, out=tmp_path / "whole")
    with pytest.raises(error):
        rollgrad.train(keys, rewards=[Noisy(interruption, at=4)], **changes)
    assert RunFolder(Path(keys["out"])).checkpoints.steps()[-1] == saved_step
    assert record(rollgrad.train(keys, rewards=[Noisy()], **changes)) == record(whole)
    assert RunFolder(Path(keys["out"])).checkpoints.steps() == [4, 6]


def test_more_steps_extend_a_finished_run_and_the_initial_anchor_is_still_step_zero(keys, tmp_path):
    changes = {"objective.anchors.start.coef": 0.1, "rollout.save": True, "tokenizer": tiny.tokenizer()}
    whole = rollgrad.train(keys, model=tiny.model("llama"), **changes, steps=4, out=tmp_path / "whole")
    model = tiny.model("llama")
    rollgrad.train(keys, model=model, **changes)
    assert record(rollgrad.train(keys, model=model, **changes, steps=4)) == record(whole)


def test_extending_a_run_keeps_the_evaluation_that_it_ended_with(keys):
    for steps in (2, 3):
        result = rollgrad.train(keys, steps=steps, **{"data.eval": keys["data"]})
    assert [row["step"] for row in result.evaluations] == [0, 2, 3]


def test_another_loaded_model_is_refused_and_keeps_its_weights(keys):
    rollgrad.train(keys, model=tiny.model("llama"), tokenizer=tiny.tokenizer())
    another = tiny.model("llama", seed=5)
    with pytest.raises(UserError, match=r"model\.name is not what the run"):
        rollgrad.train(keys, model=another, tokenizer=tiny.tokenizer())
    assert torch.equal(flat(another), flat(tiny.model("llama", seed=5)))


def test_a_run_from_before_a_key_existed_still_resumes(keys):
    file = rollgrad.train(keys).out / "config.yaml"
    file.write_text(file.read_text().replace("  warmup_steps: 0\n", ""))
    assert "warmup_steps" not in file.read_text()
    with pytest.raises(UserError, match="warmup_steps=0"):
        rollgrad.train(keys, steps=3, **{"update.warmup_steps": 1})
    assert len(rollgrad.train(keys, steps=3).metrics) == 3


def test_a_finished_run_is_left_as_it_is(keys, capsys):
    first = rollgrad.train(keys)
    again = rollgrad.train(keys)
    assert "has finished its 2 steps" in capsys.readouterr().out
    assert again.metrics == first.metrics
    assert torch.equal(flat(again.model), flat(first.model))


def test_extending_a_decaying_schedule_warns(keys, caplog):
    for steps in (2, 3):
        rollgrad.train(keys, steps=steps, **{"update.schedule": "linear"})
    assert "decayed over 2 steps and now decays over 3" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"update.lr": 1.0}, r"update\.lr=0\.003, and this one has 1\.0"),
        ({"objective.simko": {}}, r"objective\.simko"),
        ({"rewards": [lambda completions, **_: []]}, r"rewards\[0\]\.function"),
        ({"steps": 1}, "already at step 2"),
        ({"data": ["as", "many", "but", "other", "prompts"], "steps": 3}, r"data\.train is not what the run"),
    ],
)
def test_another_experiment_in_the_same_folder_is_refused_and_nothing_is_lost(keys, changes, message):
    out = rollgrad.train(keys).out
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    with pytest.raises(UserError, match=message):
        rollgrad.train(keys, **changes)
    assert before == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


def test_a_folder_with_someone_elses_files_is_not_written_over(keys, llama):
    Path(keys["out"], "model").mkdir(parents=True)
    with pytest.raises(UserError, match="would write over its model"):
        rollgrad.train(keys)


def test_a_finished_run_without_checkpoints_is_not_started_over(keys):
    rollgrad.train(keys, **{"checkpoint.every": None})
    with pytest.raises(UserError, match="no checkpoint to go on from"):
        rollgrad.train(keys, steps=3)


def test_two_runs_cannot_write_one_folder(keys):
    with RunFolder(Path(keys["out"])).locked(), pytest.raises(UserError, match="another run is writing"):
        rollgrad.train(keys)


@pytest.mark.parametrize("failing_write", [0, 1, 2])
def test_a_full_disk_at_any_write_of_a_save_leaves_the_last_checkpoint_good(keys, tmp_path, failing_write):
    keys |= {"checkpoint": {"every": 1, "keep": 1}, "rollout.save": True}
    rollgrad.train(keys)
    writes = []

    def filling(write):
        def wrapped(*arguments, **options):
            write(*arguments, **options)
            file = next(x for x in arguments if isinstance(x, Path))
            if "step-" in file.parent.name:
                writes.append(file)
                if len(writes) > failing_write:
                    os.truncate(file, 10)
                    raise OSError(errno.ENOSPC, "No space left on device")

        return wrapped

    with (
        mock.patch.object(checkpoints, "save_file", filling(checkpoints.save_file)),
        mock.patch.object(Path, "write_text", filling(Path.write_text)),
        pytest.raises(OSError, match="No space"),
    ):
        rollgrad.train(keys, steps=4)
    assert [path.name for path in Path(keys["out"], "checkpoints").iterdir()] == ["step-000002"]
    assert record(rollgrad.train(keys, steps=4)) == record(rollgrad.train(keys, steps=4, out=tmp_path / "whole"))


def test_a_damaged_or_newer_checkpoint_is_named(keys):
    folder = rollgrad.train(keys).out / "checkpoints" / "step-000002"
    state = json.loads((folder / "state.json").read_text())
    (folder / "weights-00000.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match="step-000002 is damaged"):
        rollgrad.train(keys, steps=3)
    (folder / "state.json").write_text(json.dumps(state | {"format": 99}))
    with pytest.raises(UserError, match="newer rollgrad"):
        rollgrad.train(keys, steps=3)


def test_a_key_that_is_newer_than_the_run_has_its_default_also_in_lists_and_optional_sections(keys):
    changes = {"model.lora": {"rank": 2}, "objective.terms": [lambda tokens: tokens.logprob]}
    file = rollgrad.train(keys, **changes, steps=1).out / "config.yaml"
    stored = yaml.safe_load(file.read_text())
    del stored["rewards"][0]["args"], stored["model"]["lora"]["alpha"], stored["objective"]["terms"][0]["coef"]
    del stored["objective"]["advantage"]
    file.write_text(yaml.safe_dump(stored))
    rollgrad.train(keys, **changes)
    assert json.loads(file.with_name("run.json").read_text())["changes"] == []


@pytest.mark.parametrize(
    "changes",
    [{"seed": 1}, {"algorithm": "ppo"}, {"model.lora": {}}, {"update.optimizer": "sgd"}, {"data.chat": True}],
    ids=str,
)
def test_a_key_that_says_what_is_learned_may_not_change_even_with_steps_left(keys, changes):
    folder, config = RunFolder(Path(keys["out"])), configure(keys, [])
    folder.path.mkdir()
    folder.begin(config, 0, [])
    folder.append_row("metrics.jsonl", {"step": 1})
    folder.check(config)
    with pytest.raises(UserError, match="another experiment"):
        folder.check(configure(keys, [parse_keywords(changes)]))


def test_the_start_of_a_run_is_stored_as_first_given_and_outlives_a_resume(keys):
    (out := Path(keys["out"])).mkdir()
    folder, before = RunFolder(out), datetime.now(UTC)
    started = folder.started()
    assert before <= started <= datetime.now(UTC) and not any(out.iterdir())
    folder.begin(configure(keys, []), 0, [])
    rollgrad.train(keys)
    assert RunFolder(out).started().isoformat() == started.isoformat()


def test_a_run_that_stored_no_start_takes_that_of_its_oldest_file_and_keeps_it(keys):
    out, then = rollgrad.train(keys, steps=1).out, datetime(2024, 7, 26, 12, tzinfo=UTC)
    (out / "run.json").write_text('{"format": 1, "finished": 1}')
    os.utime(out / "config.yaml", (then.timestamp(),) * 2)
    assert RunFolder(out).started() == then
    rollgrad.train(keys)
    assert RunFolder(out).started() == then


def test_a_cut_checkpoint_without_checksums_is_noticed_too(keys):
    folder = rollgrad.train(keys, **{"checkpoint.every": 1}).out / "checkpoints"
    for file in folder.glob("*/state.json"):
        record = json.loads(file.read_text())
        file.write_text(json.dumps({key: record[key] for key in ("step", "files", "numbers")} | {"format": 1}))
    os.truncate(folder / "step-000002" / "optimizer-00000.safetensors", 50_000)
    assert len(rollgrad.train(keys, steps=3).metrics) == 3
    assert (folder / "damaged-step-000002").is_dir()
