"""Each refusal of a model, an adapter, an anchor or a reward model, followed by the cure that it names.

A case is a generator. It yields the keys that are refused and the advice in the message, then follows that advice and
yields keys that work.
"""

import copy
import json
import re
import shutil
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import rollgrad
from rollgrad import UserError
from tests.engines.vllm.stand_in import StandIn
from tests.plain import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
load = transformers.AutoModelForCausalLM.from_pretrained
classifier = transformers.AutoModelForSequenceClassification.from_pretrained
MODEL, ANCHOR, CRITIC = "model.name", "objective.anchors.a.model", "objective.advantage.critic"
CHECKPOINTING = "model.activation_checkpointing"
SMALL = {"rollout": {"prompts": 1, "group_size": 2}, "sampling": {"max_new_tokens": 4}}
CASES = []


def case(function):
    CASES.append(function)
    return function


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@case
def paths(llama, folder):
    shutil.copytree(llama, folder / "model")
    yield {MODEL: folder / "model/model.safetensors"}, "Give the folder that holds"
    yield {MODEL: folder / "nowhere"}, "Give the folder or hub id"
    yield {MODEL: folder}, f"Did you mean {folder / 'model'}?"
    yield {MODEL: folder / "model"}


@case
def a_hub_that_is_out_of_reach(llama, folder):
    tiny.adapted(llama).save_pretrained(folder)
    edit_json(folder / "adapter_config.json", base_model_name_or_path="nobody/nothing")
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        yield {MODEL: "nobody/nothing"}, "your connection"
        yield {MODEL: folder}, "(its base): cannot load nobody/nothing"
        yield {MODEL: llama}


@case
def weights(llama, folder):
    shutil.copytree(llama, folder)
    tensors, file = tiny.stored_tensors(llama), folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:5000])
    yield {MODEL: folder}, "check that they are whole"
    save_file({name: tensor for name, tensor in tensors.items() if "up_proj" not in name}, file)
    yield {MODEL: folder}, "Use a whole checkpoint"
    file.unlink()
    torch.save(tensors, folder / "pytorch_model.bin")
    yield {MODEL: folder}, "convert them"
    save_file(tensors, file)
    edit_json(folder / "config.json", intermediate_size=50)
    yield {MODEL: folder}, "Use the config.json that they were saved with"
    shutil.copy(Path(llama, "config.json"), folder)
    yield {MODEL: folder}


@case
def quantized(llama, folder):
    shutil.copytree(llama, folder)
    for settings in ({"quant_method": "unheard_of"}, {"quant_method": "gptq", "bits": 4}):
        edit_json(folder / "config.json", quantization_config=settings)
        yield {MODEL: folder}, "Use a checkpoint that is not quantized"
    yield {MODEL: llama}


@case
def four_bits(llama, folder):
    nf4 = {MODEL: llama, "model.quantize": "nf4", "model.lora": {}}
    yield nf4 | {"model.lora": None}, "Set model.lora={}"
    yield nf4 | {"rollout.precision": "int8"}, "Remove rollout.precision"
    yield nf4 | {"rollout.engine": "vllm"}, "Set rollout.engine=builtin"
    yield nf4 | {MODEL: load(llama)}, "model.quantize"
    with mock.patch("rollgrad.preflight.checks.find_spec", return_value=None):
        yield nf4, "pip install bitsandbytes"
        yield {MODEL: llama, "update.optimizer": "adamw_8bit"}, "pip install bitsandbytes"
    yield nf4


