"""What is loaded is loaded whole, and what is saved reloads as the model that was trained."""

import json
import os
import resource
import signal
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from typer.testing import CliRunner

import rollgrad
from rollgrad import UserError
from rollgrad.cli.commands import app
from rollgrad.engines.vllm import nccl
from tests.engines.vllm.stand_in import StandIn
from tests.plain import tiny
from tests.plain.replaying import flat

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
load = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """It has biases, and a head of its own."""
    return tiny.save(tmp_path_factory.mktemp("qwen"), tiny.model("qwen2"))


def train(keys, model, **changes):
    return rollgrad.train(keys, **{"model.name": model, "steps": 1} | changes, progress=False)


def rewrite(file, edit):
    save_file(edit(tiny.stored_tensors(file.parent)), file, {"format": "pt"})


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def grow(model):
    model.resize_token_embeddings(tiny.VOCABULARY + 4, mean_resizing=False)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ],
)
def test_gemma_4_is_checked_and_trained(keys, tmp_path, changes):
    model = tiny.model("gemma4", **changes)
    keys["model"]["name"] = tiny.save(tmp_path / "gemma", model)
    (tmp_path / "run.yaml").write_text(json.dumps(keys | {"rewards": ["tests.plain.tiny:vowels"]}))
    checked = CliRunner().invoke(app, ["check", str(tmp_path / "run.yaml")])
    assert checked.exit_code == 0, checked.output
    assert "Memory: about" in checked.output
    result = rollgrad.train(keys, steps=1)
    assert result.metrics[0]["mismatch/mean_abs"] < 1e-5
    assert not torch.equal(flat(load(result.out / "model")), flat(model))


def test_an_estimate_that_cannot_be_made_stops_nothing(keys, tmp_path, monkeypatch):
    def from_config(*_, **__):
        torch.ones(1).item()  # as some models' own code does, which fails on the meta device

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_config", from_config)
    (tmp_path / "run.yaml").write_text(json.dumps(keys | {"rewards": ["tests.plain.tiny:vowels"]}))
    assert "cannot be estimated" in CliRunner().invoke(app, ["check", str(tmp_path / "run.yaml")]).output
    assert len(rollgrad.train(keys, steps=1).metrics) == 1


ADAPTERS = {
    "changed embeddings": {"change": tiny.change_embeddings},
    "a larger vocabulary": {"change": grow},
    "a larger vocabulary in modules_to_save": {"change": grow, "modules_to_save": ["embed_tokens", "lm_head"]},
    "new trainable tokens": {"change": grow, "trainable_token_indices": [5, 42]},
    "on changed embeddings": {"change": tiny.change_embeddings, "target_modules": ["embed_tokens", "lm_head"]},
    "variants": {"use_dora": True, "use_rslora": True, "rank_pattern": {"q_proj": 3}, "alpha_pattern": {"v_proj": 5}},
    "biases": {"bias": "all", "lora_bias": True},
    "pissa": {"init_lora_weights": "pissa"},
    "vera": {"config": peft.VeraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")},
}


@pytest.mark.parametrize(
    ("tied", "kind", "given_as"),
    [(False, kind, "folder") for kind in ADAPTERS]
    + [(True, kind, "folder") for kind in ADAPTERS if "change" in ADAPTERS[kind]]
    + [(False, kind, "object") for kind in ("changed embeddings", "a larger vocabulary", "biases", "pissa")],
)
def test_an_adapter_starts_as_it_was_saved_and_reloads_as_it_was_trained(
    keys, llama, qwen, tmp_path, tied, kind, given_as
):
    base = llama if tied else qwen
    source = tiny.adapted(base, **ADAPTERS[kind])
    before, size = tiny.logits(source), source.config.vocab_size
    if given_as == "folder":
        source.save_pretrained(source := tmp_path / "adapter", save_embedding_layers="change" in ADAPTERS[kind])
    with rollgrad.Trainer(keys, **{"model.name": source, "objective.anchors.start": {}}) as trainer:
        torch.testing.assert_close(tiny.logits(trainer.model), before)
        assert trainer.update(trainer.score(trainer.collect()))["kl/start"] == pytest.approx(0, abs=1e-6)
        trainer.save(tmp_path / "saved")
    reloaded = load(base)
    reloaded.resize_token_embeddings(size, mean_resizing=False)
    reloaded = peft.PeftModel.from_pretrained(reloaded, tmp_path / "saved")
    torch.testing.assert_close(tiny.logits(reloaded), tiny.logits(trainer.model))
    assert not torch.allclose(tiny.logits(reloaded), before)


def test_a_resumed_run_still_saves_the_adapters_embeddings(keys, llama, tmp_path):
    source = tmp_path / "adapter"
    tiny.adapted(llama, change=tiny.change_embeddings).save_pretrained(source, save_embedding_layers=True)
    whole = train(keys, source, steps=2, out=tmp_path / "whole")
    train(keys, source)
    saved = peft.AutoPeftModelForCausalLM.from_pretrained(train(keys, source, steps=2).out / "model")
    torch.testing.assert_close(tiny.logits(saved), tiny.logits(whole.model))


def test_an_adapter_run_does_not_resume_on_a_base_that_has_changed(keys, tmp_path):
    base = tiny.save(tmp_path / "base", tiny.model("llama"))
    train(keys, base, **{"model.lora": {}})
    tiny.save(base, tiny.model("llama", seed=3))
    with pytest.raises(UserError, match="is not what the run"):
        train(keys, base, steps=2, **{"model.lora": {}})


@pytest.mark.parametrize("role", ["model.name", "objective.anchors.a.model", "objective.advantage.critic"])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda w: {name.replace(".layers", ".language_model.layers"): x for name, x in w.items()},
            "would not be used",
        ),
        (lambda w: {name: x for name, x in w.items() if "1.self_attn.q_proj.lora_B" not in name}, "has no weights for"),
    ],
    ids=["unused", "missing"],
)
def test_an_adapter_weight_that_is_unused_or_missing_is_an_error(keys, llama, tmp_path, role, edit, message):
    tiny.adapted(llama).save_pretrained(tmp_path / "adapter")
    rewrite(tmp_path / "adapter/adapter_model.safetensors", edit)
    with pytest.raises(UserError, match=f"{role}: .*{message}"):
        rollgrad.train(keys, algorithm="ppo", **{role: tmp_path / "adapter"})


