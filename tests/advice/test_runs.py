"""Each cure that a message about a run, its folder or its update names works when it is followed."""

import errno
import json
import math
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest

import rollgrad
from rollgrad import UserError
from rollgrad.errors import UserCodeError
from rollgrad.monitoring import diagnostics
from rollgrad.objective import needs
from rollgrad.storage.changes import Change
from rollgrad.storage.run_folder import RunFolder
from tests.plain import tiny
from tests.plain.run_folders import checkpoints, outcome, rows, zero_the_middle

# It has state that could keep an old setting in force: a rollout sampled ahead, and an adapted coefficient.
BEGUN = {
    "rollout.max_staleness": 1,
    "objective.anchors": {"fixed": {"coef": 0.1}, "adapted": {"target": 0.01}},
    "steps": 1,
}


@pytest.fixture(scope="module")
def begun(llama, tmp_path_factory):
    return rollgrad.train(tiny.run_keys(llama, tmp_path_factory.mktemp("begun") / "run"), **BEGUN).out


@pytest.fixture
def out(begun, keys):
    """A copy of a run that has finished one step."""
    return Path(shutil.copytree(begun, keys["out"]))


@pytest.mark.parametrize(
    ("changes", "holds"),
    [
        ({"sampling.max_new_tokens": 12}, lambda row: row["completion/mean_length"] > 8),
        ({"sampling.stop": list(tiny.LETTERS)}, lambda row: row["completion/mean_length"] < 2),
        ({"rollout.group_size": 5, "rollout.prompts": 2}, lambda row: row["completion/count"] == 10),
        ({"rollout.resample": 3, "rollout.max_staleness": 0}, lambda row: row["rollout/groups_kept"] == 3),
        ({"rewards": [{"function": tiny.vowels, "weight": 1e-3}]}, lambda row: 0 < row["reward/mean"] < 0.01),
        ({"objective.anchors.fixed.coef": 0.7}, lambda row: row["kl/fixed/coef"] == 0.7),
        ({"objective.anchors.adapted.coef": 0.7}, lambda row: row["kl/adapted/coef"] == 0.7),
        ({"objective.anchors": {}}, lambda row: "kl/fixed" not in row),
        (
            {"algorithm": "simko", "objective.entropy_bonus": 0.1, "objective.correction": {}, "update.epochs": 2},
            lambda row: "top_logprob/3" in row and row["loss/entropy"] < 0,
        ),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_key_that_is_advised_in_the_middle_of_a_run_takes_effect_on_resume(keys, out, caplog, changes, holds):
    first, second = rollgrad.train(keys, **BEGUN | {"steps": 2} | changes).metrics
    assert holds(second) and first["step"] == 1
    assert f"from step 1, and {next(iter(changes))}" in caplog.text


def test_another_dtype_takes_effect_on_resume(keys, out, begun, tmp_path, caplog):
    same = rollgrad.train(keys, **BEGUN | {"steps": 2}, out=shutil.copytree(begun, tmp_path / "same")).metrics[1]
    rounded = rollgrad.train(keys, **BEGUN | {"steps": 2, "model.dtype": "bfloat16"}).metrics[1]
    assert rounded["reward/mean"] == same["reward/mean"]  # the rollout had been sampled ahead
    assert 0 < abs(rounded["grad_norm"] / same["grad_norm"] - 1) < 0.1
    assert "from step 1, and model.dtype" in caplog.text


def test_every_key_that_a_diagnostic_names_may_change_on_resume():
    source = "".join(file.read_text() for file in Path(diagnostics.__file__).parent.glob("*.py"))
    named = set(re.findall(r"(?<=[ \"])(?:sampling|update|rollout|environment|objective)\.[a-z_.]*[a-z]", source))
    advised = {key for key in named if re.search(rf'"[^"\n]*(?<![{{.]){re.escape(key)}[^"\n]*"', source)}
    assert {"update.lr", "objective.anchors", "rollout.group_size"} <= advised
    advised.remove("update.schedule")  # only a custom loop outruns its steps, and it has no folder to resume
    assert [key for key in advised if Change(0, key, 0, 1).is_another_experiment] == []


def test_a_kl_penalty_added_on_resume_is_to_the_weights_of_step_zero(keys, tmp_path):
    anchor = {"objective.anchors.start": {"coef": 0.1, "estimator": "exact"}}
    rollgrad.train(keys, steps=1)
    added, whole = (rollgrad.train(keys, **anchor, out=out).metrics[1] for out in (keys["out"], tmp_path / "whole"))
    assert added["kl/start"] == pytest.approx(whole["kl/start"], rel=1e-2) and added["loss/kl/start"] > 0


def test_a_longer_limit_goes_on_with_the_prompts_dropped_that_no_longer_fit(keys):
    keys |= {"data": {"train": [*keys["data"], {"prompt": "c" * 115}]}}
    rollgrad.train(keys, steps=1)
    with pytest.raises(UserError, match=r"set data\.too_long=drop"):
        rollgrad.train(keys, **{"sampling.max_new_tokens": 16})
    assert len(rollgrad.train(keys, **{"sampling.max_new_tokens": 16, "data.too_long": "drop"}).metrics) == 2


def write(name, text):
    return lambda out: (out / name).write_text(text)


def damage_the_checkpoint(out):
    zero_the_middle(out / "checkpoints" / "step-000001" / "weights-00000.safetensors")


def unfinish(out):
    shutil.rmtree(out / "model")
    damage_the_checkpoint(out)


def as_a_file(out):
    shutil.rmtree(out)
    out.touch()


def as_a_sweep(out):
    run = out.rename(out.with_name("seed=0"))
    out.mkdir(), run.rename(out / run.name), (out / "summary.csv").touch()


def elsewhere(out, begun):
    return {"out": out.with_name("next")}


def fork(out, begun):
    return {"out": out.with_name("next"), "model.name": out / "model"}


@pytest.mark.parametrize(
    ("provoke", "changes", "advice", "cure"),
    [
        (None, {"seed": 1}, "set another out", elsewhere),
        (None, {"seed": 1}, "change seed back", lambda *_: {"seed": 0}),
        (None, {"update.lr": 0.1, "steps": 1}, "new value, raise steps", lambda *_: {"steps": 2}),
        (None, {"data": ["other"]}, "another experiment: set another out", elsewhere),
        (lambda out: (out / "run.json").unlink(), {}, "would write over its .* Set another out", elsewhere),
        (write("run.json", '{"format": 99, "finished": 1}'), {}, "Upgrade rollgrad, or set another out", elsewhere),
        (as_a_sweep, {}, "such as a new folder inside it", lambda out, _: {"out": out / "next"}),
        (as_a_file, {}, "is a file. Name a folder", elsewhere),
        (damage_the_checkpoint, {}, r"another out and model\.name=.*model", fork),
        (lambda out: shutil.rmtree(out / "checkpoints"), {}, r"another out and model\.name=.*model", fork),
        (unfinish, {}, "Move .*checkpoints away", lambda out, _: shutil.rmtree(out / "checkpoints")),
        (write("config.yaml", "\0"), {}, "copy it", lambda out, begun: shutil.copy(begun / "config.yaml", out)),
        (
            write("run.json", "{"),
            {},
            'write {"format": 1, "finished": 0} in that file',
            lambda out, _: write("run.json", json.dumps({"format": 1, "finished": 0}))(out),
        ),
        (
            lambda out: (out / "run.json").unlink(),
            {},
            'no run.json.* write {"format": 1, "finished": 0}',
            lambda out, _: write("run.json", json.dumps({"format": 1, "finished": 0}))(out),
        ),
        (write("metrics.jsonl", "}\n"), {}, "remove that line", lambda out, _: write("metrics.jsonl", "")(out)),
        (
            write("tensorboard", ""),
            {"log.tensorboard": True},
            "tensorboard=false",
            lambda *_: {"log.tensorboard": False},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_run_that_does_not_resume_does_once_the_advice_is_followed(keys, out, begun, provoke, changes, advice, cure):
    if "log.tensorboard" in changes:
        pytest.importorskip("tensorboard")
    if provoke:
        provoke(out)
    changes = BEGUN | {"steps": 2} | changes
    with pytest.raises(UserError, match=advice):
        rollgrad.train(keys, **changes)
    cured = cure(out, begun)
    assert rollgrad.train(keys, **changes | (cured if isinstance(cured, dict) else {})).metrics[-1]["step"] == 2


def test_a_run_goes_on_when_the_other_has_ended_or_with_more_steps(keys, out):
    with RunFolder(out).locked(), pytest.raises(UserError, match="Wait for it"):
        rollgrad.train(keys, **BEGUN | {"steps": 2})
    rollgrad.train(keys, **BEGUN | {"steps": 2})
    with pytest.raises(UserError, match=r"already at step 2\. Raise steps"):
        rollgrad.train(keys, **BEGUN)
    assert len(rollgrad.train(keys, **BEGUN | {"steps": 3}).metrics) == 3


def test_an_unfinished_run_gives_up_its_model_when_steps_is_that_of_its_checkpoint(keys, out, begun):
    shutil.rmtree(out / "model")
    rollgrad.train(keys, **BEGUN)
    assert outcome(out) == outcome(begun)


def test_weights_that_fit_no_more_resume_with_the_model_that_the_run_began_with(keys, tmp_path):
    keys["model"] |= {"name": tiny.save(tmp_path / "model", tiny.model("llama"))}
    rollgrad.train(keys, steps=1)
    tiny.save(tmp_path / "model", tiny.model("llama", hidden_size=16))
    with pytest.raises(UserError, match="Use the model that the run began with"):
        rollgrad.train(keys)
    tiny.save(tmp_path / "model", tiny.model("llama"))
    assert len(rollgrad.train(keys).metrics) == 2


def test_a_gradient_that_stays_not_finite_is_cured_by_smaller_rewards(keys):
    changes = {"objective.advantage.function": lambda outcomes: outcomes.reward**2, "steps": 3}
    with pytest.raises(UserError, match="scale the rewards down"):
        rollgrad.train(keys, rewards=[{"function": tiny.vowels, "weight": 1e14}], **changes)
    assert [row["update/skipped"] for row in rollgrad.train(keys, **changes).metrics] == [0, 0, 0]


def undefined_once_collapsed(tokens):
    return (tokens.entropy - 1).sqrt()


def test_weights_without_a_gradient_leave_an_older_checkpoint_to_go_back_to(keys):
    keys |= {"checkpoint": {"every": 1}, "steps": 6, "objective.terms": [undefined_once_collapsed]}
    rollgrad.train(keys, steps=1)
    for lr in (10, 1e-3):
        with pytest.raises(UserError, match=r"Lower update\.lr.*move the newest checkpoint away"):
            rollgrad.train(keys, **{"update.lr": lr})
    assert checkpoints(keys["out"]) == [1, 2]
    shutil.rmtree(Path(keys["out"], "checkpoints", "step-000002"))
    rollgrad.train(keys, **{"update.lr": 1e-3})
    assert [(row["lr"], row["update/skipped"]) for row in rows(keys["out"])] == [(3e-3, 0)] + [(1e-3, 0)] * 5
    changes = json.loads(Path(keys["out"], "run.json").read_text())["changes"]
    assert changes == [{"step": 1, "key": "update.lr", "before": 3e-3, "after": 1e-3}]


def second_likeliest(tokens):
    return tokens.top_logprobs[:, 1]


@pytest.mark.parametrize(
    ("key", "wrong", "advice", "right"),
    [
        ("terms", second_likeliest, "with @needs", needs(top_k=2)(lambda tokens: second_likeliest(tokens))),
        ("terms", lambda tokens: tokens.logprob.mean(), "leave the reduction", lambda tokens: tokens.logprob),
        ("advantage.function", lambda x: x.reward * math.inf, "Guard its divisions", lambda x: x.reward),
    ],
    ids=["needs", "shape", "not finite"],
)
def test_a_function_of_the_objective_works_once_it_is_mended(keys, key, wrong, advice, right):
    with pytest.raises((UserError, UserCodeError), match=advice):
        rollgrad.train(keys, steps=1, **{f"objective.{key}": wrong})
    assert rollgrad.train(keys, steps=1, **{f"objective.{key}": right}).metrics[0]["grad_norm"] > 0


@pytest.mark.parametrize("name", ["metrics.jsonl", "checkpoints/step-000001/weights-00000.safetensors"])
def test_a_run_resumes_once_its_files_may_be_read(keys, out, name):
    def guarded(path, *arguments, **more):  # root may read any file, whatever its mode
        if path == out / name:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return unguarded(path, *arguments, **more)

    unguarded = Path.open
    with mock.patch.object(Path, "open", guarded), pytest.raises(UserError, match=f"{name}.*Check its permissions"):
        rollgrad.train(keys, **BEGUN | {"steps": 2})
    assert checkpoints(out) == [1] and len(rollgrad.train(keys, **BEGUN | {"steps": 2}).metrics) == 2


def test_a_loop_of_ones_own_works_once_it_follows_the_messages(keys):
    with rollgrad.Trainer(keys) as trainer:
        with pytest.raises(UserError, match=r"trainer\.update\(trainer\.score\(rollout\)\)"):
            trainer.update(rollout := trainer.collect())
        assert trainer.update(trainer.score(rollout))["step"] == 1
        with pytest.raises(UserError, match=r"Set data\.eval and rewards"):
            trainer.evaluate()
    with rollgrad.Trainer(keys, **{"data.eval": ["so"]}) as trainer:
        assert trainer.evaluate()["prompts"] == 1
