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


def two_rewards(correct, bonus, seed, steps=60):
    """32 completions a step. Each reward is 0 or 1, with a chance that goes from its first value to its last."""
    rng = random.Random(seed)
    for step in range(1, steps + 1):
        draws = [
            [float(rng.random() < last + (first - last) * math.exp(-step / pace)) for _ in range(32)]
            for first, last, pace in (correct, bonus)
        ]
        totals = [sum(pair) for pair in zip(*draws, strict=True)]
        means = {"reward/correct/mean": fmean(draws[0]), "reward/bonus/mean": fmean(draws[1])}
        yield {"step": step, "reward/mean": fmean(totals), "reward/std": pstdev(totals), **means}


@pytest.mark.parametrize("bonus", [(0.2, 1, 3), (0.97, 0.97, 1), (1, 1, 1)])
def test_two_rewards_that_are_both_learned_are_seldom_taken_for_hacking(bonus):
    warned = [bool(warnings(diagnostics(), two_rewards((0.2, 0.95, 10), bonus, seed))) for seed in range(30)]
    assert sum(warned) <= 1


@pytest.mark.parametrize("correct", [(0.01, 0.01, 1), (0.1, 0.1, 1), (0.4, 0.4, 1), (0.3, 0, 10)])
def test_a_noisy_reward_that_a_bonus_leaves_behind_is_named_and_never_called_learned(correct):
    named = 0
    for seed in range(30):
        rules = diagnostics()
        rules.check_evaluation(0, {"pass@1": 0.2})
        named += "the reward correct" in warnings(rules, two_rewards(correct, (0.1, 1, 5), seed))
        rules.check_evaluation(60, {"pass@1": 1})
        assert (note := rules.note()) is None or note.kind != "learned"
    assert named >= 27


@pytest.mark.parametrize("level", [0.1, 0.3, 0.5])
def test_a_noisy_reward_that_was_left_behind_is_still_named_at_the_last_step(level):
    named = 0
    for seed in range(20):
        rules = diagnostics()
        *_, found = map(rules.check, two_rewards((level, level, 1), (0.1, 1, 5), seed))
        named += "correct" in [each.reward for each in found]
    assert named >= 17


def test_each_stuck_reward_is_named_once_also_across_a_resume():
    rows = steady(30, **{"reward/mean": 0.5, "reward/a/mean": 0, "reward/b/mean": 0, "reward/c/mean": 0.5})
    before, after = diagnostics(), diagnostics()
    text = warnings(before, rows[:5])
    after.state = json.loads(json.dumps(before.state, allow_nan=False))
    text += warnings(after, rows[5:])
    assert [line.partition(" never")[0] for line in text.splitlines()] == [f"Step 10: the reward {x}" for x in "ab"]


def test_a_reward_that_rose_before_an_older_checkpoint_is_not_said_to_lag():
    rules, rows = diagnostics(), list(two_rewards((0.1, 0.8, 2), (0.1, 1, 2), seed=0))
    warnings(rules, rows[:20])
    old = {"reward/mean": {key: rules.state["trend"]["reward/mean"][key] for key in ("first", "last")}}
    old |= {key: rules.state["trend"][key] for key in ("spread", "best")}
    rules.state = {"reported": [], "rewards_varied": True, "trend": old}
    assert warnings(rules, rows[20:]) == ""


def test_weights_go_with_rewards_by_position_where_their_names_cannot_be_told():
    rules = diagnostics(rewards=[{"function": "r.py:made", "weight": -1}, "r.py:other"])
    rows = steady(WINDOW, **{"reward/mean": 0.5, "reward/fine/mean": 0, "reward/right/mean": 0})
    assert [line.partition(" never")[0] for line in warnings(rules, rows).splitlines()] == ["Step 10: the reward right"]


@pytest.mark.parametrize(("threshold", "warned"), [(0, True), (0.5, False)])
def test_held_out_results_fall_only_if_they_are_measured_as_before_the_resume(threshold, warned):
    before, after = diagnostics(), diagnostics(eval={"threshold": threshold})
    assert not [*before.new_evaluation_warnings(0, {"pass@1": 0.8})]
    after.state = json.loads(json.dumps(before.state, allow_nan=False))
    found = [warning for step in (5, 6) for warning in after.new_evaluation_warnings(step, {"pass@1": 0.3})]
    assert len(found) == warned and all("from 80.0% at step 0 to 30.0% at step 5" in text for text in found)