def test_a_head_that_the_base_would_tie_to_other_embeddings_is_an_error(keys, llama, tmp_path):
    tiny.adapted(llama).save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    head = "base_model.model.lm_head.weight"
    rewrite(tmp_path / "adapter/adapter_model.safetensors", lambda w: w | {head: -w[head]})
    with pytest.raises(UserError, match="would not be used"):
        train(keys, tmp_path / "adapter")


@pytest.mark.parametrize("kind", ["pissa", "biases", "changed embeddings"])
def test_the_base_anchor_is_the_base_even_if_the_adapter_changed_its_weights(keys, qwen, tmp_path, kind):
    source = tmp_path / "adapter"
    tiny.adapted(qwen, **ADAPTERS[kind]).save_pretrained(source, save_embedding_layers="change" in ADAPTERS[kind])
    anchors = {"off": {"model": "base"}, "named": {"model": qwen}}
    (metrics,) = train(keys, source, **{"objective.anchors": anchors}).metrics
    assert metrics["kl/off"] == pytest.approx(metrics["kl/named"], rel=1e-4)


@pytest.mark.parametrize("beside", ["config.json", "the whole model"])
def test_an_adapter_with_a_models_files_beside_it_is_trained(keys, llama, tmp_path, beside):
    model, folder = tiny.adapted(llama), tmp_path / "both"
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    (model.config if beside == "config.json" else load(llama)).save_pretrained(folder)
    with rollgrad.Trainer(keys, **{"model.name": folder}) as trainer:
        torch.testing.assert_close(tiny.logits(trainer.model), tiny.logits(model))


def test_an_adapters_base_is_loaded_at_the_revision_that_it_names(keys, llama, tmp_path, monkeypatch):
    repository, commits = tmp_path / "hub/models--someone--base", {"main": "0" * 40, "old": "1" * 40}
    (repository / "refs").mkdir(parents=True)
    for seed, (name, commit) in enumerate(reversed(commits.items())):
        (repository / "refs" / name).write_text(commit)
        tiny.save(repository / "snapshots" / commit, tiny.model("llama", seed=seed))
    model = tiny.adapted(llama)
    model.save_pretrained(tmp_path / "adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="someone/base", revision="old")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with rollgrad.Trainer(keys, **{"model.name": tmp_path / "adapter"}) as trainer:
        torch.testing.assert_close(tiny.logits(trainer.model), tiny.logits(model))
        trainer.save(tmp_path / "saved")
    assert peft.PeftConfig.from_pretrained(tmp_path / "saved").revision == "old"


def test_a_reward_model_may_be_an_adapter_on_a_language_model(keys, llama, tmp_path):
    base = transformers.AutoModelForSequenceClassification.from_pretrained(llama, num_labels=1)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, task_type="SEQ_CLS")
    judge = peft.get_peft_model(base, config)
    judge.save_pretrained(tmp_path / "judge")
    scores = [
        rollgrad.evaluate(keys, rewards=[{"model": model}], **{"data.eval": keys["data"], "eval.samples": 1})
        for model in (judge, tmp_path / "judge")
    ]
    assert scores[0]["reward/mean"] == pytest.approx(scores[1]["reward/mean"])


@pytest.mark.parametrize("family", ["mixtral", "gpt_neox"])
def test_vllm_is_sent_the_checkpoints_tensors(keys, tmp_path, monkeypatch, family):
    folder, sent = tiny.save(tmp_path / "model", tiny.model(family)), {}
    with StandIn(folder) as server:

        class Wire:
            def join(self, rendezvous):
                self.send([rendezvous])

            def send(self, items):
                for item in items:
                    server.wire.put(item)

        monkeypatch.setattr(nccl, "Broadcaster", Wire)
        monkeypatch.setattr(server, "_load", sent.update)
        rollout = {"engine": "vllm", "vllm": {"urls": [server.url], "transfer": "nccl"}}
        with rollgrad.Trainer(keys, **{"model.name": folder}, rollout=rollout) as trainer:
            trainer.collect()
    torch.testing.assert_close(sent, tiny.stored_tensors(folder), rtol=0, atol=0)


