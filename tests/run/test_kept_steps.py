"""What can be done with a step that a run has kept: export it, evaluate it, and branch from it."""

import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import rollgrad
from rollgrad import UserError
from rollgrad.cli.commands import app
from tests.plain import multimodal_checkpoints, tiny
from tests.plain.run_folders import checkpoints, contents, outcome, rows, zero_the_middle

KEPT = {"checkpoint": {"every": 1, "keep": 9}, "rollout": {"prompts": 2, "group_size": 4}}


def load(folder, auto=transformers.AutoModelForCausalLM):
    model, report = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def layout(folder):
    """Each tensor's file, shape and dtype."""
    files = Path(folder).glob("*.safetensors")
    return {name: (file.name, x.shape, x.dtype) for file in files for name, x in load_file(file).items()}


def train_watching(keys, **changes):
    """The result, and each step's logits."""
    logits = {}
    watch = lambda trainer: logits.update({trainer.step: tiny.logits(trainer.model)})  # noqa: E731
    return rollgrad.train(keys | KEPT, callbacks=[watch], progress=False, **changes), logits


RUNS = {
    "all_weights": ("llama", {}),
    "ppo": ("gpt2", {"algorithm": "ppo"}),
    "fused_experts": ("mixtral", {}),
    "lora": ("qwen3", {"model.lora": {}}),
    "lora_on_experts": ("mixtral", {"model.lora": {}}),
    "lora_on_a_tied_head": ("llama", {"model.lora.targets": ["q_proj", "lm_head"]}),
    "peft_config": ("llama", {"peft_config": peft.LoraConfig(use_dora=True, modules_to_save=["lm_head"])}),
    "qlora": ("llama", {"model.lora": {}, "model.quantize": "nf4"}),
}


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("run", RUNS)
def test_any_kept_step_exports_as_the_model_that_it_was_with_or_without_the_final_model(run, tmp_path):
    family, changes = RUNS[run]
    source = tiny.save(tmp_path / "source", tiny.model(family))
    result, logits = train_watching(tiny.run_keys(source, tmp_path / "run"), **changes)
    assert not torch.allclose(logits[1], logits[2], atol=1e-3)
    for step, has_model in ((2, True), (1, True), (1, False)):
        if not has_model:
            shutil.rmtree(result.out / "model")
        record = rollgrad.export(result.out, tmp_path / "served", step=step)
        torch.testing.assert_close(tiny.logits(load(tmp_path / "served")), logits[step], atol=2e-5, rtol=0)
        assert record["rounding/max_abs"] < 2e-5 and record["training/mean_abs"] > 1e-3
    untied = {"lm_head.weight"} if run in ("lora_on_a_tied_head", "peft_config") else set()
    assert {name: x for name, x in layout(tmp_path / "served").items() if name not in untied} == layout(source)


@pytest.mark.parametrize("changes", [{}, {"model.lora": {}}], ids=["all_weights", "lora"])
def test_an_export_has_its_sources_dtypes_names_and_files(changes, tmp_path):
    source, model = tmp_path / "source", tiny.model("llama").bfloat16()
    model.model.norm.float()
    model.save_pretrained(source, max_shard_size="12KB")
    tiny.tokenizer().save_pretrained(source)
    (source / "LICENSE").write_text("free")
    (source / "special_tokens_map.json").write_text("{}")
    index = json.loads((source / "model.safetensors.index.json").read_text())
    file = index["weight_map"]["lm_head.weight"] = index["weight_map"]["model.embed_tokens.weight"]
    tensors = load_file(source / file)  # as Qwen's small models store their tied head
    save_file(
        tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, source / file, {"format": "pt"}
    )
    (source / "model.safetensors.index.json").write_text(json.dumps(index))

    out = rollgrad.train(tiny.run_keys(str(source), tmp_path / "run"), progress=False, **changes).out
    rollgrad.export(out, served := tmp_path / "served")
    assert layout(served) == layout(source) and len({file for file, *_ in layout(served).values()}) > 2
    assert {file.name for file in served.iterdir()} == {
        "rollgrad_export.json",
        *(file.name for file in source.iterdir()),
    }
    assert transformers.AutoConfig.from_pretrained(served).dtype == torch.bfloat16
    assert {file.stat().st_mode for file in served.iterdir()} == {(source / "LICENSE").stat().st_mode}


