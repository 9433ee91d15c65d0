"""Prompts with images, against each model's own forward on their pixels."""

import copy
import random
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from unittest import mock

import peft
import pytest
import torch
import transformers
from typer.testing import CliRunner

import rollgrad
from rollgrad import UserError
from rollgrad.cli.commands import app
from rollgrad.engines.builtin.fallback import FallbackDecoder
from rollgrad.models.probe import probe
from rollgrad.models.text_model import freeze_towers, tower_weights
from rollgrad.models.vision.cache import ImageCache
from rollgrad.models.vision.encoding import ImageEncoder
from rollgrad.models.vision.probe import with_images
from rollgrad.records import Rollout, Trajectory, pack
from tests.plain import tiny_vision
from tests.plain.forked_ranks import on_two_ranks
from tests.plain.pretend_cuda import pretend_cuda
from tests.plain.reference import Reference, forward, in_float64, kept_ids, pick
from tests.plain.replaying import SGD, distance, write_lines
from tests.plain.tiny_vision import IMAGE, picture, trainer_on

FAMILIES = ["qwen3_5", "qwen3_vl", "gemma3", "gemma4", "idefics3", "llava"]
FILTERS = {"temperature": 0.7, "top_k": 12, "top_p": 0.9}
ALL_FIVE = {
    "sampling": FILTERS,
    "update": SGD | {"epochs": 2, "minibatches": 2, "micro_batch_tokens": 80, "lr": 0.01},
    "objective": {
        "simko": {"alpha": 0.2, "top1_penalty": 1.5},
        "anchors": {"start": {"estimator": "exact", "coef": 0.5}},
        "correction": {"mode": "mask", "low": 0.6, "high": 1.6},
    },
}
load = transformers.AutoModelForImageTextToText.from_pretrained
processor = cache(tiny_vision.processor)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cache(lambda family, seed=0: tiny_vision.save(tmp_path_factory.mktemp(family), family, seed))


@cache
def samples(family):
    """Lines for the reference. Two prompts differ only in their pictures, one has two, and one has none."""
    chance, model, mark = random.Random(0), in_float64(tiny_vision.model(family)), tiny_vision.placeholder(family)
    prompts = [
        (f"a{mark}what", [picture(0)], ()),
        (f"a{mark}what", [picture(1)], ()),
        (f"{mark}or{mark}?", [picture(2, 8, 16), picture(3)], (7, IMAGE, 9)),  # goes on, as a later turn does
        ("none", [], (5, 6, 7)),
    ]
    lines = []
    for group, (text, pictures, more) in enumerate(prompts):
        ids, images = tiny_vision.prompt(processor(family), text, pictures) if pictures else ((), None)
        for length in (5, 2):
            completion = [chance.randrange(3, 36) for _ in range(length)]
            completion[0] = IMAGE if length == 5 else completion[0]
            line = {"step": 1, "group": group, "prompt_ids": [*ids, *more], "completion_ids": completion}
            line |= {"images": images, "inputs": images and images.inputs(processor(family))}
            with torch.no_grad():
                logits = forward(model, line)[0]
            support = [sorted({*kept_ids(row, FILTERS), token}) for row, token in zip(logits, completion, strict=True)]
            logprobs = [
                float((row[ids] / 0.7).log_softmax(0)[ids.index(token)]) + chance.gauss(0, 0.3)
                for row, ids, token in zip(logits, support, completion, strict=True)
            ]
            lines.append(line | {"reward": chance.random(), "finish": "stop", "sampler_logprobs": logprobs})
    return sorted(lines, key=lambda line: (line["group"], line["completion_ids"]))


def trajectories(lines):
    return tuple(
        Trajectory(
            line["group"],
            tuple(line["prompt_ids"]),
            tuple(line["completion_ids"]),
            line["reward"],
            sampler_logprobs=tuple(line["sampler_logprobs"]),
            images=line["images"],
        )
        for line in lines
    )


def check_update(family, source, out, keys, lines=None, reference_keys=None):
    """Through a folder in and a folder out."""
    lines, start = lines or samples(family), load(source)
    with trainer_on(source, keys) as trainer:
        trainer.update(trainer.score(Rollout(1, trajectories(lines))))
        trainer.save(out)
    if torch.distributed.is_initialized() and torch.distributed.get_rank():
        return
    if not (trains_vision := keys.get("model", {}).get("train_vision", False)):
        freeze_towers(start)
    trained, expected = load(out), Reference(start, reference_keys or keys).train(lines).model
    assert distance(start, trained, expected) < 1e-4, (family, distance(start, trained, expected))
    towers, after = tower_weights(start), dict(trained.named_parameters())
    assert any(not w.equal(after[name]) for name, w in start.named_parameters() if w in towers) == trains_vision


