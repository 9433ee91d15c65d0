"""The built-in rewards mark an answer as a careful marker would."""

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models

import rollgrad
from tests.plain import tiny

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def marks(replies, answer, question="?", template=CHATML, reward="math"):
    """Each reply's reward, from a model for which each reply is one token."""
    characters = sorted(set(template + question + "user") - set("{%}"))
    tokens = ["<unk>", "<s>", "</s>", *replies, *characters]
    core = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, [], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=template)
    with rollgrad.Trainer(
        model=tiny.model("llama", noise=0, vocab_size=len(tokens)),
        tokenizer=tokenizer,
        data=[{"prompt": [{"role": "user", "content": question}], "answer": answer}],
        rewards=[reward],
        sampling={"max_new_tokens": 1},
        rollout={"prompts": 1, "group_size": 400},
        steps=1,
    ) as trainer:
        rollout = trainer.collect()
    found = {sample.completion: sample.reward for sample in rollout.trajectories}
    return [found[reply] for reply in replies]


def test_an_answer_in_a_thought_that_the_model_left_open_is_not_paid():
    assert marks([r"<think>Perhaps \boxed{12}, but no", r"<think>So \boxed{12}", "<think>a</think>12"], 12) == [0, 0, 1]


@pytest.mark.parametrize("reward", ["math", "first_number"])
def test_an_answer_in_a_thought_that_the_template_opened_is_not_paid(reward):
    replies = [r"Perhaps \boxed{12}, but no", r"So \boxed{12}", "a</think>12"]
    assert marks(replies, 12, template=CHATML + "<think>\n", reward=reward) == [0, 0, 1]


def test_a_prompt_that_names_the_tag_opens_no_thought():
    assert marks([r"\boxed{12}", r"<think>\boxed{12}"], 12, question="You may use <think>") == [1, 0]


def test_the_last_box_counts_unless_the_answer_has_several_parts():
    replies = [r"\boxed{14}. Wait, it is \boxed{13}.", r"\boxed{14} and \boxed{13}"]
    assert marks(replies, 13) == [1, 0]
    assert marks(replies, "13, 14") == [0, 1]


def test_answer_tags_come_before_stray_maths():
    assert marks(["We have $x=6$. <answer>58</answer>", "We have $x=58$. <answer>6</answer>"], 58) == [1, 0]


@pytest.mark.parametrize(
    ("answer", "near", "equal"),
    [("0", "0.0000001", "0.0"), (r"\frac{1}{2^{99}}", r"\frac{1}{2^{98}}", "2^{-99}"), ("4", "4t", r"4 \text{ kg}")],
)
def test_an_answer_that_is_only_near_the_reference_is_not_paid(answer, near, equal):
    assert marks([rf"\boxed{{{near}}}", rf"\boxed{{{equal}}}"], answer) == [0, 1]
