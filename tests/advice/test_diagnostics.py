"""Each cure that a diagnostic or an error of the report names is followed, and works."""

import random
import time
from pathlib import Path

import pytest

import rollgrad
from rollgrad.errors import UserError
from rollgrad.monitoring.diagnostics import Diagnostics, diagnose
from rollgrad.recipes import configure
from rollgrad.report import write_report
from tests.plain import tiny
from tests.plain.reference import forward, in_float64
from tests.plain.replaying import line, make_lines, replay
from tests.plain.tiny import LETTERS, vowels
from tests.report.made_up import embedded, folder, markup, rising, scripted_run


def nothing(completions, **_):
    return [None] * len(completions)


def slow(completions, **_):
    time.sleep(1)
    return vowels(completions)


class SlowEnvironment:
    def reset(self, **_):
        return "why"

    def step(self, action):
        time.sleep(1)
        return "", len(action), True


def luck(completions, **_):
    return [random.random() for _ in completions]


def rare(completions, **_):
    return [float(random.random() < 0.05) for _ in completions]


def solved(completions, answer, **_):
    return [None if wanted is None else float(wanted in text) for text, wanted in zip(completions, answer, strict=True)]


def with_answer(answer):
    return {"data": [{"prompt": "why", "answer": answer}]}


def timed(seconds):
    return {"rewards": [{"function": slow, "timeout": seconds, "workers": 2}]}


TWO = {"rollout.prompts": 1, "rollout.group_size": 2, "steps": 1}
SHORT = {"sampling.max_new_tokens": 1}
COLLAPSING = {"rewards": [luck], "update.lr": 0.1, "steps": 20, **SHORT}
RARELY = {"rewards": [rare], "rollout.group_size": 2, "update.lr": 0, "steps": 20, **SHORT}
RUNNING_AWAY = RARELY | {"sampling.temperature": 0.1, "objective.entropy_bonus": 5, "update.lr": 3e-4, "steps": 30}
BESIDE_A_BONUS = {"rewards": [solved, vowels], "steps": 10, "sampling.max_new_tokens": 4}
STALE = {"rollout.max_staleness": 1, "update.lr": 0.1}
FILTERED = {"objective.views.loss": "raw", "sampling.top_k": 2}

# The warning, the keys that provoke it, its cure, and the keys that follow the cure.
CURES = [
    ("no completion has a reward", {"rewards": [nothing]}, "why the rewards return None", {"rewards": [vowels]}),
    ("no completion has a reward", timed(0.01) | TWO, "Raise its `timeout`", timed(60)),
    (
        "no completion has a reward",
        {"environment.function": SlowEnvironment, "environment.timeout": 0.01, **TWO},
        "Raise environment.timeout",
        {"environment.timeout": 60},
    ),
    ("never varies", {"sampling.temperature": 1e-4}, "raise sampling.temperature", {"sampling.temperature": 1}),
    ("never varies", {"rewards": [solved], **with_answer("7")}, "neither all solved nor", with_answer("e")),
    ("were cut off", SHORT, "Raise sampling.max_new_tokens", {"sampling.max_new_tokens": 60}),
    ("were cut off", SHORT, "sampling.stop", {"sampling.stop": list(LETTERS)}),
    (
        "dynamic sampling found",
        {"rewards": [rare], "rollout.resample": 1, **SHORT},
        "Raise rollout.resample",
        {"rollout.resample": 100},
    ),
    (
        "no trained token",
        {"objective.train_truncated": False, "sampling.top_k": 1, **SHORT},
        "objective.train_truncated=true",
        {"objective.train_truncated": True},
    ),
    ("disagree", FILTERED, "objective.views.loss=sampled", {"objective.views.loss": "sampled"}),
    ("disagree", STALE, "Lower rollout.max_staleness", {"rollout.max_staleness": 0}),
    ("disagree", STALE | {"update.lr": 1e-3}, "objective.correction={}", {"objective.correction": {}}),
    ("entropy has collapsed", COLLAPSING, "Lower update.lr", {"update.lr": 1e-3}),
    ("entropy has collapsed", COLLAPSING, "raise objective.entropy_bonus", {"objective.entropy_bonus": 5}),
    ("entropy has collapsed", COLLAPSING, "objective.anchors.start.coef", {"objective.anchors.start.coef": 5}),
    ("entropy has collapsed", COLLAPSING, "objective.simko={}", {"objective.simko": {}, "update.lr": 1e-3}),
    ("entropy has climbed", RUNNING_AWAY, "Lower objective.entropy_bonus", {"objective.entropy_bonus": 0}),
    ("give no signal", RARELY, "raise rollout.group_size", {"rollout.group_size": 48}),
    ("give no signal", RARELY, "rollout.resample=3", {"rollout.resample": 3}),
    ("solved never moved", BESIDE_A_BONUS | with_answer("7"), "use easier prompts", with_answer("e")),
    ("solved has given no score", BESIDE_A_BONUS | with_answer(None), "the columns that it reads", with_answer("e")),
]


