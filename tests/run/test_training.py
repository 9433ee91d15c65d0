"""Whole runs through `rollgrad.train`."""

import json
import math
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from peft import AutoPeftModelForCausalLM

import rollgrad
from rollgrad import UserError
from tests.plain import tiny
from tests.plain.reference import forward, in_float64
from tests.plain.replaying import flat, make_lines, replay, write_lines

FILTERS = {"sampling.temperature": 0.7, "sampling.top_k": 10, "sampling.top_p": 0.9}


def saved_lines(result):
    return [json.loads(line) for line in (result.out / "rollouts.jsonl").read_text().splitlines()]


def collected(keys, **changes):
    with rollgrad.Trainer(keys, **changes) as trainer:
        return trainer.collect()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"model.lora": {"rank": 4}, "update.lr": 2e-2},
        {"algorithm": "ppo", "update.value_lr": 3e-2},
        {"model.dtype": "bfloat16"},
        {"algorithm": "simko", "sampling.top_p": 0.95, "update.epochs": 2, "update.minibatches": 2}
        | {"rollout.precision": "int8", "objective.correction.mode": "mask"}
        | {"objective.anchors.start": {"estimator": "exact", "coef": 0.01}},
    ],
    ids=["grpo", "lora", "ppo", "bfloat16", "all five"],
)
def test_a_tiny_model_learns_its_task(keys, changes):
    more = {"steps": 25, "update.lr": 5e-3, "rollout.group_size": 8, "data.eval": keys["data"], "eval.samples": 16}
    before, after = rollgrad.train(keys, **more | changes).evaluations
    assert before["reward/mean"] < 2 < 5 < after["reward/mean"]


def test_the_run_folder_holds_what_it_promises(keys):
    result = rollgrad.train(keys, **{"rollout.save": True, "objective.anchors.start": {}})
    rows = [json.loads(line) for line in (result.out / "metrics.jsonl").read_text().splitlines()]
    promised = {"reward/mean", "time/step", "completion/mean_length", "completion/truncated", "entropy", "grad_norm"}
    assert rows == result.metrics
    assert [row["step"] for row in rows] == [1, 2]
    assert promised | {"mismatch/mean_abs", "kl/start"} <= set(rows[0])
    assert rows[0]["kl/start"] == pytest.approx(0, abs=1e-6) != rows[1]["kl/start"]

    lines = saved_lines(result)
    assert [(line["step"], line["group"]) for line in lines] == [
        (s, g) for s in (1, 2) for g in range(3) for _ in range(4)
    ]
    assert [line["reward"] for line in lines] == tiny.vowels([line["completion"] for line in lines])
    assert all(line["prompt_ids"] == result.tokenizer(line["prompt"]).input_ids for line in lines)
    assert yaml.safe_load((result.out / "config.yaml").read_text())["objective"]["clip_high"] == 0.2

    loaded = transformers.AutoModelForCausalLM.from_pretrained(result.out / "model")
    assert torch.equal(flat(loaded), flat(result.model))
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert transformers.AutoTokenizer.from_pretrained(result.out / "model").chat_template


def test_replaying_saved_rollouts_repeats_the_run(keys, tmp_path):
    changes = FILTERS | {"update.minibatches": 3, "update.epochs": 2, "objective.correction": {}}
    first = rollgrad.train(keys, **changes, **{"rollout.save": True})
    replayed = {
        "rollout": {"engine": "replay", "path": first.out / "rollouts.jsonl", "save": True},
        "out": tmp_path / "b",
    }
    second = rollgrad.train({name: keys[name] for name in ("model", "sampling", "update")}, **changes, **replayed)
    assert torch.equal(flat(first.model), flat(second.model))
    assert saved_lines(first) == saved_lines(second)


def test_the_same_seed_repeats_and_another_differs(keys):
    first, again, another = (collected(keys, seed=seed).trajectories for seed in (0, 0, 1))
    assert first == again != another


def test_sampler_and_trainer_agree_with_every_filter_on_unless_the_sampler_is_rounded(keys, tmp_path):
    def mismatch(precision):
        result = rollgrad.train(keys, **FILTERS, **{"rollout.precision": precision}, out=tmp_path / str(precision))
        return max(row["mismatch/mean_abs"] for row in result.metrics)

    assert mismatch(None) < 1e-5 < 1e-3 < min(mismatch("bfloat16"), mismatch("int8")) < 0.2


