"""`algorithm: distill`, with teachers whose heads are padded to other sizes."""

import json

import pytest
import torch
from typer.testing import CliRunner

import rollgrad
from rollgrad import UserError
from rollgrad.cli.commands import app
from tests.plain import tiny
from tests.plain.pretend_cuda import pretend_cuda
from tests.plain.reference import Reference, entropy, forward, in_float64
from tests.plain.replaying import SGD, check_against_reference, distance, make_lines
from tests.plain.run_folders import outcome, rows

STUDENT = tiny.model("llama")


@pytest.fixture
def teacher(tmp_path):
    def save(size=tiny.VOCABULARY, family="qwen2", **changes):
        return tiny.save(tmp_path / f"{family}-{size}", tiny.model(family, seed=3, vocab_size=size, **changes))

    return save


def distilling(keys, teacher):
    sampled = {"data": {"train": keys["data"], "eval": keys["data"][:3]}, "rollout": {"prompts": 5}, "eval.samples": 2}
    return keys | sampled | {"algorithm": "distill", "rewards": [], "objective.anchors.teacher.model": teacher}


@pytest.mark.parametrize(
    ("size", "family"), [(40, "qwen2"), (48, "llama"), (48, "gemma4"), (37, "phi"), (37, "gemma2")]
)
def test_the_kl_is_over_the_ids_that_both_heads_have(teacher, size, family):
    changes = {"vocab_size_per_layer_input": size} if family == "gemma4" else {}
    anchor = {"model": teacher(size, family, **changes), "estimator": "exact", "coef": 1.0}
    lines = [line | {"reward": None} for line in make_lines(STUDENT) if max(line["completion_ids"]) < 37]
    keys = {
        "objective": {"anchors": {"teacher": anchor}},
        "update": SGD | {"epochs": 2},
        "sampling": {"temperature": 0.8},
    }
    check_against_reference(STUDENT, lines, keys)


def test_a_run_needs_no_reward_trains_on_groups_of_one_and_warns_of_nothing(keys, teacher, caplog):
    folder = teacher(48)
    result = rollgrad.train(distilling(keys, folder), update=SGD, progress=False, **{"rollout.save": True})
    lines = rows(result.out, "rollouts.jsonl")
    assert len(lines) == 2 * 5
    anchors = {"teacher": {"model": folder, "estimator": "exact", "coef": 1.0}}
    reference = Reference(STUDENT, {"objective": {"anchors": anchors}, "update": SGD}).train(lines)
    assert distance(STUDENT, result.model, reference.model) < 1e-4
    assert not [
        key for row in result.metrics + result.evaluations for key in row if key.startswith(("reward", "pass@"))
    ]
    assert not caplog.messages


@pytest.mark.parametrize("size", [37, 48])
def test_the_held_out_kl_is_that_of_the_students_own_samples_falls_and_resumes(keys, teacher, size, tmp_path):
    keys = distilling(keys, folder := teacher(size)) | {"steps": 8, "eval.every": 4}
    whole = rollgrad.train(keys, out=tmp_path / "whole", progress=False)
    assert whole.evaluations[-1]["kl/teacher"] < 0.8 * whole.evaluations[0]["kl/teacher"]
    rollgrad.train(keys, steps=4, progress=False)
    assert outcome(rollgrad.train(keys, progress=False).out) == outcome(whole.out)
    assert rollgrad.evaluate(keys)["kl/teacher"] == pytest.approx(whole.evaluations[0]["kl/teacher"], rel=1e-5)

    if size > tiny.VOCABULARY:
        seen = []

        def spy(prompts, completion_ids):
            pairs = zip(prompts, completion_ids, strict=True)
            seen.extend({"prompt_ids": tiny.tokenizer().encode(text), "completion_ids": ids} for text, ids in pairs)
            return [0.0] * len(prompts)

        got = rollgrad.evaluate(keys, **{"eval.rewards": [spy]})
        with torch.no_grad():
            p, q = (
                torch.cat([forward(model, line)[0][:, : tiny.VOCABULARY] for line in seen]).log_softmax(1)
                for model in (in_float64(STUDENT), in_float64(folder))
            )
        assert got["kl/teacher"] == pytest.approx(float((entropy(p, q) - entropy(p)).mean()), rel=1e-4)
        assert got["pass@1"] == 0


@pytest.mark.parametrize("size", [37, 48])
def test_a_padded_teacher_passes_the_gradient_check_and_runs_on_the_pretend_gpu(keys, teacher, size, tmp_path):
    keys = distilling(keys, teacher(size))
    (tmp_path / "c.yaml").write_text(json.dumps(keys))
    done = CliRunner().invoke(app, ["check", str(tmp_path / "c.yaml"), "--gradient"])
    assert done.exit_code == 0, done.output
    with pretend_cuda(), rollgrad.Trainer(keys, model={"device": "cuda"}, update={"offload": True}) as trainer:
        trainer.update(trainer.score(trainer.collect()))
        assert trainer.evaluate()["kl/teacher"] > 0


@pytest.mark.parametrize(
    ("size", "changes", "message", "cure"),
    [
        (40, {"objective.anchors.teacher": {}}, "needs a teacher", None),
        (30, {}, "its vocabulary has 30 ids", None),
        (48, {"objective.anchors.teacher.estimator": "k3"}, "or estimator=exact", {}),
        (37, {"objective.views.kl_policy": "sampled"}, "kl_policy=tempered", {"objective.views.kl_policy": "tempered"}),
        (40, {"rollout.group_size": 2, "rollout.resample": 1}, "by their rewards", {"rollout.group_size": 2}),
    ],
)
def test_what_cannot_be_distilled_is_refused(keys, teacher, size, changes, message, cure):
    keys = distilling(keys, teacher(size))
    wrong = {key: x for key, x in keys.items() if "teacher" not in key or "objective.anchors.teacher" not in changes}
    with pytest.raises(UserError, match=message):
        rollgrad.Trainer(wrong, **changes)
    if cure is not None:
        rollgrad.Trainer(keys, **cure).close()


def test_rewards_that_groups_of_one_cannot_train_on_are_warned_of(keys, teacher, caplog):
    for size in (1, 2):
        rollgrad.Trainer(distilling(keys, teacher(48)), rewards=[tiny.vowels], rollout={"group_size": size}).close()
        assert caplog.text.count("rewards are only logged") == 1