@pytest.mark.parametrize("changes", [{}, {"model.lora": {}}], ids=["all_weights", "lora"])
def test_a_multimodal_export_is_whole(changes, tmp_path):
    source = multimodal_checkpoints.save(tmp_path / "source", "qwen3_5", torch.bfloat16)
    result = rollgrad.train(tiny.run_keys(source, tmp_path / "run") | KEPT, progress=False, **changes)
    assert rollgrad.export(result.out, tmp_path / "served", step=1)["rounding/mean_abs"] < 0.1
    assert layout(tmp_path / "served") == layout(source) and (tmp_path / "served" / "preprocessor_config.json").exists()
    load(tmp_path / "served", transformers.AutoModelForImageTextToText)


def test_an_adapter_loads_in_peft(keys, tmp_path):
    result, logits = train_watching(keys, **{"model.lora": {}})
    rollgrad.export(result.out / "checkpoints" / "step-000001", tmp_path / "adapter", adapter=True)
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(tiny.logits(loaded), logits[1])
    assert rollgrad.export(result.out, tmp_path / "adapter", adapter=True, dtype="bfloat16")["rounding/mean_abs"] > 0
    with safe_open(tmp_path / "adapter" / "adapter_model.safetensors", "pt") as tensors:
        assert {tensors.get_slice(name).get_dtype() for name in tensors.keys()} == {"BF16"}  # noqa: SIM118


def test_it_says_how_far_rounding_moved_the_log_probs_and_warns_if_that_erases_the_run(tmp_path):
    source = tiny.save(tmp_path / "source", tiny.model("llama").bfloat16())
    result = rollgrad.train(tiny.run_keys(source, tmp_path / "run"), update={"lr": 1e-6}, progress=False)
    done = CliRunner().invoke(app, ["export", str(result.out), str(served := tmp_path / "served")])
    assert "may have erased much of what was learned. Export with --dtype float32" in done.output
    assert "Step 2 is in" in done.output and "rounding moved the log-probs by" in done.output

    tokenizer, models, shifts = tiny.tokenizer(), (result.model, load(served)), []
    for line in rows(result.out, "samples.jsonl"):
        prompt, ids = tokenizer.encode(line["prompt"]), tokenizer.encode(line["completion"], add_special_tokens=False)
        with torch.no_grad():
            a, b = (m(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(1) for m in models)
        shifts += (a - b)[range(len(ids)), ids].abs().tolist()
    record = json.loads((served / "rollgrad_export.json").read_text())
    assert record["rounding/mean_abs"] == pytest.approx(sum(shifts) / len(shifts), rel=0.02)
    done = CliRunner().invoke(app, ["export", str(result.out), str(served), "--dtype", "float32"])
    assert done.exit_code == 0 and "erased" not in done.output


def test_a_model_that_was_passed_from_python_exports_from_its_run_alone(keys, tmp_path):
    keys |= {"model.name": tiny.model("llama", seed=4), "tokenizer": tiny.tokenizer(), "log.samples": 0}
    keys["model.name"].model.embed_tokens.requires_grad_(False)
    result, logits = train_watching({}, **keys)
    assert rollgrad.export(result.out, tmp_path / "served", step=1)["measured_on"] == "random tokens"
    torch.testing.assert_close(tiny.logits(load(tmp_path / "served")), logits[1])
    shutil.rmtree(result.out / "model")
    with pytest.raises(UserError, match="run it again with steps=2"):
        rollgrad.export(result.out, tmp_path / "served")


def test_an_adapter_whose_base_has_changed_is_neither_exported_nor_evaluated(tmp_path):
    source = tiny.save(tmp_path / "source", tiny.model("llama"))
    out = rollgrad.train(tiny.run_keys(source, tmp_path / "run") | KEPT, model={"lora": {}}, progress=False).out
    tiny.save(source, tiny.model("llama", seed=1))
    for step in (1, 2):
        with pytest.raises(UserError, match="is not the base that"):
            rollgrad.export(out, tmp_path / "served", step=step)
        with pytest.raises(UserError, match="is not the base that"):
            rollgrad.evaluate(out, step=step, data={"eval": ["why"]}, rewards=[tiny.vowels])


def test_training_is_measured_only_from_files_that_hold_what_the_run_began_with(keys, llama, tmp_path):
    keys |= {"model.name": load(llama), "model.tokenizer": tiny.tokenizer()}
    first, second = (rollgrad.train(keys, out=tmp_path / name, progress=False).out for name in ("first", "second"))
    assert rollgrad.export(first, tmp_path / "served")["training/mean_abs"] > 0
    assert rollgrad.export(second, tmp_path / "served")["training/mean_abs"] is None


def test_an_old_evaluation_is_not_shown_as_the_last_steps(keys, capsys):
    rollgrad.train(keys, data={"train": keys["data"], "eval": ["why"]})
    assert "After training" in capsys.readouterr().out
    rollgrad.train(keys, steps=3)
    assert "At step 2:" in (shown := capsys.readouterr().out) and "After training" not in shown


def test_an_export_that_is_refused_changes_nothing(keys, llama, tmp_path):
    out = rollgrad.train(keys | KEPT, progress=False).out
    zero_the_middle(out / "checkpoints" / "step-000001" / "weights-00000.safetensors")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "config.json").write_text("mine")
    before = contents(tmp_path), contents(llama)
    for run, folder, options, message in [
        (out, "new", {"step": 7}, "has not kept step 7. Choose from: 1, 2"),
        (out, "new", {"step": "first"}, "Give a number, best or last"),
        (out, "new", {"step": "best"}, "trained without checkpoint.best"),
        (out, "new", {"step": 1}, "is damaged"),
        (out, "new", {"adapter": True}, "has no adapter"),
        (out, "new", {"dtype": "int8"}, "no dtype to export in"),
        (out / "model", "new", {}, "holds no run.*Did you mean"),
        (out, "notes", {}, "could be lost"),
        (out, "run/model", {}, "a part of the run"),
        (out, llama, {}, "Name a new folder"),
    ]:
        with pytest.raises(UserError, match=message):
            rollgrad.export(run, tmp_path / folder, **options)
    assert (contents(tmp_path), contents(llama)) == before and not (tmp_path / "new").exists()


