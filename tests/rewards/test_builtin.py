import json
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pytest

from rollgrad import rewards
from rollgrad.config.data import RewardConfig
from rollgrad.errors import UserError
from rollgrad.records import Prompt

SOLUTIONS = Path(__file__).parents[3] / "shared/data/gsm8k/example_model_solutions.jsonl"


def score(function, text, answer=None, **args):
    """The same value must come for a string and for a chat."""
    completions = [text, [{"role": "assistant", "content": text}]]
    plain, chat = function(prompts=["Q"] * 2, completions=completions, answer=[answer] * 2, other=[0, 0], **args)
    assert plain == chat
    return plain


@pytest.mark.parametrize(
    ("text", "answer", "value"),
    [
        ("She makes $18.", "9 * 2 = <<9*2=18>>18 in 7 days\n#### 18", 1),
        ("She makes $7.", "9 * 2 = <<9*2=18>>18 in 7 days\n#### 18", 0),
        ("First $x = 3$, so\n#### 1,200", "#### 1200", 1),
        ("It is 18", "From $2 + $3 = 5 we get 18.\nA: 18", 1),
        ("1200", "#### 1,200", 1),
        ("-3", "#### -3", 1),
        (r"\boxed{0.5}", r"\frac{1}{2}", 1),
        (r"\boxed{\sqrt{12}}", r"2\sqrt{3}", 1),
        (r"\boxed{2}", r"2\sqrt{3}", 0),
        ("It is 4", r"Add 1 and 3 to get $\boxed{4}$.", 1),
        ("It is 4", "The answer is 4.", 1),
        ("It is 4", "$4", 1),
        ("It is 4", 4, 1),
        ("It is 0", 0, 1),
        (r"\boxed{0.00001}", 1e-5, 1),
        (r"<think>\boxed{4}</think>It is 5", "4", 0),
        (r"2\sqrt{3}", "2", 0),
        (r" 2\sqrt{3}.", r"\sqrt{12}", 1),
        ("x^2+1", "1 + x^2", 1),
        (r"5 \text{ cm}", "5", 1),
        ("B", "B", 1),
        ("So 2^3 is 8", "8", 1),
        ("", "4", 0),
        ("4", None, None),
        ("4", "", None),
    ],
)
def test_math(text, answer, value):
    pytest.importorskip("math_verify")
    assert score(rewards.math, text, answer) == value


def test_math_works_outside_the_main_thread():
    pytest.importorskip("math_verify")
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(score, rewards.math, "It is 4", "4").result() == 1


def test_math_without_its_library_fails_at_the_start(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(UserError, match="pip install math-verify"):
        rewards.Rewards([RewardConfig(function="math")])


@pytest.mark.skipif(not SOLUTIONS.exists(), reason="needs a copy of GSM8K")
def test_math_agrees_with_the_published_gsm8k_labels():
    pytest.importorskip("math_verify")
    with SOLUTIONS.open() as lines:
        for problem in map(json.loads, islice(lines, 25)):
            answer = problem["ground_truth"].replace("\nA: ", "\n#### ")
            for attempt in (value for value in problem.values() if isinstance(value, dict)):
                assert rewards.math([attempt["solution"]], [answer]) == [attempt["is_correct"]]


@pytest.mark.parametrize(
    ("text", "answer", "value"),
    [
        (" 87.", "87", 1),
        (" 12, 87", "87", 0),
        ("87,12", 87, 1),
        ("870", "87", 0),
        ("87.5", "87", 0),
        ("-87", "87", 0),
        ("1,200 eggs", "1200", 1),
        ("none", "87", 0),
        pytest.param("9" * 5000, "87", 0, id="huge"),
    ],
)
def test_first_number(text, answer, value):
    assert score(rewards.first_number, text, answer) == value


def test_first_number_refuses_an_answer_that_it_could_never_find():
    assert score(rewards.first_number, "4", "4.0") == 1
    with pytest.raises(UserError, match="whole number"):
        score(rewards.first_number, "0.5", "0.5")


def test_exact_match():
    assert score(rewards.exact_match, "<think>hm</think> Paris\n", "Paris") == 1
    assert score(rewards.exact_match, "paris", "Paris") == 0
    assert score(rewards.exact_match, "paris", ["Lutetia", "Paris"], ignore_case=True) == 1
    assert score(rewards.exact_match, "7", "007") == 0
    assert score(rewards.exact_match, "70", 70.0) == 1
    assert score(rewards.exact_match, "None", None) is None


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3+4</think>7", 1),  # the chat template ended in <think>
        ("3+4 7", 0),
        ("\n<think>3\n+4</think>\n7", 1),
        ("<think>3+4</think> ", 0),
        ("<think>3+4", 0),
        ("7<think>3+4</think>7", 0),
        ("<think>3</think>4</think>7", 0),
    ],
)
def test_think_format(text, value):
    assert score(rewards.think_format, text) == value
    assert score(rewards.think_format, text, require_open=True) == (value and "<think>" in text)


def test_options_come_from_args_and_never_from_a_column():
    specs = [
        RewardConfig(function="regex", args={"pattern": "^a.b"}),
        RewardConfig(function="length", args={"target": 5}),
        RewardConfig(function="length"),
    ]
    prompt = Prompt(1, "Q", (1,), {"pattern": "z", "target": "a column"})
    metrics = rewards.Rewards(specs).score([prompt], ["a\nb!"], [[1, 2]]).metrics
    assert [metrics[f"reward/{name}/mean"] for name in ("regex", "length", "length_2")] == [1, -3, -2]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"function": "maths"}, "Did you mean math"),
        ({"function": "regex"}, "Add args: {pattern"),
        ({"function": "regex", "args": {"pattern": "("}}, "not a regular expression"),
        ({"function": "length", "args": {"targt": 3}}, "Did you mean target"),
        ({"function": "length", "args": {"target": "long"}}, "number of tokens"),
    ],
)
def test_a_badly_named_builtin_fails_at_the_start(spec, message):
    with pytest.raises(UserError, match=message):
        rewards.Rewards([RewardConfig(**spec)])