@pytest.mark.parametrize(("umask", "lora"), [(0o022, None), (0o027, {})])
def test_the_weights_have_the_mode_of_the_other_files(keys, umask, lora):
    before = os.umask(umask)
    try:
        result = rollgrad.train(keys, steps=1, **{"model.lora": lora})
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in (result.out / "model").iterdir()} == {0o666 & ~umask}


def test_side_files_and_sampling_defaults_are_saved(keys, tmp_path):
    folder = Path(tiny.save(tmp_path / "model", tiny.model("llama")))
    defaults = {"do_sample": False, "temperature": 0.6, "top_k": 20, "eos_token_id": [2, 7]}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    kept = {"preprocessor_config.json": '{"size": 3}', "LICENSE": "terms", "tokenizer.model": "pieces"}
    for name, text in (kept | {"trainer_state.json": "{}", "train.py": ""}).items():
        (folder / name).write_text(text)
    saved = train(keys, folder).out / "model"
    assert json.loads((saved / "generation_config.json").read_text()).items() >= defaults.items()
    assert {name: (saved / name).read_text() for name in kept} == kept
    assert {"trainer_state.json", "train.py"}.isdisjoint(file.name for file in saved.iterdir())


@pytest.mark.parametrize("kind", ["phimoe", "llama4_text"])
def test_lora_leaves_out_a_router_that_only_looks_linear(keys, tmp_path, monkeypatch, kind):
    settings = {"intermediate_size": 48, "intermediate_size_mlp": 48, "num_key_value_heads": 2, "head_dim": 8}
    monkeypatch.setitem(tiny.FAMILIES, kind, (kind, settings | {"num_local_experts": 3}))
    result = train(keys, tiny.save(tmp_path / "model", tiny.model(kind)), **{"model.lora": {}})
    saved = peft.AutoPeftModelForCausalLM.from_pretrained(result.out / "model")
    torch.testing.assert_close(tiny.logits(saved), tiny.logits(result.model))


@pytest.mark.parametrize(("first", "second"), [({}, None), (None, {})])
def test_saving_over_another_model_leaves_nothing_of_it(keys, tmp_path, first, second):
    folder = tmp_path / "saved"
    tiny.model("gpt2").save_pretrained(folder, max_shard_size=20_000)
    (folder / "notes.txt").write_text("mine")
    for lora in (first, second):
        with rollgrad.Trainer(keys, **{"model.lora": lora}) as trainer:
            trainer.update(trainer.score(trainer.collect()))
            trainer.save(folder)
    assert len(list(folder.glob("*.safetensors*"))) == 1
    torch.testing.assert_close(tiny.logits(load(folder)), tiny.logits(trainer.model))
    assert (folder / "notes.txt").exists()


def test_saving_an_adapter_into_its_bases_folder_keeps_the_base(keys, tmp_path):
    folder = tiny.save(tmp_path / "base", tiny.model("llama"))
    with rollgrad.Trainer(keys, **{"model.name": folder, "model.lora": {}}) as trainer:
        trainer.update(trainer.score(trainer.collect()))
        trainer.save(folder)
    torch.testing.assert_close(tiny.logits(load(folder)), tiny.logits(trainer.model))


def test_a_save_that_finds_no_room_names_its_folder_and_keeps_the_model_there(keys, tmp_path):
    folder = Path(tiny.save(tmp_path / "saved", tiny.model("gpt2")))
    before, limits = {file: file.read_bytes() for file in folder.iterdir()}, resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN  # so a write past the limit fails as on a full disk
    with rollgrad.Trainer(keys) as trainer, pytest.raises(OSError, match=str(folder)):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        try:
            trainer.save(folder)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_tensors_that_will_not_be_saved_are_named(keys, tmp_path, caplog):
    folder = Path(tiny.save(tmp_path / "model", tiny.model("llama")))
    rewrite(folder / "model.safetensors", lambda weights: weights | {"draft_head.weight": torch.ones(2)})
    rollgrad.Trainer(keys, **{"model.name": folder}).close()
    assert "such as draft_head.weight" in caplog.text


def test_an_mxfp4_checkpoint_is_dequantized_trained_and_saved_whole(keys, tmp_path):
    def quantized(weights):
        for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = weights.pop(name).shape
            weights[f"{name}_blocks"] = torch.randint(255, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
        return weights

    folder = Path(tiny.save(tmp_path / "model", tiny.model("gpt_oss", intermediate_size=64)))
    rewrite(folder / "model.safetensors", quantized)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    result = train(keys, folder)
    assert torch.equal(flat(load(result.out / "model")), flat(result.model))