@case
def own_code(llama, folder):
    shutil.copytree(llama, folder)
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(folder / "config.json", model_type="own", auto_map=classes)
    (folder / "own.py").write_text(
        "import transformers\nclass Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    yield {MODEL: folder}, "set model.trust_remote_code=true"
    with mock.patch("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder / "modules")):
        yield {MODEL: folder, "model.trust_remote_code": True}


@case
def not_a_language_model(llama, folder):
    yield {MODEL: torch.nn.Linear(1, 1), "tokenizer": tiny.tokenizer()}, "is no transformers causal language model"
    yield {MODEL: transformers.AutoModel.from_pretrained(llama)}, "Load it with AutoModelForCausalLM"
    yield {MODEL: tiny.model("llama", is_causal=False), "tokenizer": tiny.tokenizer()}, "Use a causal language model"
    yield {MODEL: tiny.model("llama", noise=torch.nan), "tokenizer": tiny.tokenizer()}, "Use other weights"
    yield {MODEL: load(llama)}


@case
def no_layers_to_checkpoint(llama, folder):
    with mock.patch("rollgrad.models.LanguageModel.layers", []):
        yield {"model.activation_checkpointing": True}, "Turn it off"
        yield {"model.activation_checkpointing": False}


@case
def frozen_model(llama, folder):
    model = load(llama).requires_grad_(False)
    yield {MODEL: model}, "Call model.requires_grad_(True)"
    yield {MODEL: model.requires_grad_(True)}


@case
def frozen_adapter(llama, folder):
    tiny.adapted(llama).save_pretrained(folder)
    yield {MODEL: peft.PeftModel.from_pretrained(load(llama), folder)}, "with is_trainable=True"
    yield {MODEL: peft.PeftModel.from_pretrained(load(llama), folder, is_trainable=True)}


@case
def adapter_states(llama, folder):
    model = tiny.adapted(llama)
    model.base_model.disable_adapter_layers()
    yield {MODEL: model}, "Call model.base_model.enable_adapter_layers()"
    model.base_model.enable_adapter_layers()
    model.merge_adapter()
    yield {MODEL: model}, "Call model.unmerge_adapter()"
    model.unmerge_adapter()
    model.add_adapter("second", peft.LoraConfig(target_modules=["o_proj"]))
    model.base_model.set_adapter(["default", "second"])
    yield {MODEL: model}, "model.set_adapter(name)"
    model.set_adapter("second")
    yield {MODEL: model}


@case
def peft_applied_twice(llama, folder):
    for earlier in (tiny.adapted(llama), tiny.adapted(llama).get_base_model()):
        yield {MODEL: peft.get_peft_model(earlier, peft.LoraConfig(target_modules=["o_proj"]))}, "apply peft once"
    yield {MODEL: tiny.adapted(llama, target_modules=["o_proj"])}


@case
def offloaded_weights(llama, folder):
    offloaded = load(llama, device_map={"model": "disk", "lm_head": "disk"}, offload_folder=folder)
    for key in (MODEL, ANCHOR):
        yield {key: offloaded}, "Load it without device_map"
    yield {MODEL: load(llama), ANCHOR: load(llama)}


@case
def adapter_methods(llama, folder):
    prompt = tiny.adapted(llama, peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"))
    prompt.save_pretrained(folder)
    for model in (prompt, folder, tiny.adapted(llama, alora_invocation_tokens=[5])):
        yield {MODEL: model}, "Use LoRA"
    yield {MODEL: peft.get_peft_model(load(llama), peft.LoraConfig(), mixed=True)}, "Pass a PeftModel"
    yield {MODEL: tiny.adapted(llama)}


@case
def adapter_files(llama, folder):
    model, config = tiny.adapted(llama), folder / "adapter_config.json"
    model.save_pretrained(folder, safe_serialization=False)
    yield {MODEL: folder}, "Save the adapter as safetensors"
    model.save_pretrained(folder)
    edit_json(config, base_model_name_or_path=None)
    yield {MODEL: folder, "tokenizer": tiny.tokenizer()}, "Set base_model_name_or_path"
    edit_json(config, base_model_name_or_path=tiny.save(folder / "wide", tiny.model("llama", hidden_size=48)))
    yield {MODEL: folder}, "Check that it was made for"
    model.save_pretrained(folder / "below")
    edit_json(config, base_model_name_or_path=str(folder / "below"))
    yield {MODEL: folder}, "Merge it into its own base"
    edit_json(config, base_model_name_or_path=tiny.save(folder / "merged", model.merge_and_unload()))
    yield {MODEL: folder}


def after_a_lora_run(cure, llama, folder):
    model = load(llama)
    result = rollgrad.train(tiny.run_keys(model, folder), steps=1, **SMALL, **{"model.lora": {}})
    yield {MODEL: model, "model.lora.rank": 2}, "pass that run's result.model"
    yield {MODEL: model}, "result.model.merge_and_unload().requires_grad_(True)"
    yield {MODEL: cure(result.model)}


@case
def going_on_with_an_earlier_adapter(llama, folder):
    return after_a_lora_run(lambda model: model, llama, folder)


@case
def merging_an_earlier_adapter(llama, folder):
    return after_a_lora_run(lambda model: model.merge_and_unload().requires_grad_(True), llama, folder)


@case
def lora_targets(llama, folder):
    yield {"model.lora.targets": ["query"]}, "linear layers are called: down_proj, "
    yield {"model.lora.targets": "query.*"}, "linear layers are called: down_proj, "
    yield {"model.lora.targets": ["down_proj"]}


@case
def no_base_to_anchor_to(llama, folder):
    yield {ANCHOR: "base"}, "Use `initial`"
    yield {ANCHOR: "initial"}


@case
def a_base_that_pissa_has_changed(llama, folder):
    model = peft.get_peft_model(tiny.model("llama"), peft.LoraConfig(r=2, init_lora_weights="pissa"))
    keys = {MODEL: model, "tokenizer": tiny.tokenizer()}
    yield keys | {ANCHOR: "base"}, "Name the original"
    yield keys | {ANCHOR: llama}


@case
def anchor_vocabularies(llama, folder):
    yield {ANCHOR: tiny.model("llama", vocab_size=50)}, "Use one that matches"
    file = Path(shutil.copytree(llama, folder), "tokenizer.json")
    file.write_text(file.read_text().replace('"z"', '"Z"'))
    yield {ANCHOR: folder}, "Use a model with the same tokenizer"
    yield {ANCHOR: tiny.model("gpt2")}


@case
def the_policy_as_its_critic(llama, folder):
    model = load(llama)
    keys = {MODEL: model, "algorithm": "ppo", "model.lora": {}}
    yield keys | {CRITIC: model}, "Leave it out"
    yield keys


@case
def a_critic_that_shares_weights(llama, folder):
    model, critic = load(llama), load(llama)
    critic.model.norm = model.model.norm
    yield {MODEL: model, "algorithm": "ppo", CRITIC: critic}, "Pass a copy.deepcopy"
    yield {MODEL: model, "algorithm": "ppo", CRITIC: copy.deepcopy(critic)}


@case
def an_anchor_that_shares_weights(llama, folder):
    model, anchor = load(llama), load(llama)
    anchor.model.norm = model.model.norm
    yield {MODEL: model, ANCHOR: anchor}, "Pass a copy.deepcopy"
    yield {MODEL: model, ANCHOR: copy.deepcopy(anchor)}


@case
def a_folder_without_a_tokenizer(llama, folder):
    tiny.model("llama").save_pretrained(folder)
    yield {"model.tokenizer": folder}, "Name a model that has one"
    yield {"model.tokenizer": llama}


@case
def reward_models(llama, folder):
    def reward(model, **more):
        return {"rewards": [{"model": model, **more}]}

    yield reward(llama), "Name a trained sequence classifier"
    yield reward(load(llama)), "Load it with one of transformers' classes"
    tagger = transformers.AutoModelForTokenClassification.from_pretrained(llama, num_labels=1)
    yield reward(tagger), "Name a sequence classifier"
    classifier(llama).save_pretrained(folder)
    yield reward(folder), "Set `label` to one of: LABEL_0, LABEL_1"
    yield reward(folder, label="LABEL_1"), "Give the reward a `tokenizer`"
    yield reward(folder, label="LABEL_1", tokenizer=llama)


@case
def a_reward_model_that_overflows(llama, folder):
    judge = classifier(llama, num_labels=1)
    judge.score.weight.data.fill_(1e6)
    yield {"rewards": [copy.deepcopy(judge).half()]}, "Load it in float32 or bfloat16"
    yield {"rewards": [judge.bfloat16()]}


def a_small_cache(cure, llama, folder):
    keys = {"rollout.cache_gb": 2e-5, "sampling.max_new_tokens": 100}
    yield keys, "Lower sampling.max_new_tokens or raise rollout.cache_gb"
    yield keys | cure


@case
def shorter_completions(llama, folder):
    return a_small_cache({"sampling.max_new_tokens": 4}, llama, folder)


@case
def a_larger_cache(llama, folder):
    return a_small_cache({"rollout.cache_gb": 1}, llama, folder)


@case
def adapters_that_vllm_cannot_serve(llama, folder):
    changed, dora = tiny.adapted(llama, change=tiny.change_embeddings), tiny.adapted(llama, use_dora=True)
    for model in (changed, dora, tiny.adapted(llama, peft.IA3Config())):
        yield {MODEL: model, "rollout.engine": "vllm"}, "Remove rollout.engine"
    yield {MODEL: dora}


@case
def vllm_transfers(llama, folder):
    unsaved = {MODEL: tiny.model("llama"), "tokenizer": tiny.tokenizer(), "rollout.engine": "vllm"}
    yield unsaved, "Save it, and name that"
    with StandIn(llama) as server, mock.patch("torch.cuda.is_available", return_value=False):
        keys = {MODEL: tiny.save(folder, unsaved[MODEL]), "rollout.engine": "vllm", "rollout.vllm.urls": server.url}
        yield keys | {"rollout.vllm.transfer": "nccl"}, "use transfer=files"
        yield keys | {"rollout.vllm.transfer": "nccl", "model.lora": {}}, "Set rollout.vllm.transfer=files"
        yield keys | {"rollout.vllm.transfer": "files", "model.lora": {}}


def other_weights_on_the_server(cure, llama, folder):
    with StandIn(llama) as server:
        keys = {"rollout.engine": "vllm", "rollout.vllm.urls": server.url, "model.lora": {}}
        keys[MODEL] = tiny.save(folder, tiny.model("llama", noise=0.13))
        yield keys, "Check that it serves model.name"
        yield keys, "set rollout.vllm.tolerance"
        yield keys | cure


@case
def serving_the_policy(llama, folder):
    return other_weights_on_the_server({MODEL: llama}, llama, folder)


@case
def tolerating_the_server(llama, folder):
    return other_weights_on_the_server({"rollout.vllm.tolerance": 1}, llama, folder)


def step(keys, changes):
    with rollgrad.Trainer(keys | SMALL, **changes) as trainer:
        return trainer.update(trainer.score(trainer.collect()))["step"]


@pytest.mark.parametrize("attempts", CASES)
def test_the_advice_works(attempts, keys, llama, tmp_path):
    refusals = 0
    for attempt in attempts(llama, tmp_path / "files"):
        if isinstance(attempt, dict):
            assert step(keys, attempt) == 1
        else:
            refusals += 1
            with pytest.raises(UserError, match=re.escape(attempt[1])):
                step(keys, attempt[0])
    assert refusals
    assert isinstance(attempt, dict)


def test_saving_to_a_file_asks_for_a_folder(keys, tmp_path):
    (tmp_path / "file").touch()
    with rollgrad.Trainer(keys) as trainer:
        with pytest.raises(UserError, match="Name a folder"):
            trainer.save(tmp_path / "file")
        trainer.save(tmp_path / "folder")


def test_an_adapter_on_a_base_in_no_folder_loads_on_the_base_that_was_kept(keys, caplog):
    result = rollgrad.train(keys, steps=1, tokenizer=tiny.tokenizer(), **{MODEL: tiny.model("llama"), "model.lora": {}})
    assert "keep this base to load it on" in caplog.text
    saved = peft.PeftModel.from_pretrained(tiny.model("llama"), result.out / "model")
    torch.testing.assert_close(tiny.logits(saved), tiny.logits(result.model))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}}, ["rope_parameters"]),
        ({"use_cache": False, "attention_dropout": 0.0, "pad_token_id": 0, "attn_implementation": "eager"}, []),
    ],
)
def test_an_adapter_loads_on_a_base_with_the_settings_that_were_named(keys, llama, caplog, settings, named):
    result = rollgrad.train(keys, steps=1, **{MODEL: load(llama, **settings), "model.lora": {}})
    assert re.findall(r"in (.*), which a saved adapter cannot hold", caplog.text) == named
    saved = peft.PeftModel.from_pretrained(load(llama, **{key: settings[key] for key in named}), result.out / "model")
    torch.testing.assert_close(tiny.logits(saved), tiny.logits(result.model))


