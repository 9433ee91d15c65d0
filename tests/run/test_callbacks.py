"""Callbacks, early stopping and the best checkpoint."""

import json

import pytest
import torch
import transformers

import rollgrad
from rollgrad import UserError
from rollgrad.errors import UserCodeError
from rollgrad.sweep import run_sweep
from tests.plain import tiny
from tests.plain.run_folders import checkpoints, fail, outcome

SCORES = [0, 1, 5, 4, 5, 3, 9, 2, 1, 0, 0]  # held out, by step


def scripted(completions, trainer_state):
    return [SCORES[trainer_state.global_step]] * len(completions)


@pytest.fixture
def watched(keys):
    evaluation = {"every": 1, "samples": 1, "rewards": [scripted]}
    changes = {"eval": evaluation, "checkpoint": {"best": "reward/mean", "keep": 1}, "rollout": {"prompts": 1}}
    return keys | changes | {"data": {"train": keys["data"], "eval": ["a"]}, "steps": 10}


def test_a_callback_gets_the_keywords_that_it_names_after_every_step(watched):
    calls = []

    def named(metrics, evaluation, trainer):
        calls.append((metrics.pop("step"), evaluation and evaluation["reward/mean"], trainer.step))
        return 7  # only True ends a run

    async def all_of_them(note, **keywords):
        calls.append((note, sorted(keywords), keywords["metrics"]["step"]))

    callbacks = [named, {"function": all_of_them, "args": {"note": "x"}}]
    result = rollgrad.train(watched, steps=3, eval={"every": 2}, callbacks=callbacks)
    assert calls[::2] == [(1, None, 1), (2, 5, 2), (3, 4, 3)]
    assert calls[1::2] == [("x", ["evaluation", "metrics", "trainer"], step) for step in (1, 2, 3)]
    assert [row["step"] for row in result.metrics] == [1, 2, 3]


@pytest.mark.parametrize("every", [50, None])
def test_true_ends_the_run_as_finished_until_it_is_given_more_steps(watched, every, tmp_path, caplog):
    def stop(metrics):
        return torch.tensor(metrics["step"]) == 3

    watched |= {"checkpoint": {"every": every}, "eval.every": 2}
    stopped = rollgrad.train(watched, callbacks=[stop])
    assert outcome(stopped.out) == outcome(rollgrad.train(watched, steps=3, out=tmp_path / "short").out)
    assert len(rollgrad.train(watched, callbacks=[stop]).metrics) == 3 and "Nothing was trained" in caplog.text
    if every:
        assert "remove the callback that ended it" in caplog.text
        assert len(rollgrad.train(watched, steps=4).metrics) == 4


def stopper(kind, patience):
    if kind == "transformers":
        return transformers.EarlyStoppingCallback(patience)
    return {"function": "early_stopping", "args": {"patience": patience}}


@pytest.mark.parametrize("kind", ["built in", "transformers"])
@pytest.mark.parametrize(("patience", "last", "best"), [(3, 5, 2), (4, 10, 6)])
def test_early_stopping_keeps_the_best_and_stops_at_the_same_step_after_a_resume(watched, kind, patience, last, best):
    def breaks(metrics):
        return metrics["step"] == 4 and fail()

    with pytest.raises(UserCodeError, match=r"callbacks\[1\] \(breaks\) raised ConnectionError"):
        rollgrad.train(watched, callbacks=[stopper(kind, patience), breaks])
    assert checkpoints(watched["out"]) == [2, 4]
    result = rollgrad.train(watched, callbacks=[stopper(kind, patience)])
    assert (len(result.metrics), result.best_step, checkpoints(result.out)) == (last, best, [best, last])


def test_a_callback_whose_evaluation_failed_is_called_on_resume(watched):
    calls, failures = [], [fail]

    def flaky(completions, trainer_state):
        if trainer_state.global_step == 2 and failures:
            raise ConnectionError
        return scripted(completions, trainer_state)

    watched |= {"steps": 3, "eval.rewards": [flaky], "callbacks": lambda evaluation: calls.append(evaluation["step"])}
    with pytest.raises(UserCodeError):
        rollgrad.train(watched)
    failures.clear()
    rollgrad.train(watched)
    assert calls == [1, 2, 3]


