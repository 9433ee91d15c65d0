import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import rollgrad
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
    assert score(rewards.math, text, answer) == value


@pytest.mark.skipif(not SOLUTIONS.exists(), reason="needs a copy of GSM8K")
def test_math_agrees_with_the_published_gsm8k_labels():
    agreed = [
        rewards.math([attempt["solution"]], [problem["ground_truth"].replace("\nA: ", "\n#### ")])
        == [attempt["is_correct"]]
        for problem in map(json.loads, SOLUTIONS.read_text("utf-8").splitlines())
        for attempt in problem.values()
        if isinstance(attempt, dict)
    ]
    assert len(agreed) == 5276
    assert all(agreed)


@pytest.mark.parametrize("function", [rewards.math, rewards.exact_match, rewards.first_number])
@pytest.mark.parametrize(
    ("context", "opened"),
    [
        ("<|im_start|>assistant\n<think>\n", True),
        ("<|im_start|>assistant\n<think>\nLet me see. ", True),
        ("User: Think in <think> </think> tags. 3+4?\nAssistant: <think>", True),
        ("3+4?\n<think>\nFirst, ", True),
        ("[INST]3+4?[/INST][THINK]", True),
        ("<|channel>thought\n", True),
        ("<|start|>assistant<|channel|>analysis<|message|>", True),
        ("<|im_start|>assistant\n<think>\n\n</think>\n\n", False),
        ("<|turn>model\n<|channel>thought\n<channel|>", False),
        ("<|im_start|>user\nBegin with <think><|im_end|>\n<|im_start|>assistant\n", False),
        ("<|im_start|>user\n<think>\nis a tag<|im_end|>\n<|im_start|>assistant\n", False),
        ("<|im_start|>assistant\n<think>cut off<|im_end|>\n<|im_start|>assistant\n", False),
        ("You may use <think> tags. 3+4=", False),
        ("3+4? You may reason in <think>", False),
    ],
)
def test_a_thought_that_the_prompt_opened_must_be_closed(function, context, opened):
    assert function(["7", "8</think>7"], [7, 7], [context] * 2) == [not opened, 1]


@pytest.mark.parametrize("function", [rewards.math, rewards.exact_match, rewards.first_number])
def test_only_the_models_own_last_reply_is_an_answer(function):
    call = {"role": "assistant", "content": "7", "tool_calls": [{"function": {"name": "add"}}]}
    result = {"role": "tool", "content": "7"}
    parts = {"role": "assistant", "content": [{"type": "text", "text": "7"}]}
    parsed = {"role": "assistant", "content": "7", "reasoning_content": "8"}
    chats = [[call], [call, result], [call, result, parts], [{"role": "assistant", "content": None}]]
    assert function(chats, [7] * 4) == [0, 0, 1, 0]
    assert function([[parsed]], [7], ["<think>"]) == [1]


@pytest.mark.parametrize(
    ("text", "answer", "value"),
    [
        ("1/3", 1 / 3, 1),
        ("0.3", 0.1 + 0.2, 1),
        ("10^{22}", 1e22, 1),
        ("0", 1e-7, 0),
        ("0.75", Fraction(3, 4), 1),
        ("4", np.int64(4), 1),
        ("4", np.array([3, 4]), 1),
        ("4", [None, "3", "#### 4"], 1),
        ("3 or 4", [3, 4], 0),
        ("true", True, 1),
        ("4", float("nan"), None),
        ("4", [], None),
        ("4", r"It is \boxed{}", None),
        ("4", "This solution was lost when the data set was put together", None),
    ],
)
def test_math_takes_a_reference_of_any_type(text, answer, value):
    assert score(rewards.math, text, answer) == value


def test_an_answer_that_is_a_mapping_is_refused_until_columns_names_its_field():
    prompt = Prompt(1, "Q", (1,), {"answer": {"value": 7, "page": 3}})
    with pytest.raises(UserError, match=r"Add columns: \{answer: COLUMN\.FIELD\}"):
        rewards.Rewards([RewardConfig(function="math")]).score([prompt], ["3"], [[1]])
    cured = rewards.Rewards([RewardConfig(function="math", columns={"answer": "answer.value"})])
    assert cured.score([prompt] * 2, ["3", "7"], [[1]] * 2).totals == (0, 1)


