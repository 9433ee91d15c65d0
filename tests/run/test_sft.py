"""`algorithm: sft`, from rows to the trained model."""

import json

import pytest
import torch
from typer.testing import CliRunner

import rollgrad
from rollgrad import UserError
from rollgrad.cli.commands import app
from tests.plain import tiny, tiny_vision
from tests.plain.reference import Reference, in_float64
from tests.plain.replaying import SGD, distance, flat
from tests.plain.run_folders import outcome, rows

MODEL = tiny.model("llama")
ROWS = [
    {"prompt": p, "completion": c} for p, c in [("a cat", " sat"), ("why", " not, then?"), ("no", "!"), ("so", " so")]
]
HELD_OUT = [{"prompt": "the dog", "completion": " ran off"}, {"prompt": "yes", "completion": "."}]


@pytest.fixture
def sft(keys):
    del keys["rewards"]
    return keys | {"algorithm": "sft", "data": {"train": ROWS, "eval": HELD_OUT}, "rollout": {"prompts": 4}}


def lines_of(data, steps=1):
    encode = tiny.tokenizer().encode
    return [
        {"step": step, "group": group, "prompt_ids": encode(row["prompt"]), "reward": None, "finish": "stop"}
        | {"completion_ids": [*encode(row["completion"], add_special_tokens=False), tiny.EOS]}
        for step in range(1, steps + 1)
        for group, row in enumerate(data)
    ]


@torch.no_grad()
def cross_entropy(model, data):
    """By transformers' own loss."""
    model, total, count = in_float64(model), 0.0, 0
    for line in lines_of(data):
        ids, tokens = torch.tensor([line["prompt_ids"] + line["completion_ids"]]), len(line["completion_ids"])
        labels = ids.clone().index_fill(1, torch.arange(len(line["prompt_ids"])), -100)
        total, count = total + tokens * float(model(input_ids=ids, labels=labels).loss), count + tokens
    return total / count


def test_the_update_and_both_losses_are_those_of_plain_cross_entropy_whatever_the_sampling_keys(sft, caplog):
    sampling = {"temperature": 0.5, "top_k": 2, "max_new_tokens": 2}
    result = rollgrad.train(sft, update=SGD | {"micro_batch_tokens": 12}, sampling=sampling, progress=False)
    reference = Reference(MODEL, {"objective": {"surrogate": "sft"}, "update": SGD}).train(lines_of(ROWS, 2))
    assert distance(MODEL, result.model, reference.model) < 1e-4
    assert result.metrics[0]["loss"] == pytest.approx(cross_entropy(MODEL, ROWS), rel=1e-5)
    expected = [cross_entropy(model, HELD_OUT) for model in (MODEL, result.model)]
    assert [row["loss"] for row in result.evaluations] == pytest.approx(expected, rel=1e-5)
    assert rollgrad.evaluate(sft)["loss"] == pytest.approx(expected[0], rel=1e-5)
    assert not [key for key in result.metrics[0] if key.startswith(("reward/", "mismatch/"))] and not caplog.messages


@pytest.mark.parametrize(
    "changes", [{}, {"model.lora": {}, "update.minibatches": 2, "objective.anchors.start.coef": 0.1}]
)
def test_it_resumes_bit_for_bit_in_the_middle_of_a_pass(sft, changes, tmp_path):
    sft |= changes | {"rollout.prompts": 3, "eval.every": 1, "rollout.save": True}
    rollgrad.train(sft, steps=1)
    assert outcome(rollgrad.train(sft, steps=4).out) == outcome(
        rollgrad.train(sft, steps=4, out=tmp_path / "whole").out
    )
    with pytest.raises(UserError, match=r"data\.train is not what the run"):
        rollgrad.train(sft, steps=5, data={"train": [row | {"completion": "x"} for row in ROWS]})


def test_passes_set_the_steps_and_each_pass_has_every_row_once(sft, caplog):
    sft |= {"rollout.prompts": 3, "rollout.save": True}
    result = rollgrad.train(sft, passes=2)
    drawn = [line["row"] for line in rows(result.out, "rollouts.jsonl")]
    assert len(result.metrics) == 3 and sorted(drawn[:4]) == sorted(drawn[4:8]) == [1, 2, 3, 4]
    assert len(rollgrad.train(sft, passes=2).metrics) == 3 and "Nothing was trained" in caplog.text
    assert len(rollgrad.train(sft, passes=3, update={"lr": 1e-3}).metrics) == 4
    assert len(rollgrad.train(sft | {"passes": 9}, steps=5, update={"lr": 1e-3}).metrics) == 5


def test_rewards_score_samples_of_held_out_prompts_which_then_need_no_demonstration(sft):
    held_out = {"shown": HELD_OUT, "asked": {"source": [{"prompt": "a"}], "rewards": [tiny.vowels]}}
    result = rollgrad.evaluate(sft, data={"eval": held_out})
    assert result["loss"] == result["source/shown/loss"] and result["pass@1"] == result["source/asked/pass@1"] > 0
    assert "source/shown/pass@1" not in result and "source/asked/loss" not in result
    with pytest.raises(UserError, match=r"data\.eval row 1: it has no demonstration"):
        rollgrad.evaluate(sft, data={"eval": ["a"]})


def test_overfitting_is_a_warning_whose_cure_keeps_the_best_step(sft, caplog):
    result = rollgrad.train(sft, steps=12, update={"lr": 0.02}, eval={"every": 2}, checkpoint={"best": "loss"})
    assert "The model is overfitting" in caplog.text and "checkpoint.best=loss" in caplog.text
    assert result.best_step == min(result.evaluations[1:], key=lambda row: row["loss"])["step"] < 12


def test_replies_to_images_are_trained_as_the_models_own_forward_has_them(tmp_path):
    folder = tiny_vision.save(tmp_path / "model", "qwen3_vl")
    data = [row | {"completion": "so"} for row in tiny_vision.rows()]
    keys = {"algorithm": "sft", "data": data, "rewards": [], "rollout": {"prompts": 4}, "update": SGD}
    with tiny_vision.trainer_on(folder, keys) as trainer:
        start, rollout = flat(trainer.model), trainer.collect()
        assert sorted(len(t.images.images) if t.images else 0 for t in rollout.trajectories) == [0, 1, 1, 2]
        trainer.update(trainer.score(rollout))
        assert not flat(trainer.model).equal(start)
    with tiny_vision.trainer_on(folder, {}) as trainer:
        assert {t.prompt_ids for t in trainer.collect().trajectories} == {t.prompt_ids for t in rollout.trajectories}


def test_check_shows_the_trained_tokens_and_passes_the_gradient(sft, tmp_path):
    del sft["update"]
    (file := tmp_path / "c.yaml").write_text(json.dumps(sft))
    shown = CliRunner().invoke(app, ["check", str(file)]).output
    assert (
        "a cat[[ sat</s>]]" in shown and "Each step takes 4 demonstrations" in shown and "try update.lr=1e-5" in shown
    )
    assert "Passed" in CliRunner().invoke(app, ["check", str(file), "--gradient"]).output