@pytest.mark.parametrize("family", FAMILIES)
def test_the_update_with_all_five_methods_matches_the_reference(family, folder, tmp_path):
    check_update(family, folder(family), tmp_path, ALL_FIVE)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_a_tower_that_trains_gets_its_gradient_under_checkpointing(family, folder, tmp_path):
    keys = ALL_FIVE | {"model": {"train_vision": True, "activation_checkpointing": True}}
    check_update(family, folder(family), tmp_path, keys)


def test_a_critic_and_an_anchor_see_the_images_through_their_own_towers(folder, tmp_path):
    def keys(other):
        advantage = {"baseline": "gae", "value_coef": 0.5, "critic": other}
        objective = {"advantage": advantage, "anchors": {"ref": {"model": other, "coef": 0.5}}}
        return {"update": SGD | {"epochs": 3}, "objective": objective}

    freeze_towers(other := load(folder("llava", 1)))
    check_update("llava", folder("llava"), tmp_path, keys(folder("llava", 1)), reference_keys=keys(other))


def test_lora_in_the_tower_trains_and_is_off_in_the_base_anchor(folder):
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    start = peft.get_peft_model(load(folder("idefics3")), settings)
    anchors = {"base": {"model": "base", "coef": 0.5}, "start": {"coef": 0.5}}
    keys = {"update": SGD | {"epochs": 2}, "objective": {"anchors": anchors}, "model": {"train_vision": True}}
    with trainer_on(copy.deepcopy(start), keys) as trainer:
        trainer.update(trainer.score(Rollout(1, trajectories(samples("idefics3")))))
    assert distance(start, trainer.model, Reference(start, keys).train(samples("idefics3")).model) < 1e-4


def test_two_ranks_match_the_reference_or_refuse(folder, tmp_path):
    sources = {family: folder(family) for family in ("qwen3_5", "qwen3_vl", "gemma3")}
    lines = {family: samples(family) for family in sources}
    narrow = tiny_vision.save(tmp_path / "narrow", "qwen3_vl", dtype=torch.bfloat16)

    def work():
        def check(name, family, keys, lines=None):
            check_update(family, sources[family], tmp_path / name, keys, lines)

        check("frozen", "qwen3_5", ALL_FIVE)
        # One rank has the images and the other has none.
        trained = {"train_vision": True, "activation_checkpointing": True}
        check("trained", "gemma3", {"update": SGD, "model": trained}, lines["gemma3"][:2] + lines["gemma3"][-2:])
        check("context", "qwen3_vl", ALL_FIVE | {"parallel": {"context": 2}, "model": {"train_vision": True}})
        check("tensor", "gemma3", ALL_FIVE | {"parallel": {"tensor": 2}})
        with pytest.raises(UserError, match=r"parallel\.context cannot split .* Set it to 1"):
            trainer_on(sources["gemma3"], {"parallel": {"context": 2}})
        for dtype, limit in (("float32", 1e-5), ("bfloat16", 2e-2)):
            with trainer_on(narrow, {"model": {"dtype": dtype}, "sampling": {"max_new_tokens": 4}}) as trainer:
                assert trainer.update(trainer.score(trainer.collect()))["mismatch/mean_abs"] < limit

    on_two_ranks(work, tmp_path)


@cache
def probed(family):
    freeze_towers(module := tiny_vision.model(family))
    return with_images(probe(module, torch.float32, key="model.name"), processor(family), "model.name")


def all_logits(model, prediction):
    return model.logits(prediction).tile(slice(None), slice(None))


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
@pytest.mark.parametrize("layout", ["padded", "single"])
@torch.no_grad()
def test_the_plain_layouts_give_the_model_s_own_logits(family, layout):
    model, lines = replace(probed(family), layout=layout), samples(family)
    expected = torch.cat([forward(model.module, line)[0] for line in lines]).float()
    logits = all_logits(model, model.predict(pack(trajectories(lines))))
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
@pytest.mark.parametrize("cached", [True, False])
@torch.no_grad()
def test_the_fallback_decoder_gives_the_model_s_own_logits(family, cached):
    model, line = (
        probed(family),
        max(samples(family), key=lambda line: len(line["prompt_ids"] + line["completion_ids"])),
    )
    expected = forward(model.module, line)[0].float()  # which leaves an offset of positions on the model
    decoder = FallbackDecoder(model, lambda p: all_logits(model, p), line["prompt_ids"], cached, line["images"])
    for row, token in zip(expected, line["completion_ids"], strict=True):
        logits = decoder.logits()
        torch.testing.assert_close(logits, row.expand_as(logits), rtol=1e-4, atol=1e-4)
        decoder.extend(torch.tensor([0, len(logits) - 1]), torch.tensor([token] * 2))