@pytest.mark.parametrize("changes", [{}, {"model.lora": {}}], ids=["all_weights", "lora"])
def test_eval_takes_a_run_a_checkpoint_or_a_step_and_repeats_the_logged_result(keys, changes, tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": "a cat"}\n{"prompt": "why"}')
    keys |= {"data": {"train": keys["data"], "eval": tmp_path / "p.jsonl"}, "eval.every": 1, "update.lr": 0.03}
    result, _ = train_watching(keys | changes, steps=3, **{"checkpoint.best": "-reward/mean"})
    logged = [{key: value for key, value in row.items() if key != "step"} for row in result.evaluations]
    assert len({row["reward/mean"] for row in logged}) > 2
    first = result.out / "checkpoints" / "step-000001"
    assert rollgrad.evaluate(result.out) == logged[3]
    assert rollgrad.evaluate(first) == rollgrad.evaluate(keys, model={"name": first}) == logged[1]
    assert rollgrad.evaluate(keys, step=2) == logged[2]
    done = CliRunner().invoke(app, ["eval", str(result.out), "--step", "best", "--json"])
    assert json.loads(done.stdout) == logged[result.best_step]
    assert rollgrad.export(result.out, tmp_path / "served", step="best")["step"] == result.best_step


def test_a_branch_with_the_same_keys_is_the_same_run_and_leaves_its_parent_alone(keys, tmp_path):
    keys |= KEPT | {"steps": 4, "objective.anchors.start.coef": 0.1, "rollout.max_staleness": 1}
    parent = rollgrad.train(keys).out
    before, branch = contents(parent), {"branch_from": parent / "checkpoints" / "step-000002", "out": tmp_path / "b"}
    rollgrad.train(keys, **branch, steps=3)
    assert outcome(rollgrad.train(keys, **branch).out) == outcome(parent)
    assert contents(parent) == before and checkpoints(tmp_path / "b") == [2, 3, 4]


def test_a_branch_may_change_its_data_rewards_and_algorithm_but_not_its_weights(keys, tmp_path, caplog):
    demonstrations = [row | {"completion": "aeiou"} for row in keys["data"]]
    parent = rollgrad.train(keys, algorithm="sft", data=demonstrations)
    branch = keys | {"branch_from": parent.out, "out": tmp_path / "b", "steps": 3}
    with pytest.raises(UserError, match=r"has model\.lora.*rollgrad export"):
        rollgrad.train(branch, model={"lora": {}})
    with pytest.raises(UserError, match="Raise steps"):
        rollgrad.train(branch, steps=2)
    for step in ("step-000002", "best"):
        with pytest.raises(UserError, match="name it in branch_from"):
            rollgrad.train(keys, model={"name": parent.out / "checkpoints" / step}, out=tmp_path / "b")
    result = rollgrad.train(branch, algorithm="dppo", data=["so", "no"], seed=1)
    assert result.metrics[:2] == parent.metrics and "reward/mean" in result.metrics[2]
    assert re.search("The branch goes on from step 2, with changes to .*objective.surrogate", caplog.text)
    with pytest.raises(UserError, match="another experiment"):
        rollgrad.train(branch, algorithm="dppo", data=["so", "on"], seed=1, steps=4)
