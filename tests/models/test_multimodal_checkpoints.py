"""Image-text-to-text checkpoints go in and come out whole, and adapters pass between us and their own class."""

import json
import logging
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import rollgrad
from rollgrad import UserError
from rollgrad.config.schema import ModelConfig
from rollgrad.models.loading import load_model
from rollgrad.models.spec import policy_spec
from rollgrad.models.text_model import tower_weights
from tests.plain import multimodal_checkpoints as multimodal
from tests.plain import tiny
from tests.plain.reference import Reference
from tests.plain.replaying import SGD, distance, line, replay

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
load = transformers.AutoModelForImageTextToText.from_pretrained


def train(keys, model, **changes):
    short = {"steps": 1, "sampling.max_new_tokens": 4, "checkpoint.every": None}
    return rollgrad.train(keys, **{"model.name": model} | short | changes, progress=False)


def rewrite(folder, edit):
    save_file(edit(tiny.stored_tensors(folder)), Path(folder, "model.safetensors"), {"format": "pt"})


def is_text(name):
    return any(part in name for part in ("language_model.", "text_model.", "lm_head."))


def adapted_names(model):
    return {name for name, _ in model.named_parameters() if ".lora_" in name}


@pytest.mark.parametrize("family", multimodal.FAMILIES)
def test_a_checkpoint_is_saved_with_its_architecture_tensors_and_side_files(keys, tmp_path, family):
    source = multimodal.save(tmp_path / "source", family, torch.bfloat16)
    Path(source, "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    rewrite(source, lambda tensors: tensors | {"mtp.fc.weight": torch.randn(3, 2).bfloat16()})
    result = train(keys, source)
    folder = result.out / "model"
    before, after = tiny.stored_tensors(source), tiny.stored_tensors(folder)
    assert after.keys() == before.keys()
    changed = {name for name in before if after[name].dtype != torch.bfloat16 or not after[name].equal(before[name])}
    assert changed and not any(part in name for name in changed for part in ("vis", "projector", "connector", "mtp"))
    assert {file.name for file in Path(source).iterdir()} == {file.name for file in folder.iterdir()}
    configs = [json.loads(Path(each, "config.json").read_text()) for each in (source, folder)]
    assert configs[0]["architectures"] == configs[1]["architectures"]
    assert {weight.dtype for weight in result.model.parameters()} == {torch.float32}
    torch.testing.assert_close(tiny.logits(load(folder)), tiny.logits(result.model))


def test_bfloat16_arithmetic_does_not_round_a_frozen_tower_and_a_stored_tied_head_is_renewed(keys, tmp_path):
    source = multimodal.save(tmp_path / "source", "gemma3")
    embeddings, head = "language_model.model.embed_tokens.weight", "language_model.lm_head.weight"
    rewrite(source, lambda tensors: tensors | {head: tensors[embeddings].clone()})
    result = train(keys, source, **{"model.dtype": "bfloat16"})
    before, after = tiny.stored_tensors(source), tiny.stored_tensors(result.out / "model")
    assert all(after[name].equal(before[name]) for name in before if not is_text(name))
    assert after[head].equal(after[embeddings]) and not after[head].equal(before[head])


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
def test_the_update_on_text_is_the_references(family):
    model = multimodal.model(family)
    lines = [line([7, 8, 30, 4], 1.0), line([11], 0.0), line([20, 6, 6], 0.4)]
    expected = Reference(model, {"update": SGD}).train(lines).model
    assert distance(model, replay(model, lines, {"update": SGD})[0], expected) < 1e-4


def test_the_towers_of_the_policy_its_anchor_and_its_critic_stay_frozen_and_narrow(keys, tmp_path):
    source = multimodal.save(tmp_path / "source", "llava", torch.bfloat16)
    objective = {"anchors": {"a": {"model": source, "coef": 0.1}}, "advantage": {"baseline": "gae", "critic": source}}
    with rollgrad.Trainer(keys, **{"model.name": source, "objective": objective}) as trainer:
        trainer.update(trainer.score(trainer.collect()))
        assert {(w.dtype, w.requires_grad) for w in tower_weights(trainer.model)} == {(torch.bfloat16, False)}
        assert all(is_text(name) or "value_head" in name for name in trainer.state().tensors["weights"])
        spec = policy_spec(trainer.config.model)
        assert spec.is_full and spec.trained == sum(w.numel() for w in trainer.model.parameters() if w.requires_grad)


@pytest.mark.parametrize(("family", "lora"), [("llava", None), ("llava", {}), ("gemma4", {"targets": ["q_proj"]})])
def test_train_vision_trains_the_towers_or_their_adapters(keys, tmp_path, family, lora):
    source = multimodal.save(tmp_path / "source", family)
    with rollgrad.Trainer(keys, **{"model.name": source, "model.lora": lora, "model.train_vision": True}) as trainer:
        trained = {name for name in trainer.state().tensors["weights"] if not is_text(name)}
    assert trained and all((".lora_" in name) == (lora is not None) for name in trained)


def test_train_vision_is_refused_without_a_tower_that_can_train(keys):
    with pytest.raises(UserError, match="has no vision tower"):
        rollgrad.Trainer(keys, **{"model.train_vision": True})
    model, tokenizer = multimodal.model("llava"), {"model.tokenizer": tiny.tokenizer(), "model.train_vision": True}
    for weight in tower_weights(model):
        weight.requires_grad_(False)
    with pytest.raises(UserError, match="Unfreeze them"):
        rollgrad.Trainer(keys, **{"model.name": model} | tokenizer)
    rollgrad.Trainer(keys, **{"model.name": model.requires_grad_(True)} | tokenizer).close()


def test_a_users_model_gets_its_flags_back_after_a_run_and_after_a_failure(keys):
    model, tokenizer = multimodal.model("llava"), {"model.tokenizer": tiny.tokenizer()}
    with pytest.raises(UserError, match="has none"):
        train(keys, model, **tokenizer, **{"objective.anchors": {"a": {"model": "base", "coef": 0.1}}})
    assert all(weight.requires_grad for weight in model.parameters())
    towers = {weight: weight.clone() for weight in tower_weights(model)}
    train(keys, model, **tokenizer, **{"update.weight_decay": 0.5})
    assert all(weight.requires_grad and weight.equal(before) for weight, before in towers.items())


def test_a_checkpoint_without_its_towers_loads_as_a_causal_language_model(tmp_path, caplog):
    source = multimodal.save(tmp_path / "source", "qwen3_5")
    expected = tiny.logits(load(source))
    rewrite(source, lambda tensors: {name: tensor for name, tensor in tensors.items() if is_text(name)})
    with caplog.at_level(logging.WARNING):
        model = load_model(source, "model.name", False, trainable=True)
    assert type(model).__name__ == "Qwen3_5ForCausalLM" and "a text-only model" in caplog.text
    torch.testing.assert_close(tiny.logits(model), expected)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3_5_moe", "all-linear"),
        ("llama4", "all-linear"),
        ("gemma4", "all-linear"),
        ("gemma3", ["q_proj", "v_proj"]),
        ("idefics3", ".*q_proj"),
        ("qwen3_vl", r"model\.layers\.1\..*_proj"),
    ],
)
def test_an_adapter_is_in_the_text_model_and_loads_on_the_checkpoints_own_class(keys, tmp_path, family, targets):
    source = multimodal.save(tmp_path / "source", family)
    result = train(keys, source, **{"model.lora.targets": targets})
    folder, names = result.out / "model", adapted_names(result.model)
    assert names and all(map(is_text, names)) and (folder / "preprocessor_config.json").exists()
    assert not torch.allclose(tiny.logits(result.model), tiny.logits(load(source)), atol=1e-3)
    for saved in (
        peft.PeftModel.from_pretrained(load(source), folder),
        peft.AutoPeftModelForCausalLM.from_pretrained(folder),
        load_model(str(folder), "model.name", False, trainable=False),
    ):
        assert adapted_names(saved) == names
        torch.testing.assert_close(tiny.logits(saved), tiny.logits(result.model))