def test_a_checkpoints_own_sampling_defaults_do_not_count_but_its_stop_ids_do(keys, tmp_path):
    folder = tiny.save(tmp_path / "opinionated", tiny.model("llama"))
    own = {"top_k": 1, "temperature": 0.1, "repetition_penalty": 5.0, "do_sample": False, "eos_token_id": [2, 7, 8, 9]}
    Path(folder, "generation_config.json").write_text(json.dumps(own))
    lines = saved_lines(rollgrad.train(keys, **{"model.name": folder, "rollout.save": True}, steps=1))
    assert {line["completion_ids"][-1] for line in lines if line["finish"] == "stop"} - {2}
    model = in_float64(tiny.model("llama"))
    for line in lines:
        assert not {2, 7, 8, 9} & set(line["completion_ids"][:-1])
        expected = forward(model, line)[0].log_softmax(1)[range(len(line["completion_ids"])), line["completion_ids"]]
        assert line["sampler_logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


def test_rewards_see_special_tokens_and_stop_strings_but_not_the_stop_id_and_ids_are_kept(keys):
    trajectories = collected(keys, **{"rollout.group_size": 200, "sampling.stop": ["!"]}).trajectories
    tokens = tiny.tokenizer().convert_ids_to_tokens(range(len(tiny.tokenizer())))
    for t in trajectories:
        assert t.completion == "".join(tokens[i] for i in t.completion_ids if i < len(tokens) and i != tiny.EOS)
    assert any("</answer>" in t.completion for t in trajectories)
    assert any(t.completion.endswith("!") for t in trajectories)
    assert any(max(t.completion_ids) >= len(tokens) for t in trajectories)  # rows of the head that have no token
    assert any(", 3, 4," in str(t.completion_ids) for t in trajectories)  # "a" then "b", though "ab" is a token


def test_a_loaded_model_and_tokenizer_are_trained_in_place(keys):
    model = tiny.model("gpt2")
    before = flat(model)
    assert rollgrad.train(keys, model=model, tokenizer=tiny.tokenizer()).model is model
    assert not torch.equal(before, flat(model))


def test_lora_saves_an_adapter_that_peft_loads_and_that_training_goes_on_from(keys, tmp_path):
    first = rollgrad.train(keys, **{"model.lora": {"rank": 2}, "update.lr": 0.05})
    ids = torch.tensor([[1, 5, 6]])
    loaded = AutoPeftModelForCausalLM.from_pretrained(first.out / "model")
    torch.testing.assert_close(loaded(ids).logits, first.model(ids).logits)

    anchors = {"start": {"model": "initial", "estimator": "exact"}, "base": {"model": "base", "estimator": "exact"}}
    more = {"model.name": first.out / "model", "objective.anchors": anchors, "out": tmp_path / "second"}
    one, two = rollgrad.train(keys, **more).metrics
    assert one["kl/start"] == pytest.approx(0, abs=1e-6)
    assert min(one["kl/base"], two["kl/start"]) > 1e-4


def scores_only(rows):
    """A reward that varies for these prompts alone."""
    return lambda prompts, **_: [random.random() if prompt in rows else 0.5 for prompt in prompts]


def test_dynamic_sampling_replaces_flat_groups(keys, caplog):
    rollout = collected(keys, rewards=[scores_only(("why", "a cat"))], **{"rollout.resample": 20})
    assert len({t.group for t in rollout.trajectories}) == 3 < rollout.metrics["rollout/groups_drawn"]
    assert {t.prompt for t in rollout.trajectories} == {"why", "a cat"}


def test_dynamic_sampling_that_finds_one_group_trains_on_it_alone_and_warns(keys, caplog):
    seen = []

    def first_group_only(prompts, **_):
        seen.extend(prompts)
        return [float(place) if len(seen) == 16 and place < 4 else 0.0 for place in range(len(prompts))]

    changes = {"rollout.prompts": 4, "rollout.resample": 2, "rollout.save": True, "update.optimizer": "sgd"}
    result = rollgrad.train(keys, rewards=[first_group_only], steps=1, **changes)
    assert len(seen) == 4 * (4 + 3 + 3)
    assert "found 1 of 4 groups" in caplog.text
    alone, _ = replay(keys["model"]["name"], saved_lines(result), {"update": keys["update"] | {"optimizer": "sgd"}})
    assert len(saved_lines(result)) == 4
    assert torch.equal(flat(alone), flat(result.model))


def test_a_reward_that_never_varies_and_completions_that_are_cut_off_are_warned_of_once(keys, caplog):
    rollgrad.train(keys, rewards=[scores_only(())], **{"sampling.max_new_tokens": 1}, steps=3)
    assert caplog.text.count("never varies") == caplog.text.count("Raise sampling.max_new_tokens") == 1


@pytest.mark.parametrize(
    ("sampled_by", "sampled_with", "cause"),
    [(0, {}, "before temperature"), (1, {"temperature": 0.5}, "old or other weights"), (0, {"temperature": 0.5}, None)],
)
def test_an_engine_that_disagrees_is_caught_on_the_first_step_with_its_likely_cause(
    sampled_by, sampled_with, cause, caplog
):
    lines = make_lines(tiny.model("llama", seed=sampled_by), sampling=sampled_with, noise=0)
    replay(tiny.model("llama"), lines, {"sampling": {"temperature": 0.5}})
    assert ("Step 1: sampler and trainer disagree" in caplog.text) == (cause is not None)
    assert cause is None or cause in caplog.text


def test_a_loop_of_ones_own_logs_the_rewards_that_it_set_and_is_told_when_it_outruns_the_schedule(keys, caplog):
    with rollgrad.Trainer(keys, steps=1, **{"update.schedule": "linear"}) as trainer:
        for _ in range(2):
            rollout = trainer.collect()
            first, *rest = rollout.trajectories
            changed = (replace(first, reward=math.nan), *(replace(t, reward=torch.tensor(100.0)) for t in rest))
            metrics = trainer.update(trainer.score(replace(rollout, trajectories=changed)))
            assert (metrics["reward/mean"], metrics["reward/unscored"], metrics["reward/flat_groups"]) == (100, 1, 1)
        with pytest.raises(UserError, match="takes what `score` returns"):
            trainer.update(rollout)
    assert "Step 2: the learning rate has decayed to 0" in caplog.text


def test_evaluation_does_not_disturb_training(keys, tmp_path):
    plain = rollgrad.train(keys)
    evaluated = rollgrad.train(keys, **{"data.eval": keys["data"], "eval.every": 1}, out=tmp_path / "b")
    assert [row["step"] for row in evaluated.evaluations] == [0, 1, 2]
    assert torch.equal(flat(plain.model), flat(evaluated.model))


def test_pass_at_k_agrees_with_the_exact_chance_of_success(keys):
    def is_vowel(completions, **_):
        return [float(text in list("aeiou")) for text in completions]

    vowels = tiny.tokenizer().convert_tokens_to_ids(list("aeiou"))
    prompts = [tiny.tokenizer()(row["prompt"]).input_ids for row in keys["data"]]
    model = tiny.model("llama").eval()
    chances = torch.stack([model(torch.tensor([ids])).logits[0, -1].softmax(0)[vowels].sum() for ids in prompts])
    changes = {"data.eval": keys["data"], "eval": {"samples": 2000, "k": [1, 8], "sampling": {"max_new_tokens": 1}}}
    result = rollgrad.evaluate(keys, rewards=[is_vowel], **changes)
    assert result["pass@1"] == pytest.approx(chances.mean().item(), abs=0.012)  # four standard errors
    assert result["pass@8"] == pytest.approx((1 - (1 - chances) ** 8).mean().item(), abs=0.04)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.name": "./nowhere"}, "no folder"),
        ({"model.name": Path(__file__).parent}, "holds no config.json"),
        ({"model.name": tiny.model("llama").model, "tokenizer": tiny.tokenizer()}, "AutoModelForCausalLM"),
        ({"data.train": "nothing.jsonl"}, "no file"),
        ({"data.prompt_column": "question"}, "question"),
        ({"data": [{"prompt": "a"}] * 49 + [{"prompt": "a" * 125}]}, "row 50"),
        ({"rewards": []}, "rewards is empty"),
        ({"rewards": [lambda completions, answer, **_: []]}, "answer"),
        ({"sampling.temperature": 0}, "greedy"),
        ({"sampling.max_new_tokens": 128}, "takes 128 tokens"),
        ({"sampling.stop": [99]}, "no token id 99"),
        ({"rollout.group_size": 1}, "nothing to be compared with"),
        ({"update.minibatches": 13}, "more than the 12 completions"),
        ({"model.lora.targets": ["q_proj", "vproj"]}, "no module is called vproj"),
        ({"objective.anchors.a.model": "./nowhere"}, r"anchors\.a\.model: there is no folder"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(keys, changes, message):
    with pytest.raises(UserError, match=message):
        rollgrad.train(keys, **changes)
    assert not Path(keys["out"]).exists()


def test_pickled_weights_are_never_read(keys, tmp_path):
    folder = Path(tiny.save(tmp_path / "pickled", tiny.model("llama")))
    (folder / "model.safetensors").unlink()
    torch.save(tiny.model("llama").state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="safetensors files only"):
        rollgrad.train(keys, model=str(folder))


def test_replay_needs_no_tokenizer_data_or_rewards_and_runs_to_the_end_of_its_file(tmp_path):
    tiny.model("llama").save_pretrained(tmp_path / "bare")
    path = write_lines(tmp_path / "lines.jsonl", make_lines(tiny.model("llama"), steps=2))
    keys = {"model": str(tmp_path / "bare"), "rollout": {"engine": "replay", "path": path}, "out": tmp_path / "run"}
    with pytest.raises(UserError, match="ends at step 2"):
        rollgrad.train(keys, steps=3)
    assert len(rollgrad.train(keys).metrics) == 2
