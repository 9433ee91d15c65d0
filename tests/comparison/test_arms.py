"""Comparisons of made-up run folders, through the report."""

import json
import re

import numpy as np
import pytest

from rollgrad.comparison import paired_difference
from rollgrad.errors import UserError
from rollgrad.pass_at_k import pass_at_k
from rollgrad.report import write_report
from rollgrad.report.differences import find_differences
from rollgrad.report.runs import find_experiments, find_runs, read_run
from tests.report.made_up import folder, markup, write_lines

PROMPTS = 12
HARDNESS = np.linspace(0.05, 0.6, PROMPTS)


def made_run(path, seed, gain, *, samples=8, logged=2, first_row=1, **config):
    """Each prompt's successes. The even rows are in the set `a`, and every second success repeats the one before."""
    counts = np.random.default_rng([seed, int(100 * gain)]).binomial(samples, HARDNESS + gain).tolist()
    row = {"step": logged, "successes": [counts.count(count) for count in range(samples + 1)]}
    row |= {f"pass@{k}": np.mean([pass_at_k(samples, count, k) for count in counts]) for k in (1, 4)}
    row |= {"reward/mean": row["pass@1"], "source/a/pass@1": np.mean(counts[::2]) / samples}
    row["completion/distinct_right"] = np.mean([(count + 1) // 2 for count in counts])
    metrics = [{"step": step + 1, "reward/mean": row["pass@1"], "entropy": 1 + seed} for step in range(logged)]
    keys = {"model": {"name": "m"}, "data": {"train": "a.jsonl", "eval": "b.jsonl"}, "rewards": ["length"]}
    folder(path, metrics, keys | {"steps": 2, "seed": seed, "update": {"lr": gain + 0.1}} | config, eval=[row])
    (path / "eval_samples").mkdir()
    lines = (
        {"source": "ab"[place % 2], "row": first_row + place, "reward": float(n < count), "success": n < count}
        | {"distinct": n < count and n % 2 == 0}
        for place, count in enumerate(counts)
        for n in range(samples)
    )
    write_lines(path / "eval_samples" / f"step-{logged:06}.jsonl", lines)
    return counts


def arm(root, name, gain, seeds=(0, 1, 2), **changes):
    return np.array([made_run(root / f"{name}+seed={seed}", seed, gain, **changes) for seed in seeds])


def compared(root):
    runs = [read_run(name, path) for name, path in find_runs([root]).items()]
    (comparison,) = find_differences(find_experiments(runs), [root], None).arms.values()
    return comparison


def section(page):
    return re.sub("<[^>]*>", "", markup(page).partition('<section id="comparison">')[2].partition("</section>")[0])


def test_held_out_results_are_paired_by_prompt_and_seed(tmp_path):
    baseline, better = arm(tmp_path, "a", 0), arm(tmp_path, "b", 0.35)
    comparison = compared(tmp_path)
    assert [*comparison.differences] == ["pass@1", "pass@4", "distinct right", "pass@1 on a", "reward", "entropy"]
    for name, values in {
        "pass@1": lambda counts: counts / 8,
        "pass@4": np.vectorize(lambda count: pass_at_k(8, count, 4)),
        "distinct right": lambda counts: (counts + 1) // 2,
        "pass@1 on a": lambda counts: counts[:, ::2] / 8,
        "reward": lambda counts: counts.mean(1) / 8,
    }.items():
        expected = paired_difference(values(better), values(baseline))
        assert comparison.differences[name].interval == pytest.approx(expected.interval)
    assert comparison.summary.startswith("It is higher in pass@1, ") and not comparison.notes
    shown = section(write_report([tmp_path]))
    assert f"pass@1, points {100 * (better - baseline).mean() / 8:+.0f} (" in shown and "one interval in 20" in shown


def test_arms_that_differ_by_chance_are_said_to_be_indistinguishable(tmp_path):
    arm(tmp_path, "a", 0), arm(tmp_path, "b", 0.01)
    shown = section(write_report([tmp_path]))
    assert "These runs cannot tell it from the baseline." in shown and "one interval in 20" not in shown


def test_one_seed_tells_nothing_however_large_the_difference(tmp_path):
    arm(tmp_path, "a", 0, [0]), arm(tmp_path, "b", 0.39, [0])
    assert "One seed cannot tell" in compared(tmp_path).summary


def test_shared_seeds_are_paired_first_and_a_run_left_over_is_named(tmp_path):
    arm(tmp_path, "a", 0, [0, 1, 2, 3]), arm(tmp_path, "b", 0.2, [2, 3, 7])
    comparison = compared(tmp_path)
    assert comparison.differences["entropy"].mean == pytest.approx(7 / 3)  # 2 and 3 with themselves, and 7 with 0
    assert comparison.notes == ["Left out for want of a pair: 1 run(s) of the baseline."]


def test_an_unfinished_run_is_left_out_and_one_that_a_callback_ended_is_not(tmp_path):
    arm(tmp_path, "a", 0), arm(tmp_path, "b", 0.2, [0, 1]), arm(tmp_path, "b", 0.2, [2], logged=1)
    assert compared(tmp_path).differences["pass@1"].seeds == 2
    assert "1 run(s) have not finished" in section(write_report([tmp_path]))
    (tmp_path / "b+seed=2" / "run.json").write_text(json.dumps({"finished": 1}))
    assert compared(tmp_path).differences["pass@1"].seeds == 3


@pytest.mark.parametrize(
    ("changes", "gone", "note"),
    [
        ({"eval": {"threshold": 0.5}}, "pass@1", "threshold"),
        ({"data": {"train": "a.jsonl", "eval": "other.jsonl"}}, "pass@1", "held-out prompts"),
        ({"first_row": 2}, "pass@1", "held-out prompts"),
        ({"samples": 16}, "distinct right", "eval.samples"),
        ({"rewards": ["math"], "eval": {"rewards": ["length"]}}, "reward", "other rewards"),
    ],
)
def test_what_is_measured_differently_is_not_compared(changes, gone, note, tmp_path):
    arm(tmp_path, "a", 0), arm(tmp_path, "b", 0.2, **changes)
    comparison = compared(tmp_path)
    assert gone not in comparison.differences and "entropy" in comparison.differences
    assert len(comparison.notes) == 1 and note in comparison.notes[0]


@pytest.mark.parametrize(
    "damage",
    [lambda _: "", lambda text: text[:-9], lambda text: "[1]\n" + text, lambda text: text.replace("true", "false")],
)
def test_without_samples_that_match_the_log_the_interval_is_over_seeds_and_says_so(damage, tmp_path):
    baseline, better = arm(tmp_path, "a", 0), arm(tmp_path, "b", 0.2)
    file = tmp_path / "b+seed=1" / "eval_samples" / "step-000002.jsonl"
    file.write_text(damage(file.read_text()))
    comparison, expected = compared(tmp_path), paired_difference(better.mean(1) / 8, baseline.mean(1) / 8)
    assert comparison.differences["pass@1"].interval == pytest.approx(expected.interval)
    assert "these prompts only" in comparison.notes[0]


def test_the_baseline_is_the_first_unless_another_is_named(tmp_path):
    arm(tmp_path, "a", 0), arm(tmp_path, "b<i>", 0.35)
    assert "The baseline is a." in section(write_report([tmp_path]))
    for name in ("b<i>", "b<i>+seed=1", tmp_path / "b<i>+seed=2"):
        shown = section(write_report([tmp_path], baseline=name))
        assert "The baseline is b&lt;i&gt;." in shown and "It is lower in pass@1" in shown
    with pytest.raises(UserError, match="one of: a, b<i>"):
        write_report([tmp_path], baseline="c")