@pytest.mark.parametrize(
    ("before", "advice", "cure"),
    [
        ({}, "model.lora={}", {"model.lora": {"rank": 1}}),
        ({"model.lora": {"rank": 1}}, "model.quantize=nf4", {"model.quantize": "nf4"}),
        ({}, "update.optimizer=adamw_8bit", {"update.optimizer": "adamw_8bit"}),
        ({CHECKPOINTING: False}, f"{CHECKPOINTING}=true", {CHECKPOINTING: True}),
        ({}, "a lower sampling.max_new_tokens", {"sampling.max_new_tokens": 10}),
        ({}, "fewer anchors", {"objective.anchors": {}}),
    ],
)
def test_each_cure_for_a_run_that_will_not_fit_lowers_what_it_needs(keys, tmp_path, caplog, before, advice, cure):
    folder = tiny.save(tmp_path / "deep", tiny.model("llama", num_hidden_layers=8))
    keys |= {MODEL: folder, "sampling.max_new_tokens": 100, ANCHOR: "initial"}

    def needs(**changes):
        caplog.clear()
        with (
            mock.patch("rollgrad.preflight.memory.free_bytes", return_value=0),
            mock.patch("rollgrad.preflight.memory.gigabytes", str),
            mock.patch("rollgrad.run.trainer.build_policy", side_effect=InterruptedError),
            pytest.raises(InterruptedError),
        ):
            rollgrad.Trainer(keys, **changes)
        return int(re.search(r"needs at least (\d+)", caplog.text)[1])

    assert needs(**before | cure) < needs(**before)
    assert advice in caplog.text
