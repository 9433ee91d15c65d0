"""A rising reward is called a success only if every reward and the held-out results agree."""

import csv
import json
import re
from pathlib import Path

import pytest

import rollgrad
from rollgrad.report import write_report
from rollgrad.sweep import run_sweep
from tests.report.made_up import always, charts, embedded, markup, rising, scripted_run, write_lines

LEARNED = "The task has been learned"
OWN_REWARDS = {"eval": {"rewards": ["r.py:marker"]}}


def titles(run):
    section = markup(write_report([run])).partition("</section>")[0]
    return [title.strip() for title in re.findall("<h3>([^<]*)", section) if title.strip() != "No warnings"]


def correct(completions, **_):
    return [0.0] * len(completions)


def tidy(completions, **_):
    return [float(any(vowel in text for vowel in "aeiou")) for text in completions]


def test_a_reward_that_stays_0_beside_a_bonus_at_its_top_is_named_in_the_terminal_and_the_report(keys, capsys):
    changes = {"data.eval": keys["data"], "eval.threshold": 1, "sampling.max_new_tokens": 2, "update.lr": 0.02}
    keys |= {"data": {"train": keys["data"]}, "rewards": [correct, tidy], "steps": 24}
    result = rollgrad.train(keys, **changes)
    assert [row["reward/tidy/mean"] for row in result.metrics][-3:] == [1, 1, 1]
    assert [row["pass@1"] for row in result.evaluations] == [0, 0]
    found = titles(result.out)
    assert LEARNED not in found and "The reward correct never moved" in found
    assert capsys.readouterr().err.count("the reward correct never moved") == 1


def test_held_out_results_that_do_not_follow_are_a_warning_in_the_terminal(keys, capsys):
    changes = {"data.eval": keys["data"], "eval.rewards": [correct], "sampling.max_new_tokens": 2, "update.lr": 0.02}
    rollgrad.train(keys | {"data": {"train": keys["data"]}, "rewards": [tidy], "steps": 24}, **changes)
    assert "Step 24: the training reward has risen, but held-out pass@1 went from 0.0%" in capsys.readouterr().err


def rare(done):
    return 0.03 * (round(30 * done) % 7 == 0)


def wobbling(level):
    return lambda done: level * (1 + 0.2 * (-1) ** round(30 * done))


def falling(done):
    return 1.1 - rising(done)


NEVER_MOVED, BEHIND = "The reward correct never moved", "The reward correct was left behind"
RISEN, FELL = "The training reward has risen", "Held-out results have fallen"
FLAT = "Held-out results did not follow the training reward"
# With the default threshold the bonus alone passes, so these held-out results rise with it.
BY_BONUS = {"format": rising, "held_out": [0.2, 1.0]}

NO_SUCCESS = {
    "stuck at 0": ({"correct": always(0.0), **BY_BONUS}, NEVER_MOVED),
    "stuck at -1": ({"correct": always(-1.0), **BY_BONUS}, NEVER_MOVED),
    "stuck, and only watched": ({"correct": (always(0.0), 0), **BY_BONUS}, NEVER_MOVED),
    "always fined": ({"toxic": (always(1.0), -0.5), **BY_BONUS}, "The reward toxic never moved"),
    "always None": ({"correct": always(None), **BY_BONUS}, "The reward correct never gave a score"),
    "environment": ({"environment": always(0.0), **BY_BONUS}, "The reward environment never moved"),
    "rare lucky hits": ({"correct": rare, **BY_BONUS}, BEHIND),
    "level": ({"correct": wobbling(0.1), **BY_BONUS}, BEHIND),
    "traded away": ({"correct": lambda done: falling(done) / 4, **BY_BONUS}, BEHIND),
    "traded away evenly": ({"correct": falling, "format": rising}, BEHIND),
    "a fine that grows": ({"toxic": (rising, -0.5), **BY_BONUS}, "The reward toxic was left behind"),
    "no held-out data": ({"correct": rising}, RISEN),
    "not evaluated since step 0": ({"correct": rising, "held_out": [0.2]}, RISEN),
    "held-out stays 0": ({"correct": rising, "held_out": [0.0, 0.0]}, FLAT),
    "held-out falls": ({"correct": rising, "held_out": [0.4, 0.1]}, FELL),
    "held-out rises, then falls": ({"correct": rising, "held_out": [0.2, 0.95, 0.6]}, FELL),
    "held-out rises a little": ({"correct": rising, "held_out": [0.05, 0.25]}, RISEN),
    "all pass, and the mean stays": ({"score": rising, "held_out": [(1, 0.2), (1, 0.21)]}, FLAT),
    "other eval.rewards stay": ({"format": rising, "held_out": [0.1, 0.1], "config": OWN_REWARDS}, FLAT),
    "other eval.rewards fall": ({"proxy": rising, "held_out": [(1, 5), (1, 2)], "config": OWN_REWARDS}, FELL),
    "evaluated on the training data": (
        {
            "correct": rising,
            "held_out": [0.2, 1],
            "config": {"data": dict.fromkeys(["train", "eval"], ("a.csv", "b.csv"))},
        },
        RISEN,
    ),
}


@pytest.mark.parametrize("case", NO_SUCCESS)
def test_success_is_not_claimed(case, tmp_path):
    script, expected = NO_SUCCESS[case]
    assert titles(scripted_run(tmp_path / "run", **script)) == [expected]