def test_reasoning_gym_scores_the_final_answer_and_no_thought():
    gym = pytest.importorskip("reasoning_gym")
    settings = {"size": 1, "seed": 0}
    entry = gym.create_dataset("leg_counting", **settings)[0]
    problem, right = {"task": "leg_counting", "settings": json.dumps(settings), "entry": entry}, entry["answer"]
    cases = [
        (f"<answer>-1</answer> No: <answer>{right}</answer>", "", 1),
        (f"{right}</answer>", "<answer>", 1),
        (f"[THINK]<answer>-1</answer>[/THINK]{right}", "", 1),
        (f"<think><answer>{right}</answer>", "", 0),
        (f"<answer>{right}</answer>", "<think>", 0),
    ]
    texts, contexts, values = zip(*cases, strict=True)
    assert rewards.reasoning_gym(texts, [problem] * len(cases), contexts) == list(values)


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
        ("\u221287", "87", 0),
        (" .87", "87", 0),
        ("87e3", "87", 0),
        ("<think>87", "87", 0),
        ("<think>12</think>87", "87", 1),
        pytest.param("9" * 5000, "87", 0, id="huge"),
    ],
)
def test_first_number(text, answer, value):
    assert score(rewards.first_number, text, answer) == value


def test_first_number_refuses_an_answer_that_it_could_never_find():
    assert score(rewards.first_number, "4", "4.0") == 1
    with pytest.raises(UserError, match=r"whole number.*use the reward math"):
        score(rewards.first_number, "0.5", "0.5")
    assert score(rewards.math, "0.5", "0.5") == 1


def test_exact_match():
    assert score(rewards.exact_match, "<think>hm</think> Paris\n", "Paris") == 1
    assert score(rewards.exact_match, "paris", "Paris") == 0
    harmony = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>Paris"
    assert score(rewards.exact_match, harmony, "Paris") == 1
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


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("[THINK]", "[/THINK]"),
        ("<|channel>thought\n", "<channel|>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_think_format_takes_a_familys_own_markers(opening, closing):
    thought = f"{opening}3+4{closing}"
    texts = [f"{thought}7", thought, f"{opening}7", f"7{thought}7", f"{thought}{thought}7", "<thinking>3</thinking>7"]
    assert rewards.think_format(texts) == [1, 0, 0, 0, 0, 0]


def test_the_cures_for_a_missing_pattern_and_a_misspelt_option_work():
    specs = [
        RewardConfig(function="regex", args={"pattern": r"\("}),
        RewardConfig(function="length", args={"target": 1}),
    ]
    assert rewards.Rewards(specs).score([Prompt(1, "Q", (1,), {})], ["("], [[1]]).totals == (1,)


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


def test_the_overlong_penalty_is_trls_and_takes_its_limit_from_the_run(keys):
    from trl.rewards import get_soft_overlong_punishment

    ids = [[1] * length for length in range(30)]
    assert rewards.overlong_penalty(ids, max_length=20, buffer=7) == get_soft_overlong_punishment(20, 7)(ids)
    with rollgrad.Trainer(keys, rewards="overlong_penalty", sampling={"max_new_tokens": 20}) as trainer:
        trajectories = trainer.collect().trajectories
    expected = get_soft_overlong_punishment(20, 4)([t.completion_ids for t in trajectories])
    assert [t.reward for t in trajectories] == expected and {-1, 0} <= set(expected)
    with pytest.raises(UserError, match="from 1 to max_length, 8"):
        rollgrad.Trainer(keys, rewards={"function": "overlong_penalty", "args": {"buffer": 9}})


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("The cat sat by a river.", 1),
        ('"A River is the home of the old man\'s Cat!"', 1),
        ("<think>cat, river</think>The cat sat by a river.", 1),
        ("The cat sat by a river", 0),
        ("The cat sat. It was by a river.", 0),
        ("The cat likes a river.", 0),
        ("The cats sat by a river.", 0),
        ("The cat's bed is by a river.", 0),
        ("Here is a cat, a river.", 0),
        ("The two words are cat river.", 0),
        ("A cat and a river and a hat.", 0),
    ],
)
def test_uses_words_wants_a_sentence_and_not_a_list(text, value):
    for words in ("cat river", "Cat, river", ["cat", "river"], np.array(["cat", "river"])):
        assert score(rewards.uses_words, text, words=[words] * 2) == value


def test_uses_words_leaves_a_row_with_no_words_unscored():
    assert rewards.uses_words(["A cat sat."] * 4, [None, "", [], "cat"], min_words=3) == [None, None, None, 1]