def test_a_minus_sign_asks_for_the_lowest_and_a_start_that_was_better_is_said(watched, caplog):
    assert rollgrad.train(watched, steps=5, checkpoint={"best": "-reward/mean"}).best_step == 1
    assert "than the model had before training" in caplog.text


def test_the_best_is_chosen_among_evaluations_that_measure_the_same_and_no_earlier_best_is_lost(watched):
    rollgrad.train(watched, steps=3)
    result = rollgrad.train(watched, steps=5, eval={"rewards": [{"function": scripted, "weight": 0.1}]})
    assert (result.best_step, checkpoints(result.out)) == (4, [2, 4, 5])


def test_a_trainer_callback_gets_its_events_with_trls_names(watched, caplog):
    class Recorder(transformers.TrainerCallback):
        events = []  # noqa: RUF012

        def on_train_begin(self, args, state, control, **_):
            self.events.append(("begin", state.max_steps))

        def on_log(self, args, state, control, logs, model, **_):
            self.events.append((state.global_step, logs.get("eval_reward"), "rewards/vowels/mean" in logs))
            control.should_training_stop = logs.get("eval_reward") == 5

        def on_train_end(self, args, state, control, **_):
            self.events.append(("end", state.best_metric))

        def on_save(self, *_, **__): ...

    rollgrad.train(watched, callbacks=[Recorder])
    assert Recorder.events == [
        ("begin", 10),
        (1, None, True),
        (1, 1, False),
        (2, None, True),
        (2, 5, False),
        ("end", 5),
    ]
    assert "its on_save is never called" in caplog.text


def test_a_sweep_counts_runs_that_stopped_early_or_ran_by_passes_as_finished(keys, tmp_path, capsys):
    (tmp_path / "stop.py").write_text("def stop(metrics, trainer): return metrics['step'] == trainer.config.seed")
    (tmp_path / "p.jsonl").write_text('{"prompt": "a"}\n' * 3)
    changes = {"data": "p.jsonl", "rewards": "tests.plain.tiny:vowels", "callbacks": "stop.py:stop"}
    (tmp_path / "c.yaml").write_text(json.dumps(keys | changes))
    for _ in range(2):
        assert run_sweep(str(tmp_path / "c.yaml"), ["seed=0,1", "passes=3"]) == 0
    assert capsys.readouterr().out.count("has finished before") == 2
    assert [checkpoints(tmp_path / "run" / f"seed={seed}") for seed in (0, 1)] == [[3], [1]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"callbacks": lambda logs: None}, "missing a required argument: 'logs'.*metrics, evaluation, trainer"),
        ({"callbacks": "early_stop"}, "the built-in callback is early_stopping"),
        ({"callbacks": {"function": "early_stopping", "args": {"patiense": 2}}}, "Did you mean patience"),
        ({"callbacks": {"function": "early_stopping", "args": {"patience": 0}}}, "patience is 0"),
        ({"callbacks": "early_stopping", "eval.every": None}, "needs evaluations during the run"),
        ({"callbacks": "early_stopping", "checkpoint.best": None}, "needs a held-out metric"),
        ({"checkpoint.best": "eval_reward"}, "no metric 'eval_reward'. Did you mean reward/mean"),
        ({"checkpoint.best": "reward/maen"}, "Did you mean reward/mean"),
        ({"checkpoint.best": "pass@2"}, "Add 2 to eval.k"),
        ({"checkpoint.best": "source/maths/pass@1"}, "no held-out set called 'maths'"),
        ({"checkpoint.every": None}, "Give `every` a number"),
        ({"data.eval": None, "eval": None}, "the run has none"),
    ],
)
def test_a_mistake_shows_before_the_first_step(watched, changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        rollgrad.train(watched, **changes)
    assert not (tmp_path / "run" / "metrics.jsonl").exists()
    assert rollgrad.train(watched, steps=1, rewards=[tiny.vowels]).best_step == 1


def test_a_best_checkpoint_with_nothing_to_choose_from_is_warned_of(watched, caplog):
    for every in (None, 1):
        rollgrad.Trainer(watched, **{"eval.every": every}).close()
        assert caplog.text.count("has only the last step to choose from. Set eval.every") == 1
