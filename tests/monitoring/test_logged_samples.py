import json

import pytest
import torch

import rollgrad
from rollgrad.data.detokenizer import Detokenizer
from tests.environments.test_tools import byte_tokenizer
from tests.plain import tiny
from tests.plain.replaying import flat
from tests.rollouts.test_episodes import TURNS, Count


def test_each_step_keeps_its_best_and_worst_completion_with_their_entropies(keys):
    result = rollgrad.train(keys, **{"rollout.save": True})
    samples, rollouts = (
        [json.loads(line) for line in (result.out / name).read_text().splitlines()]
        for name in ("samples.jsonl", "rollouts.jsonl")
    )
    assert [sample["step"] for sample in samples] == [1, 1, 2, 2]
    best, worst = samples[:2]
    group = [line for line in rollouts if (line["step"], line["group"]) == (1, best["group"])]
    assert best["reward"] == max(line["reward"] for line in group) > worst["reward"]
    line = next(line for line in group if line["completion"] == best["completion"])
    logits = tiny.model("llama").eval()(torch.tensor([line["prompt_ids"] + line["completion_ids"]])).logits
    entropy = torch.distributions.Categorical(logits=logits[0, len(line["prompt_ids"]) - 1 : -1]).entropy()
    assert best["entropy"] == pytest.approx(entropy.tolist(), abs=1e-3)
    assert best["forks"] == (entropy > entropy.quantile(0.8)).nonzero().flatten().tolist()
    assert "".join(best["tokens"]).removesuffix("</s>") == best["completion"]


def test_a_character_of_several_tokens_is_shown_once_and_whole():
    tokenizer = byte_tokenizer("")
    pieces = Detokenizer(tokenizer).token_texts(tokenizer.encode("a é😀<end>"), tokenizer.encode("ü"))
    assert pieces == ["a", " ", "", "é", "", "", "", "😀", "<end>"]


@pytest.mark.parametrize("simko", [None, {"top_k": 2, "alpha": 0.5}])
def test_logging_ranks_gives_the_models_own_and_leaves_the_update_alone(keys, simko, tmp_path):
    keys |= {"objective.simko": simko, "rollout.save": True, "steps": 1}
    plain, logged = rollgrad.train(keys, out=tmp_path / "plain"), rollgrad.train(keys, **{"log.top_k": 4})
    assert torch.equal(flat(plain.model), flat(logged.model))
    model, lines = tiny.model("llama").eval(), map(json.loads, (logged.out / "rollouts.jsonl").read_text().splitlines())
    logits = [
        model(torch.tensor([x["prompt_ids"] + x["completion_ids"]])).logits[0, len(x["prompt_ids"]) - 1 : -1]
        for x in lines
    ]
    expected = torch.cat(logits).log_softmax(1).topk(4).values.mean(0).tolist()
    assert [logged.metrics[0][f"top_logprob/{rank}"] for rank in (1, 2, 3, 4)] == pytest.approx(expected, abs=1e-4)
    assert "top_logprob/3" not in plain.metrics[0]


def test_an_episode_is_logged_as_a_conversation_with_each_turns_reward(keys):
    result = rollgrad.train(keys | TURNS, environment=Count, steps=1, **{"log.samples": 12})
    samples = list(map(json.loads, (result.out / "samples.jsonl").read_text().splitlines()))
    assert max(len(sample["conversation"]) for sample in samples) == 5
    for sample in samples:
        replies = sample["conversation"][::2]
        assert [reply["reward"] for reply in replies] == tiny.vowels([reply["content"] for reply in replies])
        assert all(message == {"role": "user", "content": "b, no?"} for message in sample["conversation"][1::2])