def test_an_encoder_decoder_model_is_refused_from_its_config(tmp_path):
    transformers.AutoConfig.for_model("pix2struct").save_pretrained(tmp_path)
    with pytest.raises(UserError, match="is an encoder-decoder model"):
        policy_spec(ModelConfig(name=str(tmp_path)))


def test_a_model_that_needs_an_image_is_refused():
    with torch.device("meta"):
        model = transformers.Blip2ForConditionalGeneration(transformers.Blip2Config())
    with pytest.raises(UserError, match="cannot run without an image"):
        load_model(model, "model.name", False, trainable=True)


def test_a_target_that_only_a_tower_has_is_refused(keys, tmp_path):
    source = multimodal.save(tmp_path / "source", "llava")
    with pytest.raises(UserError, match="no module in the text model is called fc1"):
        policy_spec(ModelConfig(name=source, lora={"targets": ["q_proj", "fc1"]}))


def test_an_adapter_of_the_whole_class_goes_on_training_and_keeps_its_part_in_the_tower(keys, tmp_path):
    source = multimodal.save(tmp_path / "source", "qwen3_5")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "qkv"], init_lora_weights=False)
    peft.get_peft_model(load(source), config).save_pretrained(tmp_path / "adapter")
    result = train(keys, str(tmp_path / "adapter"))
    before, after = tiny.stored_tensors(tmp_path / "adapter"), tiny.stored_tensors(result.out / "model")
    assert after.keys() == before.keys() and not all(map(is_text, before))
    assert all(after[name].equal(before[name]) != is_text(name) for name in before)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5", {"target_modules": "all-linear", "rank_pattern": {"model.layers.0.mlp.up_proj": 3}}),
        ("qwen3_5", {"target_modules": r"model\.layers\.1\..*_proj", "modules_to_save": ["lm_head", "model.norm"]}),
        ("qwen3_5_moe", {"target_modules": ["q_proj"], "target_parameters": ["model.layers.0.mlp.experts.down_proj"]}),
        ("llama4", {"layers_to_transform": [1], "change": tiny.change_embeddings}),
    ],
)
def test_an_adapter_made_on_the_text_only_class_is_applied(keys, tmp_path, family, settings):
    source = multimodal.save(tmp_path / "source", family)
    made = tiny.adapted(source, **settings)
    assert type(made.get_base_model()).__name__.endswith("ForCausalLM")
    made.save_pretrained(tmp_path / "adapter", save_embedding_layers="change" in settings)
    with rollgrad.Trainer(keys, **{"model.name": str(tmp_path / "adapter")}) as trainer:
        trainer.save(tmp_path / "saved")
    torch.testing.assert_close(tiny.logits(trainer.model), tiny.logits(made))
    saved = peft.PeftModel.from_pretrained(load(source), tmp_path / "saved")
    torch.testing.assert_close(tiny.logits(saved), tiny.logits(made))
