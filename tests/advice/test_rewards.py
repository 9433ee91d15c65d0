"""Each cure that a message about a reward or an environment names, followed."""

import threading

import pytest

import rollgrad
from rollgrad import UserError
from rollgrad.errors import UserCodeError
from rollgrad.usercode import workers
from tests.plain import tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

FILE = "LIMIT = 3\n\ndef score(completions):\n    return [1] * len(completions)\n"
NESTED = [{"prompt": "a", "reward_model": {"ground_truth": "b"}, "extra_info": {"answer": "first, ..."}}]


class Scorer:
    def __call__(self, completions):
        return [1] * len(completions)


class Game:
    def __init__(self, prize=1):
        self.prize, self.lock = prize, threading.Lock()

    def reset(self):
        pass

    def step(self, reply):
        return "", self.prize, True


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return float(solution_str == ground_truth)


def reward(function, **settings):
    return {"rewards": [{"function": function, **settings}]}


def constant(value, **settings):
    return reward(lambda completions: [value] * len(completions), **settings)


def game(**methods):
    return {"environment": type("Odd", (Game,), methods)}


def stepping(*result):
    return game(step=lambda self, reply: result)


def rows(**columns):
    return {"data": [{"prompt": "a", **columns}]}


# What provokes the message, the cure that it names, and the keys that follow that cure.
CURES = [
    (reward("lenght"), "Did you mean length", reward("length")),
    (reward("score"), "write file.py:function", reward("mine.py:score")),
    (reward("mine.py:"), "Write file.py:function or module:function", reward("tests.plain.tiny:vowels")),
    (reward("mine.py:scores"), "Did you mean score", reward("mine.py:score")),
    (reward("mine.py:LIMIT"), "Name a function", reward("mine.py:score")),
    (reward("sub/mine:score"), r"write sub/mine\.py:function", reward("sub/mine.py:score")),
    (reward(Scorer), "an instance that can be called", reward(Scorer())),
    (reward(max), "Wrap it in a function", reward(lambda completion_ids: list(map(max, completion_ids)))),
    (reward(lambda texts, /: texts), r"f\(completions, \*\*columns\)", reward(tiny.vowels)),
    (reward("regex"), r"Add args: \{pattern", reward("regex", args={"pattern": "a"})),
    (reward("length", args={"targte": 1}), "Did you mean target", reward("length", args={"target": 1})),
    (reward("mine.py:score", args={"x": 1}), "Remove it", reward("mine.py:score")),
    (
        reward("exact_match", columns={"answers": "gold"}) | rows(gold="b"),
        "Did you mean answer",
        reward("exact_match", columns={"answer": "gold"}),
    ),
    (
        reward("exact_match") | {"data": NESTED},
        r"Add columns: \{answer: reward_model\.ground_truth\}",
        reward("exact_match", columns={"answer": "reward_model.ground_truth"}),
    ),
    (reward(lambda worth: worth) | rows(gold=1), "rename the argument", reward(lambda gold: gold)),
    (
        reward(compute_score) | {"data": NESTED},
        r"as a verl reward does.* Wrap it in a function of \(completions, \*\*columns\)",
        reward(lambda completions, **columns: [compute_score("", text, text) for text in completions]),
    ),
    (
        reward("reasoning_gym"),
        "Set data.train=reasoning_gym:TASK",
        {"data": {"train": "reasoning_gym:chain_sum", "options": {"size": 3, "max_terms": 2, "max_digits": 1}}},
    ),
    (reward(lambda completions: 1.0), "a list with one number or None for each", constant(1.0)),
    (reward(lambda completions: [1]), "returned 1 value.*for each of the 2", constant(1)),
    (reward("first_number") | rows(answer="1/2"), "use the reward math", reward("math")),
    (
        reward("math") | rows(answer={"value": 2}),
        r"Add columns: \{answer: COLUMN\.FIELD\}",
        reward("math", columns={"answer": "answer.value"}),
    ),
    (constant("1"), "Return a number or None", constant(1)),
    (constant(1e16), "at most 1e\\+15", constant(1e15)),
    (constant(1e15, weight=2), "Scale them down", constant(1e15, weight=0.5)),
    (constant(1, timeout=60, workers=1) | rows(lock=threading.Lock()), "Keep only plain data", rows(lock="a")),
    ({"environment": {"function": Game(), "args": {"prize": 2}}}, "Remove them", {"environment": Game}),
    ({"environment": Game()}, "pass its class in its place", {"environment": Game}),
    (
        {"environment": lambda prize: Game(prize)},
        "Set its arguments in environment.args",
        {"environment": {"function": lambda prize: Game(prize), "args": {"prize": 2}}},
    ),
    (game(step=None), r"It needs reset\(prompt\) and step\(reply\)", game(reset=lambda self, prompt: None)),
    (game(reset=lambda self, word: word) | rows(text="b"), "Rename the argument or the column", rows(word="b")),
    (game(reset=lambda self: 3), "returns a prompt or None", game(reset=lambda self: "b")),
    (stepping("", 1), r"Return \(observation, reward, done\)", stepping("", 1, True)),
    (stepping("", True, 0.5), "and then True or False", stepping("", 0.5, True)),
    (stepping(None, 1, False), "Return a string", stepping("b", 1, False)),
]


@pytest.fixture
def rewards_of(keys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sub").mkdir()
    for name in ("mine.py", "sub/mine.py"):
        (tmp_path / name).write_text(FILE)

    def collect(changes):
        with rollgrad.Trainer(keys | {"rollout": {"prompts": 1, "group_size": 2}} | changes) as trainer:
            return [t.reward for t in trainer.collect().trajectories]

    return collect


@pytest.mark.parametrize(("fault", "advice", "cure"), CURES, ids=[advice for _, advice, _ in CURES])
def test_the_cure_for_an_error_works(rewards_of, fault, advice, cure):
    with pytest.raises((UserError, UserCodeError), match=advice):
        rewards_of(fault)
    assert None not in rewards_of(fault | cure)


def test_a_function_that_cannot_go_to_a_spawned_worker_can_from_a_file(rewards_of, monkeypatch):
    monkeypatch.setattr(workers, "START_METHOD", "spawn")
    with pytest.raises(UserError, match="Put it in a file"):
        rewards_of(constant(1, timeout=60, workers=1))
    assert rewards_of(reward("mine.py:score", timeout=60, workers=1)) == [1, 1]


def test_a_column_that_an_argument_hides_is_passed_on_under_another_name(rewards_of, caplog):
    rewards_of(rows(completions=5))
    assert "columns: {other_name: completions}" in caplog.text
    passed_on = reward(lambda other_name: other_name, columns={"other_name": "completions"})
    caplog.clear()
    assert rewards_of(rows(completions=5) | passed_on) == [5, 5]
    assert "Rewards do not get" not in caplog.text


def test_an_extra_column_is_logged_once_it_has_a_value_for_each_completion(keys, caplog):
    def extras(count):
        def logs(completions, log_extra):
            log_extra("note", ["x"] * count)
            return [1] * len(completions)

        with rollgrad.Trainer(keys, rewards=[logs]) as trainer:
            return [t.extra for t in trainer.collect().trajectories]

    assert extras(5) == [None] * 12 and "one value for each completion" in caplog.text
    assert extras(12) == [{"note": "x"}] * 12
