import os
import subprocess
import sys
from unittest import mock

import pytest

import rollgrad
from rollgrad import UserError
from rollgrad.config.data import DataConfig
from rollgrad.data import read_rows
from tests.environments.test_tools import TEMPLATES, byte_tokenizer
from tests.plain import tiny

SMALL = {"size": 300, "min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}


def rows_of(name, key="data.train", **options):
    rows = read_rows(name, DataConfig(train=name, options=options), key)
    return [rows[index] for index in range(len(rows))]


def test_a_task_takes_its_options_and_holds_its_test_questions_out():
    train, test = (rows_of("reasoning_gym:chain_sum", key, **SMALL) for key in ("data.train", "data.eval"))
    assert test == rows_of("reasoning-gym:chain_sum:test", **SMALL)
    assert all(-9 <= int(columns["answer"]) <= 18 for _, columns in train)
    assert 0 < len(train) < 300  # so few sums exist that some were drawn for both
    assert not {columns["question"] for _, columns in train} & {columns["question"] for _, columns in test}


def test_the_problems_do_not_depend_on_the_hash_seed(monkeypatch):
    """This task lists a set of letters. Otherwise ranks would have different prompts, and no run would resume."""
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    rows = rows_of("reasoning_gym:ransom_note", size=20)
    made = "reasoning_gym.create_dataset('ransom_note', size=20, seed=0)"
    code = f"import reasoning_gym; print(*(entry['question'] for entry in {made}))"
    plain = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "0"}, text=True)
    assert plain == " ".join(columns["question"] for _, columns in rows) + "\n"


def test_the_reward_is_the_tasks_own_for_the_tagged_answer():
    ((_, columns),) = rows_of("reasoning_gym:leg_counting", size=1)
    answer = columns["answer"]
    replies = [answer, f"<answer>0</answer> or <answer> {answer} </answer>", f"<think>1</think> {answer}", "none"]
    assert rollgrad.rewards.reasoning_gym(replies, [columns["gym"]] * 4) == [1, 1, 1, 0]


def test_a_task_trains_by_name(keys):
    model, tokenizer = (
        tiny.model("llama", vocab_size=259, max_position_embeddings=256),
        byte_tokenizer(TEMPLATES["json"]),
    )
    data = {"train": "reasoning_gym:chain_sum", "options": SMALL}
    result = rollgrad.train(keys, model=model, tokenizer=tokenizer, data=data, rewards=["reasoning_gym"], steps=1)
    assert result.metrics[0]["reward/unscored"] == 0


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("reasoning_gym:chain_sun", {}, "Did you mean chain_sum"),
        ("reasoning_gym:chain_sum:dev", {}, "train and test"),
        ("reasoning_gym:chain_sum", {"max_term": 2}, "Did you mean max_terms"),
        ("reasoning_gym:chain_sum", {"max_terms": 0}, "Check data.options"),
        ("reasoning_gym:chain_sum", {"size": "many"}, "whole number"),
        ("largest_number", {"size": 1}, "Remove them"),
    ],
)
def test_a_mistake_in_a_tasks_name_or_options_is_named(name, options, message):
    with pytest.raises(UserError, match=message):
        rows_of(name, **options)


def test_without_the_library_the_message_says_how_to_get_it():
    with mock.patch.dict(sys.modules, {"reasoning_gym.factory": None}), pytest.raises(UserError, match="pip install"):
        rows_of("reasoning_gym:chain_sum")
