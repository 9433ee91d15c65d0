import string

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, processors

from rollgrad.config.data import RewardConfig
from rollgrad.errors import UserError
from rollgrad.records import Prompt
from rollgrad.rewards import Rewards

SIZES = {
    "vocab_size": 110,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 24,
    "initializer_range": 0.5,
}
CHAT = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "It"}]


def characters(template=None):
    core = Tokenizer(models.BPE({token: n for n, token in enumerate(["<pad>", "<cls>", *string.printable])}, []))
    core.post_processor = processors.TemplateProcessing(single="<cls> $A", special_tokens=[("<cls>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, cls_token="<cls>", chat_template=template)


def classifier(family="bert", labels=("BAD", "GOOD"), pad_token_id=0, **more):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, id2label=dict(enumerate(labels)), pad_token_id=pad_token_id, **SIZES, **more
    )
    return transformers.AutoModelForSequenceClassification.from_config(config)


def logits(model, text):
    with torch.no_grad():
        return model.eval()(torch.tensor([characters().encode(text, add_special_tokens=False)])).logits[0]


def score(prompt, texts, **spec):
    rewards = Rewards([RewardConfig(**spec)])
    return rewards.score([Prompt(1, prompt, (1,))] * len(texts), texts, [[1]] * len(texts)).totals


@pytest.fixture
def folder(tmp_path):
    classifier().save_pretrained(tmp_path)
    characters().save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("label", ["GOOD", "good", 1])
def test_the_reward_is_the_probability_of_the_label(folder, label):
    expected = logits(classifier(), "<cls>Q yes").softmax(0)[1].item()
    assert score("Q", [" yes"], model=str(folder), label=label) == pytest.approx([expected], abs=1e-4)


@pytest.mark.parametrize(("family", "pad"), [("bert", 0), ("llama", 0), ("llama", None)])
def test_one_output_is_the_raw_score_whatever_shares_the_batch(family, pad):
    model, texts = classifier(family, ["score"], pad).train(), ["a", "a longer one", ""]
    totals = score("Q", texts, model=model, tokenizer=characters())
    assert totals == pytest.approx([logits(model, f"<cls>Q{text}").item() for text in texts], abs=1e-4)


def test_independent_labels_do_not_share_their_probability():
    model = classifier(problem_type="multi_label_classification")
    expected = logits(model, "<cls>Qa").sigmoid()[0].item()
    assert score("Q", ["a"], model=model, tokenizer=characters(), label=0) == pytest.approx([expected], abs=1e-4)


@pytest.mark.parametrize(
    ("template", "read"),
    [
        (None, "<cls>Q\n\nIt is"),
        ("{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}", "u:Q;a:It is;"),
    ],
)
def test_a_chat_is_read_with_its_begun_reply_completed(template, read):
    model = classifier(labels=["score"])
    totals = score(CHAT, [" is"], model=model, tokenizer=characters(template))
    assert totals == pytest.approx([logits(model, read).item()], abs=1e-4)


@pytest.mark.parametrize(("family", "room"), [("bert", 23), ("roberta", 22)])
def test_a_long_text_loses_its_start(family, room):
    model, tokenizer = classifier(family, ["score"]), characters()
    expected = logits(model, "<cls>" + (string.ascii_letters + "end")[-room:]).item()
    assert score(string.ascii_letters, ["end"], model=model, tokenizer=tokenizer) == pytest.approx([expected], abs=1e-4)
    assert tokenizer.truncation_side == "right"


@pytest.mark.parametrize("label", [None, "NICE", 2])
def test_a_missing_or_unknown_label_lists_the_labels(folder, label):
    with pytest.raises(UserError, match="one of: BAD, GOOD"):
        score("Q", [], model=str(folder), label=label)


def test_pickled_weights_are_refused(folder):
    (folder / "model.safetensors").unlink()
    torch.save(classifier().state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="safetensors"):
        score("Q", [], model=str(folder), label=0)


def test_a_model_with_no_trained_head_is_refused(folder):
    classifier().bert.save_pretrained(folder)
    with pytest.raises(UserError, match="scores would be random"):
        score("Q", [], model=str(folder), label=0)


def test_a_model_with_no_tokenizer_is_refused(tmp_path):
    classifier().save_pretrained(tmp_path)
    for model in (classifier(), str(tmp_path)):
        with pytest.raises(UserError, match="Give the reward a `tokenizer`"):
            score("Q", [], model=model, label=0)