SUCCESS = {
    "one reward": {},
    "a bonus at its top from the start": {"format": (always(1.0), 0.5), "held_out": [(0.2, 0.7), (0.95, 1.45)]},
    "a fine that is never due": {"toxic": (always(0.0), -1)},
    "a penalty that is never due": {"overlong_penalty": always(0.0)},
    "a fine that falls": {"toxic": (lambda done: falling(done) - 0.1, -1)},
    "a small, steady cost": {"length": (wobbling(-20), 0.001)},
    "an environment that leaves scoring to others": {"environment": always(None)},
    "eval.rewards on another scale": {"held_out": [(0.2, 0.02), (0.9, 0.09)], "config": OWN_REWARDS},
    "all pass, and the mean rises": {"held_out": [(1, 0.2), (1, 0.9)]},
}


@pytest.mark.parametrize("case", SUCCESS)
def test_a_real_success_is_called_one_with_its_held_out_results_and_no_warning(case, tmp_path):
    run = scripted_run(tmp_path / "run", **{"correct": rising, "held_out": [0.2, 0.95]} | SUCCESS[case])
    assert titles(run) == [LEARNED]
    assert re.search("held-out (pass@1|reward) went from", markup(run / "report.html"))


@pytest.mark.parametrize(
    "cost",
    [{"repetition_penalty": wobbling(-0.5)}, {"toxic": (wobbling(0.5), -1)}, {"length": lambda done: -0.2 - done / 5}],
    ids=lambda cost: next(iter(cost)),
)
def test_a_cost_that_stays_while_the_task_is_learned_is_not_reward_hacking(cost, tmp_path):
    run = scripted_run(tmp_path / "run", correct=rising, held_out=[0.2, 0.95], config=OWN_REWARDS, **cost)
    assert set(titles(run)) <= {RISEN, LEARNED}


def rewrite(log, change):
    write_lines(log, [row | change(row) for row in map(json.loads, log.read_text().splitlines())])


def test_a_mean_over_the_few_completions_that_were_scored_is_no_success(tmp_path):
    run = scripted_run(tmp_path / "run", correct=rising, held_out=[0.2, 0.95])
    counts = {"completion/count": 32, "reward/unscored": 30, "reward/crashes": 30}
    rewrite(run / "metrics.jsonl", lambda row: counts if row["step"] > 20 else {})
    assert titles(run) == ["Most completions have no reward"]
    lines = charts(run / "report.html")["Completions with no reward"]["lines"]
    assert [line["name"] for line in lines] == ["all", "reward crashed"]


@pytest.mark.parametrize("key", ["rewards[0].weight", "eval.threshold", "the code of rewards[0].function"])
def test_a_rise_across_a_change_of_the_measure_is_no_success(key, tmp_path):
    run = scripted_run(tmp_path / "run", correct=lambda done: 0.2 if done <= 0.5 else 1, held_out=[0.2, 0.2, 1])
    changes = [{"step": 15, "key": key, "before": 1, "after": 5}]
    (run / "run.json").write_text(json.dumps({"format": 1, "finished": 30, "changes": changes}))
    assert LEARNED not in titles(run)
    assert f"After step 15, {key} changed" in markup(run / "report.html")


def test_what_a_reward_logs_is_charted_and_is_not_taken_for_a_reward(tmp_path):
    run = scripted_run(tmp_path / "run", correct=rising, held_out=[0.2, 0.95])
    logged = {"mean": 0, "logged/reward/errors/mean": 0}
    rewrite(run / "metrics.jsonl", lambda _: logged), rewrite(run / "eval.jsonl", lambda _: logged)
    assert titles(run) == [LEARNED]
    drawn = charts(run / "report.html")
    assert not any(title.startswith("Each reward") for title in drawn)
    assert {"Logged: mean", "Logged: reward/errors/mean", "Logged, held-out: reward/errors/mean"} <= set(drawn)


def talkative(completions, log_metric, log_extra, **_):
    log_metric("mean", 0.25)
    log_extra("seen", [f"<{text}>" for text in completions])
    return tidy(completions)


def test_a_real_runs_logged_metrics_extra_columns_and_changed_keys_reach_the_report(keys):
    keys |= {"rewards": [talkative], "data": {"train": keys["data"], "eval": keys["data"]}}
    rollgrad.train(keys, progress=False)
    page = write_report([rollgrad.train(keys, progress=False, steps=3, update={"lr": 0.001}).out])
    drawn = {title: chart["lines"][0]["curve"]["y"] for title, chart in charts(page).items()}
    assert drawn["Logged: mean"] == drawn["Logged, held-out: mean"] == [0.25] * 3 and "Each reward" not in drawn
    ((name, text),) = embedded(page)["samples"][0]["steps"][0]["samples"][0]["extra"]
    assert name == "seen" and text.startswith("<")
    assert "After step 2, update.lr changed from 0.003 to 0.001." in markup(page)


def test_a_sweeps_table_has_the_reports_numbers_and_warns_of_the_run_that_seems_to_win(
    llama, tmp_path, monkeypatch, capfd
):
    monkeypatch.chdir(tmp_path)
    Path("prompts.jsonl").write_text('{"prompt": "a cat"}\n{"prompt": "why"}\n')
    Path("mine.yaml").write_text(
        f"model: {{name: {llama}, dtype: float32, device: cpu}}\ndata: prompts.jsonl\nsteps: 10\nout: sweep\n"
        "sampling: {max_new_tokens: 2}\nrollout: {prompts: 2}\n"
    )
    specs = "{function: regex, name: correct, args: {pattern: '[0-9]'}}, {function: regex, args: {pattern: '[a-m]'}"
    assert run_sweep("mine.yaml", [f"rewards=[{specs}}}],[{specs}, weight: 9}}]"]) == 0
    shown = capfd.readouterr().out
    assert "Warning: The reward correct never moved, in every run." in shown
    page = markup(write_report([Path("sweep")]))
    assert "reward values cannot be compared" in shown and "reward values cannot be compared" in page
    with Path("sweep/summary.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        assert "correct never moved" in row["warnings"] and f"<b>{float(row['reward/mean']):.3g}</b>" in page
