"""Rewards and data that were written for TRL or verl run unchanged."""

import json
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import rollgrad
from rollgrad import UserError
from rollgrad.config import parse_keywords, resolve
from rollgrad.errors import UserCodeError
from rollgrad.preflight.dry_run import dry_run
from tests.plain import tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture
def verl(tmp_path):
    rows = [
        {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": word}],
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": letter},
            "extra_info": {"index": n, "answer": "a worked solution"},
        }
        for n, (word, letter) in enumerate([("cat", "c"), ("dog", "d"), ("eel", "e")])
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "train.parquet")
    return str(tmp_path / "train.parquet")


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("form", ["c", r"\boxed{c}"])
def test_check_tries_verls_answer_and_shows_it_boxed_if_a_reward_needs_that(keys, verl, form):
    def right(completions):
        return [chat[0]["content"] == form for chat in completions]

    shown = "".join(dry_run(resolve([parse_keywords(keys | {"data": verl, "rewards": [right]})]), 1))
    assert f"{form!r}: 1" in shown and ("boxed" in shown) == ("boxed" in form)


def test_columns_feeds_a_builtin_reward_from_a_field_of_verls_parquet(keys, verl):
    reward = {"function": "exact_match", "columns": {"answer": "reward_model.ground_truth"}}
    changes = {"sampling.max_new_tokens": 1, "rollout.group_size": 200}
    with rollgrad.Trainer(keys, data=verl, rewards=[reward], **changes) as trainer:
        trajectories = trainer.collect().trajectories
    assert [t.reward for t in trajectories] == [t.completion == t.prompt.removeprefix("<s>")[0] for t in trajectories]
    assert any(t.reward for t in trajectories)


@pytest.mark.parametrize(
    ("row", "path"),
    [
        ({"gold": 7, "answer": 0}, "gold"),
        ({"Reward Model": {"Ground Truth": 7}}, "reward_model.ground_truth"),
        ({"a.b": 7, "a": {"b": 0}}, "a.b"),
        ({"a": {"b.c": {"d": 7}}}, "a.b.c.d"),
        ({"info": '{"answer": 7}'}, "info.answer"),
        ({"answers": {"text": [0, 7]}}, "answers.text.1"),
        ({"completions": 7}, "completions"),
    ],
)
def test_columns_finds_a_field_however_the_row_holds_it(keys, row, path):
    reward = {"function": lambda answer: answer, "columns": {"answer": path}}
    with rollgrad.Trainer(keys, data=[{"prompt": "a"} | row, {"prompt": "b"}], rewards=[reward]) as trainer:
        assert {t.prompt: t.reward for t in trainer.collect().trajectories} == {"a": 7, "b": None}


def test_a_field_that_no_row_has_is_refused_before_training(keys, verl):
    reward = {"function": "exact_match", "columns": {"answer": "reward_model.groundtruth"}}
    with pytest.raises(UserError, match=r"no row of data\.train has\. Did you mean reward_model\.ground_truth\?"):
        rollgrad.Trainer(keys, data=verl, rewards=[reward])


def by_name(completions, trainer_state, log_metric=None, log_extra=None):
    for text in completions:
        log_metric("letters", torch.tensor(len(text)))
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    log_extra("shouted", [text.upper() for text in completions])
    return [len(text) for text in completions]


def by_kwargs(completions, **kwargs):
    return by_name(completions, kwargs["trainer_state"], kwargs.get("log_metric"), kwargs.get("log_extra"))


async def later(**kwargs):
    return by_kwargs(**kwargs)