def warnings_of(keys, changes, caplog, steps=None):
    caplog.clear()
    with rollgrad.Trainer(keys, **changes) as trainer:
        for _ in range(steps or trainer.config.steps):
            trainer.update(trainer.score(trainer.collect()))
    return [record.getMessage() for record in caplog.records]


@pytest.fixture(scope="module")
def provoked():
    """The warnings of each provocation, which several cures may share."""
    return {}


@pytest.mark.parametrize(("problem", "provoke", "cure", "follow"), CURES, ids=[row[2] for row in CURES])
def test_a_warnings_cure_ends_it_in_a_real_run(problem, provoke, cure, follow, provoked, keys, caplog):
    if id(provoke) not in provoked:
        provoked[id(provoke)] = warnings_of(keys, provoke, caplog)
    assert any(problem in text and cure in text for text in provoked[id(provoke)]), provoked[id(provoke)]
    assert not [text for text in warnings_of(keys, provoke | follow, caplog) if problem in text]


@pytest.mark.parametrize(
    ("cure", "follow"), [("Raise steps", {"steps": 3}), ("update.schedule=constant", {"update.schedule": "constant"})]
)
def test_a_loop_that_outruns_its_schedule(cure, follow, keys, caplog):
    decaying = {"update.schedule": "linear", **SHORT}
    assert any("decayed to 0" in text and cure in text for text in warnings_of(keys, decaying, caplog, steps=3))
    assert not any("decayed" in text for text in warnings_of(keys, decaying | follow, caplog, steps=3))


def test_a_sampler_of_low_precision_is_cured_by_the_full_one(keys, tmp_path, caplog):
    keys["model"]["name"] = tiny.save(tmp_path / "sensitive", tiny.model("llama", noise=0.6))
    found = warnings_of(keys, {"rollout.precision": "int8"}, caplog)
    assert any("disagree" in text and "Set rollout.precision=null" in text for text in found)
    assert not any("disagree" in text for text in warnings_of(keys, {"rollout.precision": None}, caplog))


def test_bfloat16_arithmetic_is_cured_by_float32(keys, caplog):
    (found,) = Diagnostics(configure(keys, []), "bfloat16").check({"step": 1, "mismatch/mean_abs": 0.2})
    assert "Set model.dtype=float32" in found.fix
    assert not any("disagree" in text for text in warnings_of(keys, {"model.dtype": "float32"}, caplog))


def test_a_run_that_replays_is_sent_to_the_run_that_samples(keys, tmp_path, caplog):
    def replayed(name, limit):
        changes = {"sampling.max_new_tokens": limit, "rollout.save": True, "out": tmp_path / name, "steps": 1}
        file = rollgrad.train(keys, progress=False, **changes).out / "rollouts.jsonl"
        return " ".join(warnings_of(keys, {"rollout.engine": "replay", "rollout.path": file, "steps": 1}, caplog))

    assert "in the run that writes it" in replayed("short", 1).partition("cut off")[2]
    assert "cut off" not in replayed("long", 60)


def test_a_note_that_asks_for_held_out_results_becomes_a_success_with_them(keys):
    def page(**changes):
        return markup(write_report([rollgrad.train(keys, progress=False, **changes).out]))

    held_out = [{"prompt": text} for text in ("a dog", "not why", "so there", "the cat ran", "hello", "no!") * 3]
    task = {"function": "regex", "args": {"pattern": "[aeiou]"}}
    keys |= {"data": {"train": keys["data"]}, "rewards": [task], "sampling": {"max_new_tokens": 1}, "steps": 24}
    keys |= {"update": {"lr": 0.01}, "rollout": {"prompts": 4, "group_size": 8}}
    assert "Set data.eval" in page()
    once = {"data.eval": held_out, "eval.on_start": False}
    assert "Next time set eval.on_start" in page(**once, out=keys["out"] + "-once")
    keys |= {"out": keys["out"] + "-held-out"}
    assert "The task has been learned" in page(**{"data.eval": held_out})


@pytest.mark.parametrize(
    ("cure", "before", "after"),
    [
        ("Raise eval.threshold", [(1, 2), (1, 9)], [(0.1, 2), (0.9, 9)]),
        ("more than eval.threshold", [(0, 2), (0, 9)], [(0.1, 2), (0.9, 9)]),
        ("train for fewer steps", [0.2, 0.9, 0.5], [0.2, 0.9]),
    ],
)
def test_the_report_reacts_to_held_out_results_that_follow_a_cure(cure, before, after, tmp_path):
    config = {"eval": {"rewards": ["r.py:marker"]}}
    runs = [scripted_run(tmp_path / str(n), 30, each, config, proxy=rising) for n, each in enumerate([before, after])]
    first, second = (markup(write_report([run])) for run in runs)
    assert cure in first and cure not in second and "The task has been learned" in second


