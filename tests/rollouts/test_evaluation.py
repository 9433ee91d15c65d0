import json

import numpy as np
import pytest

import rollgrad
from rollgrad import UserError
from rollgrad.config.schema import EvalConfig
from rollgrad.pass_at_k import pass_at_k
from rollgrad.records import Trajectory
from rollgrad.report import write_report
from rollgrad.rollouts.evaluation import Chunk, Tally, interval
from tests.plain import tiny
from tests.report.made_up import markup


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("prompts", [10, 100])
@pytest.mark.parametrize(("a", "b"), [(0.2, 2), (0.3, 0.3), (5, 5), (4, 0.3)])
@pytest.mark.parametrize("k", [1, 8])
def test_the_interval_holds_the_true_value_about_95_times_in_100(prompts, a, b, k):
    random = np.random.default_rng(0)
    truth = 1 - np.prod([(b + n) / (a + b + n) for n in range(k)])  # for chances that follow Beta(a, b)
    counts = random.binomial(8, random.beta(a, b, (1000, prompts)))
    bounds = np.array([interval([pass_at_k(8, count, k) for count in row]) for row in counts.tolist()])
    assert ((bounds[:, 0] <= truth) & (truth <= bounds[:, 1])).mean() > 0.9
    if prompts == 100 and k == 1:
        assert np.mean(bounds[:, 1] - bounds[:, 0]) == pytest.approx(3.92 * (counts.mean(1) / 8).std(), rel=0.15)


def test_no_success_at_all_still_leaves_room_for_some():
    assert interval([0.0] * 100) == pytest.approx((0, 0.037), abs=1e-3)  # Wilson's, for 0 in 100


def test_the_saved_samples_are_those_that_were_counted(keys, tmp_path):
    changes = {"data.eval": keys["data"], "eval": {"samples": 6, "k": [1, 3], "threshold": 1}}
    result = rollgrad.evaluate(keys, save=tmp_path / "new" / "samples.jsonl", **changes)
    samples = lines(tmp_path / "new" / "samples.jsonl")
    assert all(line["success"] == (tiny.vowels([line["completion"]])[0] > 1) for line in samples)
    counts = [sum(line["success"] for line in samples if line["row"] == row) for row in range(1, 6)]
    assert len(samples) == 30 and result["successes"] == [counts.count(count) for count in range(7)]
    assert result["ci_low/pass@1"] < result["pass@1"] == pytest.approx(sum(counts) / 30)
    assert result["pass@3"] < result["ci_high/pass@3"]
    right = {(line["row"], *line["completion"].split()) for line in samples if line["success"]}
    assert result["completion/distinct_right"] * 5 == len(right) == sum(line["distinct"] for line in samples)


def test_right_answers_are_distinct_by_their_replies_within_a_prompt():
    first = [("a cat", 1), (" a  cat\n", 1), ("<think>hm</think>a cat", 1), ("a dog", 0), ("a dog", 1), ("a cow", None)]
    groups = [first, [("a cat", 1)] * 6, [("a cat", 0)] * 6]
    samples = [
        Trajectory(group, (1,), (2,), reward, completion=text)
        for group, replies in enumerate(groups)
        for text, reward in replies
    ]
    (tally := Tally(EvalConfig(samples=6))).add(Chunk([None] * 3, samples, {}), is_scored=True)
    assert tally.result()["completion/distinct_right"] == (2 + 1 + 0) / 3


def test_the_evaluation_before_training_can_be_left_out(keys):
    result = rollgrad.train(keys, **{"data.eval": keys["data"], "eval.on_start": False})
    assert [row["step"] for row in result.evaluations] == [2]
    assert f"<dt>pass@1</dt> <dd><b>{result.evaluations[0]['pass@1']:.1%}</b>" in markup(write_report([result.out]))


def test_samples_are_not_saved_over_another_kind_of_file(keys, tmp_path):
    (tmp_path / "test.jsonl").write_text('{"prompt": "a"}')
    with pytest.raises(UserError, match="would be lost"):
        rollgrad.evaluate(keys, save=tmp_path / "test.jsonl", **{"data.eval": keys["data"]})


def test_evaluation_in_training_has_its_own_rewards_and_keeps_its_samples(keys):
    def held_out(completions, level):
        return level

    data = [{"prompt": "a", "level": -1}, {"prompt": "b", "level": 3}]
    result = rollgrad.train(keys, **{"data.eval": data, "eval": {"rewards": [held_out], "every": 1, "samples": 2}})
    assert [(row["pass@1"], row["reward/mean"]) for row in result.evaluations] == [(0.5, 1)] * 3
    assert "reward/vowels/mean" in result.metrics[0]
    files = sorted((result.out / "eval_samples").iterdir())
    assert [file.name for file in files] == [f"step-00000{step}.jsonl" for step in range(3)]
    assert [line["reward"] for line in lines(files[0])] == [-1, -1, 3, 3]


@pytest.mark.parametrize("cure", [{}, {"eval.rewards": ["length"]}, {"eval.threshold": 0.5}])
def test_a_sum_of_rewards_that_decides_success_is_warned_of(keys, cure, caplog):
    rollgrad.evaluate(keys, rewards=[*keys["rewards"], "length"], **{"data.eval": keys["data"]}, **cure)
    assert ("eval.threshold" in caplog.text) == (not cure)