@contextmanager
def encodings():
    with mock.patch.object(ImageEncoder, "_encode", autospec=True, side_effect=ImageEncoder._encode) as spy:
        yield spy


@pytest.mark.parametrize("family", FAMILIES)
def test_the_engine_reports_the_model_s_own_logprobs_and_each_prompt_is_encoded_once(family, folder):
    keys = ALL_FIVE | {"sampling": {"max_new_tokens": 6}}
    with trainer_on(folder(family), keys) as trainer, encodings() as spy:
        trainer.update(trainer.score(rollout := trainer.collect()))
    assert spy.call_count == 3
    model = load(folder(family))
    for t in rollout.trajectories:
        line = {"prompt_ids": t.prompt_ids, "completion_ids": t.completion_ids, "y": torch.tensor(t.completion_ids)}
        with torch.no_grad():
            logits = forward(model, line | {"inputs": t.images and t.images.inputs(processor(family))})[0]
        assert t.sampler_logprobs == pytest.approx(pick(logits.log_softmax(1), line).tolist(), abs=1e-4)


def test_a_rounded_sampler_leaves_the_trainer_exact_image_features(folder):
    keys = {"rollout": {"prompts": 4, "group_size": 2, "precision": "int8"}, "sampling": {"max_new_tokens": 4}}
    with trainer_on(folder("llava"), keys) as sampling, trainer_on(folder("llava"), keys) as fresh:
        rollout = sampling.collect()
        first, second = (trainer.update(trainer.score(rollout))["grad_norm"] for trainer in (sampling, fresh))
    assert first == pytest.approx(second, rel=1e-6)


def test_the_cache_drops_what_was_used_longest_ago_to_stay_within_its_bytes():
    kept = ImageCache(max_bytes=2**20)
    for key in "abc":
        kept.put(key, {"features": [torch.zeros(100_000)]})
        kept.get("a")
    assert [key for key in "abc" if kept.get(key)] == ["a", "c"]
    kept.put("too large", torch.zeros(2**20))
    assert kept.bytes == 0


@pytest.mark.parametrize(
    ("family", "model"),
    [
        ("idefics3", {"lora": {}, "quantize": "nf4"}),
        ("gemma3", {"lora": {}, "train_vision": True, "activation_checkpointing": True}),
        ("qwen3_vl", {"device": "cuda", "dtype": "bfloat16"}),
        ("gemma3", {"device": "cuda", "dtype": "bfloat16"}),
    ],
)
def test_sampler_and_trainer_agree_on_narrow_weights_and_on_a_cuda_device(family, model, tmp_path):
    source, on_cuda = tiny_vision.save(tmp_path, family, dtype=torch.bfloat16), "device" in model
    keys = {"model": model, "sampling": {"max_new_tokens": 4}}
    with pretend_cuda() if on_cuda else nullcontext(), trainer_on(source, keys) as trainer:
        metrics = trainer.update(trainer.score(trainer.collect()))
    assert metrics["mismatch/mean_abs"] < (2e-2 if on_cuda else 1e-5)
    assert metrics["grad_norm"] > 0


def test_a_processor_passed_from_python_is_saved_with_the_model(tmp_path):
    with trainer_on(tiny_vision.model("llava"), {"model": {"tokenizer": processor("llava")}}) as trainer:
        trainer.save(tmp_path)
    assert type(transformers.AutoProcessor.from_pretrained(tmp_path)) is transformers.LlavaProcessor


def test_a_result_gives_back_the_processor_that_was_passed(keys):
    keys |= {"model": {"name": tiny_vision.model("llava"), "tokenizer": processor("llava")}, "steps": 1}
    assert rollgrad.train(keys, data=tiny_vision.rows(), progress=False).tokenizer is processor("llava")


def test_the_gradient_check_passes_with_images_and_a_placeholder_in_every_completion(folder, tmp_path):
    rows = tiny_vision.rows()
    for row in rows:
        for index, each in enumerate(row["images"]):
            each.save(path := tmp_path / f"{id(each)}.png")
            row["images"][index] = str(path)
    (config := tmp_path / "config.yaml").write_text("rewards: [length]")
    data = write_lines(tmp_path / "rows.jsonl", rows)
    keys = [f"model.name={folder('qwen3_vl')}", f"data.train={data}", "model.train_vision=true", "model.dtype=float32"]
    with mock.patch("random.Random.choices", lambda _, ids, k: [IMAGE, 7, 8][:k]):
        result = CliRunner().invoke(app, ["check", str(config), *keys, "sampling.max_new_tokens=4", "--gradient"])
    assert result.exit_code == 0, result.output