def test_a_reward_whose_best_is_0_is_a_success_once_the_threshold_is_lowered(tmp_path):
    def page(threshold, *passed):
        held_out, config = list(zip(passed, (-0.8, -0.1), strict=True)), {"eval": {"threshold": threshold}}
        run = scripted_run(tmp_path / str(threshold), 30, held_out, config, correct=lambda done: rising(done) - 1)
        return markup(write_report([run]))

    before = page(0, 0, 0)
    assert "If 0 is the best reward, lower that" in before and "reward hacking" not in before
    assert "The task has been learned" in page(-0.5, 0.2, 0.9)


@pytest.mark.parametrize(
    ("cure", "data", "margin"),
    [("Evaluate on other prompts", "train.jsonl", 0.05), ("More prompts in data.eval", "test.jsonl", 0.3)],
)
def test_a_doubt_about_the_held_out_prompts_ends_with_other_or_more_of_them(cure, data, margin):
    def note(data, margin):
        config = configure({"model": "m", "data": {"train": "train.jsonl", "eval": data}}, [])
        steps = [{"step": n, "reward/mean": min(n / 15, 1), "reward/std": 0.4 * (n < 15)} for n in range(1, 31)]
        evaluations = [
            {"step": step, "pass@1": x, "ci_low/pass@1": x - margin, "ci_high/pass@1": x + margin}
            for step, x in ((0, 0.4), (30, 0.7))
        ]
        return diagnose(config, steps, evaluations, [])[-1].diagnostic

    assert cure in note(data, margin).fix and note("test.jsonl", 0.05).kind == "learned"


@pytest.mark.parametrize(
    ("reported", "cause"),
    [({}, "from before temperature"), ({"temperature": 0.5}, "from before top-k and top-p")],
)
def test_an_engine_agrees_once_it_reports_processed_log_probs(reported, cause, caplog):
    model, sampling = tiny.model("llama"), {"temperature": 0.5, "top_k": 12}
    lines = make_lines(model, sampling=sampling, noise=0)
    unprocessed = []
    for each in lines:
        logprobs = (forward(in_float64(model), each)[0] / reported.get("temperature", 1)).log_softmax(-1)
        ids = each["completion_ids"]
        unprocessed.append(each | {"sampler_logprobs": logprobs[range(len(ids)), ids].tolist()})
    replay(model, unprocessed, {"sampling": sampling})
    assert f"{cause}. Have it report processed ones" in caplog.text
    caplog.clear()
    replay(model, lines, {"sampling": sampling})
    assert "disagree" not in caplog.text


def test_a_step_trains_once_its_action_masks_keep_a_token(caplog):
    for mask in (0, 1):
        caplog.clear()
        replay(tiny.model("llama"), [line([7 + n], n, action_mask=[mask]) for n in (0, 1)], {})
        assert ("Check the action masks" in caplog.text) == (not mask)


def test_a_rollout_agrees_once_it_is_collected_after_the_last_update(keys, caplog):
    with rollgrad.Trainer(keys, **SHORT) as trainer:
        rollout = trainer.collect()
        trainer.model.model.norm.weight.data *= 2
        assert trainer.update(trainer.score(rollout))["mismatch/mean_abs"] > 1e-3
        assert "Collect it after the last update" in caplog.text
        assert trainer.update(trainer.score(trainer.collect()))["mismatch/mean_abs"] < 1e-5


@pytest.mark.parametrize(
    ("given", "out", "cure", "cured"),
    [
        ([], None, "Name a run's folder", (["run"], None)),
        (["nowhere"], None, "the `out` of its configuration", (["run"], None)),
        (["run/metrics.jsonl"], None, "Name its folder, run", (["run"], None)),
        (["empty"], None, "the `out` of a run or a sweep", (["."], None)),
        (["run"], "empty", "such as empty/report.html", (["run"], "empty/report.html")),
        (["run"], "run/page", "ends in .html", (["run"], "run/page.html")),
        (["run"], "notes", "Name another", (["run"], "other")),
        (["run"], "notes/page.html", "another --out", (["run"], "page.html")),
    ],
)
def test_the_cure_of_a_refused_report_gives_a_page(given, out, cure, cured, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder(Path("run")), Path("empty").mkdir(), Path("notes").write_text("mine")
    with pytest.raises(UserError, match=cure):
        write_report(given, out)
    assert embedded(write_report(*cured))["experiments"] == ["run"]


def test_a_report_without_samples_says_how_to_get_them(keys):
    pages = [
        write_report([rollgrad.train(keys, progress=False, out=f"{keys['out']}{n}", log={"samples": n}).out])
        for n in (0, 1)
    ]
    assert "log.samples says, so set it above 0" in markup(pages[0]) and embedded(pages[1])["samples"]
