import json
import math
import random
from statistics import fmean, pstdev

import pytest
import torch

from rollgrad.config import Config
from rollgrad.monitoring.diagnostics import WINDOW, Diagnostics


def diagnostics(dtype=torch.float32, **sections):
    return Diagnostics(Config.model_validate({"model": {"name": "any"}, **sections}), dtype)


def sharpening(first, last, *, seed=0, steps=40, pace=7, scale=1, shift=0):
    """4 prompts x 8 a step. The share solved goes from `first` to `last`, as each prompt's outcome becomes certain."""
    rng = random.Random(seed)
    for step in range(1, steps + 1):
        left = math.exp(-(step - 1) / pace)
        solved, width = last + (first - last) * left, 0.05 + 3 * left
        chances = [rng.betavariate(width * solved, width * (1 - solved)) for _ in range(4)]
        groups = [[shift + scale * (rng.random() < chance) for _ in range(8)] for chance in chances]
        rewards = [reward for group in groups for reward in group]
        yield {
            "step": step,
            "reward/mean": fmean(rewards),
            "reward/std": pstdev(rewards),
            "reward/flat_groups": fmean(len(set(group)) == 1 for group in groups),
            "entropy": 0.02 + 2 * left,
        }


def steady(steps, **metrics):
    return [{"step": step} | metrics for step in range(1, steps + 1)]


def warnings(rules, rows):
    return "\n".join(warning for row in rows for warning in rules.new_warnings(row))


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (100, -300)])
@pytest.mark.parametrize("pace", [3, 7, 10])
def test_a_task_that_is_learned_has_not_collapsed_or_lost_its_signal_at_any_scale_of_reward(pace, scale, shift):
    notes = 0
    for seed in range(30):
        rules = diagnostics()
        text = warnings(rules, sharpening(0.2, 0.95, seed=seed, pace=pace, scale=scale, shift=shift))
        assert "collapsed" not in text and "no signal" not in text
        notes += rules.note() is not None
    assert notes >= 27


@pytest.mark.parametrize("last", [0.02, 0.2, 0.5])
def test_a_run_that_stalls_short_of_its_best_is_warned_once_of_collapse_and_of_flat_groups(last):
    for seed in range(10):
        rules = diagnostics()
        text = warnings(rules, sharpening(0.2, last, seed=seed, steps=80))
        assert text.count("entropy has collapsed") == text.count("most groups give no signal") == 1
        assert rules.note() is None


def test_a_run_that_loses_what_it_learned_is_warned():
    rules = diagnostics()
    assert warnings(rules, sharpening(0.2, 0.95)) == ""
    lost = steady(2 * WINDOW, **{"reward/mean": 0.3, "reward/std": 0, "reward/flat_groups": 1, "entropy": 0.01})
    assert "entropy has collapsed" in warnings(rules, lost)


def test_a_task_that_was_too_easy_from_the_start_gives_no_signal():
    rows = steady(WINDOW, **{"reward/mean": 0.98, "reward/std": 0.14, "reward/flat_groups": 0.9})
    assert warnings(diagnostics(), rows).startswith(f"Step {WINDOW}: most groups give no signal: 90%")


def test_a_few_noisy_steps_bring_no_warning():
    rows = steady(40, **{"reward/mean": 0.5, "reward/std": 0.5, "reward/flat_groups": 0.3, "entropy": 1.0})
    for row in rows[20:24]:
        row |= {"reward/flat_groups": 1.0, "entropy": 0.0}
    assert warnings(diagnostics(), rows) == ""


@pytest.mark.parametrize("sections", [{"objective": {"advantage": {"baseline": "gae"}}}, {"rollout": {"resample": 2}}])
def test_flat_groups_are_no_fault_where_they_are_not_what_is_trained_on(sections):
    assert "no signal" not in warnings(diagnostics(**sections), sharpening(0.2, 0.2, steps=80))


def test_steps_with_no_trained_token_are_not_a_collapse():
    rows = steady(3, entropy=1.0) + steady(30, **{"entropy": 0.0, "update/tokens": 0})
    assert "collapsed" not in warnings(diagnostics(), rows)


@pytest.mark.parametrize("stop", [2, 15, 30])
def test_a_resume_gives_the_same_warnings(stop):
    rows = list(sharpening(0.2, 0.3, steps=80))
    rows[1]["entropy"] = math.nan
    before, after = diagnostics(), diagnostics()
    early = [warning for row in rows[:stop] for warning in before.new_warnings(row)]
    after.state = json.loads(json.dumps(before.state, allow_nan=False))
    assert "\n".join([*early, warnings(after, rows[stop:])]).strip() == warnings(diagnostics(), rows) != ""


def test_the_state_of_an_older_checkpoint_is_accepted():
    rules = diagnostics()
    rules.state = {"reported": ["no_signal"], "rewards_varied": True}
    text = warnings(rules, sharpening(0.2, 0.2, steps=80))
    assert "collapsed" in text and "no signal" not in text


def test_any_metric_may_be_missing():
    rows = list(sharpening(0.2, 0.2, steps=30))
    for key in set(rows[0]) - {"step"}:
        warnings(diagnostics(), [row | {key: None} for row in rows])
    assert warnings(diagnostics(), steady(30)) == ""


@pytest.mark.parametrize(("dtype", "warned"), [(torch.float32, True), ("float32", True), (torch.bfloat16, False)])
def test_a_small_mismatch_is_a_fault_only_in_float32(dtype, warned):
    assert bool(warnings(diagnostics(dtype), steady(1, **{"mismatch/mean_abs": 0.03}))) == warned
