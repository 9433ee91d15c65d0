import json
from itertools import pairwise

import pytest

from rollgrad.report.samples import MAX_STEPS, choose_samples
from tests.report.made_up import write_lines


def line(step, tokens=3, **changes):
    texts = [f" {index}" for index in range(tokens)]
    return {"step": step, "prompt": "p", "reward": 1, "tokens": texts, "entropy": [0.5] * tokens, "forks": []} | changes


@pytest.mark.parametrize("budget", [10**9, 5000])
def test_the_choice_is_bounded_and_spread_from_the_first_step_to_the_last(budget, tmp_path):
    write_lines(tmp_path / "samples.jsonl", [line(step) for step in range(1, 1001) for _ in range(2)])
    chosen = choose_samples(tmp_path, budget)
    steps = [each["step"] for each in chosen]
    gaps = [b - a for a, b in pairwise(steps)]
    assert (steps[0], steps[-1]) == (1, 1000) and 10 < len(steps) <= MAX_STEPS and max(gaps) < 2 * min(gaps)
    assert sum(len(json.dumps(each, separators=(",", ":"))) for each in chosen) <= budget


def test_a_long_completion_loses_its_middle_and_keeps_its_forks_in_place(tmp_path):
    write_lines(tmp_path / "samples.jsonl", [line(1, 5000, forks=[2, 2500, 4999])])
    (sample,) = choose_samples(tmp_path, 0)[0]["samples"]
    assert [sample["tokens"][index] for index in sample["forks"]] == [" 2", " 4999"]
    assert len(sample["entropy"]) + sample["gap"]["tokens"] == sample["length"] == 5000


def test_odd_lines_are_shown_as_far_as_they_can_be(tmp_path):
    odd = [line(1, entropy=[1], forks=None, reward="high"), line(2, entropy=[None, float("nan"), 1]), {"step": 3}]
    write_lines(tmp_path / "samples.jsonl", odd)
    with (tmp_path / "samples.jsonl").open("a") as file:
        file.write('{"step": 4, "tokens": ["a", ')
    (first,), (second,) = (each["samples"] for each in choose_samples(tmp_path, 10**6))
    assert first["reward"] is None and "entropy" not in first
    assert second["entropy"] == [None, None, 1]


def test_without_samples_the_texts_of_the_rollouts_are_shown(tmp_path):
    rows = [{"group": 0, "step": step, "prompt": "p", "completion": f"c{step}", "finish": "length"} for step in (2, 1)]
    write_lines(tmp_path / "rollouts.jsonl", rows)
    first, _ = choose_samples(tmp_path, 10**6)
    assert first == {"step": 1, "samples": [{"prompt": "p", "reward": None, "cutOff": True, "text": "c1"}]}