@pytest.mark.parametrize("reward", [by_name, by_kwargs, later, {"function": by_kwargs, "timeout": 60, "workers": 2}])
def test_a_reward_gets_the_trainers_state_and_logs_metrics_and_columns(keys, reward):
    result = rollgrad.train(keys, data={"train": keys["data"], "eval": keys["data"]}, rewards=[reward], progress=False)
    assert [row["progress"] for row in result.metrics] == [0, 0.5]
    assert [row["progress"] for row in result.evaluations] == [0, 1]
    for row in (*result.metrics, *result.evaluations):
        assert row["letters"] == pytest.approx(row["reward/mean"])
    samples = lines(result.out / "samples.jsonl") + lines(result.out / "eval_samples/step-000002.jsonl")
    assert [sample["extra"] for sample in samples] == [{"shouted": sample["completion"].upper()} for sample in samples]


def test_a_logged_metric_cannot_replace_one_of_the_runs_and_is_averaged_over_resampling(keys):
    with rollgrad.Trainer(keys, **{"objective.anchors.start": {}, "sampling.top_p": 0.9}, algorithm="ppo") as trainer:
        own = list(trainer.update(trainer.score(trainer.collect())))
    calls = []

    def clashes(completions, log_metric):
        calls.append(len(completions))
        for name in (*own, f"call {len(calls)}"):
            log_metric(name, -7)
        log_metric("nothing", float("nan"))
        return tiny.vowels(completions) if len(calls) > 1 else [0] * len(completions)

    with rollgrad.Trainer(keys, rewards=[clashes], **{"rollout.resample": 2}) as trainer:
        metrics = trainer.update(trainer.score(trainer.collect()))
    logged = {name for name, value in metrics.items() if value == -7}
    assert logged >= {"call 1", "call 2", *(f"logged/{name}" for name in own)} and not logged & set(own)
    assert "nothing" not in metrics


def row_by_row(completions, **columns):
    return [dict(zip(columns, values, strict=True))["worth"] for values in zip(*columns.values(), strict=True)]


def passes_them_on(**columns):
    return (lambda prompts, completions, completion_ids, worth: worth)(**columns)


@pytest.mark.parametrize("reward", [row_by_row, passes_them_on])
def test_a_reward_that_takes_every_keyword_for_a_column_still_runs(keys, reward):
    with rollgrad.Trainer(keys, data=[{"prompt": "a", "worth": 3}], rewards=[reward]) as trainer:
        assert {t.reward for _ in range(2) for t in trainer.collect().trajectories} == {3}


def test_a_column_or_a_bound_value_with_the_name_of_a_trainers_argument_wins(keys):
    def reward(trainer_state, log_metric):
        return [value + log_metric for value in trainer_state]

    data = [{"prompt": "a", "trainer_state": 3}]
    with rollgrad.Trainer(keys, data=data, rewards=[partial(reward, log_metric=4)]) as trainer:
        assert {t.reward for t in trainer.collect().trajectories} == {7}


def test_a_type_error_of_the_rewards_own_still_stops_the_run(keys):
    with pytest.raises(UserCodeError, match="TypeError"):
        rollgrad.train(keys, rewards=[lambda completions, **_: completions + 1], progress=False)


@pytest.mark.parametrize(
    "source",
    [
        {"rewards": [lambda completions: [1e308 * (n % 2) for n in range(len(completions))]]},
        {"rewards": [{"function": lambda completions: [1e12] * len(completions), "weight": 1e6}]},
        {"environment": type("Rich", (), {"reset": lambda self: None, "step": lambda self, _: ("", -1e308, True)})},
    ],
)
def test_a_huge_reward_is_refused_at_a_stated_limit(keys, source):
    with pytest.raises(UserError, match=r"row \d.*1e\+15"):
        rollgrad.train(keys, **source, progress=False)


@pytest.mark.parametrize("scale", ["group", "none"])
def test_rewards_at_the_limit_train(keys, scale):
    rewards = [lambda completions: [1e15 * (-1) ** n for n in range(len(completions))]]
    with rollgrad.Trainer(keys, rewards=rewards, **{"objective.advantage.scale": scale}) as trainer:
        metrics = trainer.update(trainer.score(trainer.collect()))
    assert metrics["update/skipped"] == 0 and metrics["grad_norm"] > 0
