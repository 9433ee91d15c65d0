"""Models that the user has loaded, and the arguments of the Python interface."""

import copy
import gc
import json
import logging
import threading

import peft
import pytest
import torch
import transformers

import rollgrad
from rollgrad import UserError
from tests.plain import tiny
from tests.plain.replaying import flat

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
load = transformers.AutoModelForCausalLM.from_pretrained


def train(keys, model, **changes):
    return rollgrad.train(keys, **{"model.name": model, "steps": 1} | changes, progress=False)


def state(model):
    """All that can be seen of a model."""
    tensors = (*model.named_parameters(), *model.named_buffers())
    return (
        [(name, x.dtype, x.device, x.requires_grad, x.data_ptr(), x.grad, x.tolist()) for name, x in tensors],
        [(name, type(module), module.training, sorted(vars(module))) for name, module in model.named_modules()],
        (model.config.to_dict(), model.config._attn_implementation),
    )


def test_a_model_trained_with_lora_is_not_trained_again_as_a_plain_one(keys, llama, tmp_path):
    model = load(llama)
    train(keys, model, **{"model.lora": {}})
    with pytest.raises(UserError, match="still has the LoRA adapter"):
        train(keys, model, out=tmp_path / "second")


def test_a_second_run_with_the_same_lora_goes_on_from_the_first(keys, llama, tmp_path):
    model = load(llama)
    trained = tiny.logits(train(keys, model, **{"model.lora": {}}).model)
    second = train(keys, model, out=tmp_path / "second", **{"model.lora": {}, "update.lr": 0})
    torch.testing.assert_close(tiny.logits(load(second.out / "model")), trained)


@pytest.mark.parametrize("again", ["model", "result.model"])
def test_a_run_that_added_lora_is_extended(keys, llama, tmp_path, again):
    whole, model = train(keys, load(llama), steps=2, out=tmp_path / "whole", **{"model.lora": {}}), load(llama)
    first = train(keys, model, **{"model.lora": {}})
    extended = train(keys, model if again == "model" else first.model, steps=2, **{"model.lora": {}})
    assert torch.equal(flat(extended.model), flat(whole.model))


def test_lora_on_a_model_that_was_trained_before_reloads_with_that_training(keys, llama, tmp_path):
    result = train(keys, train(keys, load(llama)).model, out=tmp_path / "second", **{"model.lora": {}})
    saved = peft.AutoPeftModelForCausalLM.from_pretrained(result.out / "model")
    torch.testing.assert_close(tiny.logits(saved), tiny.logits(result.model))


def named_adapter(folder):
    model = tiny.adapted(folder)
    model.add_adapter("second", peft.LoraConfig(r=3, target_modules=["o_proj"]))
    model.set_adapter("second")
    return model


def unfrozen_norm(folder):
    model = tiny.adapted(folder)
    model.get_base_model().model.norm.requires_grad_(True)
    return model


def added_by_transformers(folder):
    model = load(folder)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    return model


def without_its_wrapper(folder):
    return tiny.adapted(folder).get_base_model()


@pytest.mark.parametrize("make", [named_adapter, unfrozen_norm, added_by_transformers, without_its_wrapper])
def test_any_form_of_adapter_reloads_as_it_was_trained(keys, llama, make):
    result = train(keys, make(llama), **{"objective.anchors.base.model": "base"})
    saved = peft.AutoPeftModelForCausalLM.from_pretrained(result.out / "model")
    torch.testing.assert_close(tiny.logits(saved), tiny.logits(result.model))
    assert sum(tensor.numel() for tensor in tiny.stored_tensors(result.out / "model").values()) < 1000


@pytest.mark.parametrize(("make", "lora"), [(load, {}), (tiny.adapted, None)])
def test_the_adapter_of_a_compiled_model_reloads_as_it_was_trained(keys, llama, make, lora):
    model = make(llama)
    result = train(keys, torch.compile(model, backend="eager"), **{"model.lora": lora})
    torch.testing.assert_close(tiny.logits(load(result.out / "model")), tiny.logits(model))


def test_a_model_whose_lora_was_merged_trains_the_adapter_that_it_got_next(keys, llama, tmp_path):
    model = train(keys, load(llama), **{"model.lora": {}}).model.merge_and_unload()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    assert train(keys, model, out=tmp_path / "second").model is model


class Recorder:
    def __init__(self):
        self.lock, self.calls = threading.Lock(), 0

    def hook(self, module, inputs, output):
        self.calls += 1
        module.last_output = output


@pytest.mark.parametrize("role", ["trained", "with_lora", "evaluated", "anchor"])
def test_a_models_hooks_need_not_be_copyable_and_still_report(keys, llama, role):
    model, recorder = load(llama), Recorder()
    model.model.norm.register_forward_hook(recorder.hook)
    model(torch.tensor([[1, 5]]))
    if role == "evaluated":
        rollgrad.evaluate(keys, **{"model.name": model, "data.eval": keys["data"], "eval.samples": 1})
    elif role == "anchor":
        train(keys, llama, **{"objective.anchors.a.model": model})
    else:
        train(keys, model, **{"model.lora": {} if role == "with_lora" else None})
    assert recorder.calls > 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluate_without_gradients_takes_the_fast_path(keys, llama, caplog, mode):
    model = load(llama, dtype=torch.bfloat16)
    with mode():
        rollgrad.evaluate(keys, **{"model.name": model, "data.eval": keys["data"], "eval.samples": 1})
    assert "plain path" not in caplog.text


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["peft", "bfloat16"])
def test_evaluate_scores_a_loaded_model_as_its_files_and_leaves_it_as_it_was(keys, llama, tmp_path, kind, dtype):
    folder = tmp_path / "model"
    if kind == "peft":
        tiny.adapted(llama).save_pretrained(folder)
        model = peft.PeftModel.from_pretrained(load(llama), folder)
    else:
        model = load(tiny.save(folder, load(llama).bfloat16())).train()
    keys |= {"data.eval": keys["data"], "eval.samples": 2, "model.dtype": dtype}
    before = state(model)
    assert rollgrad.evaluate(keys, **{"model.name": model}) == rollgrad.evaluate(keys, **{"model.name": folder})
    assert state(model) == before


@pytest.mark.parametrize("progress", [False, True])
def test_evaluate_takes_progress(keys, capsys, progress):
    rollgrad.evaluate(keys, progress=progress, **{"data.eval": keys["data"], "eval.samples": 1})
    assert ("pass@1" in capsys.readouterr().out) == progress


def test_a_loaded_anchor_and_reward_model_are_left_as_they_were(keys, llama):
    anchor = load(llama, dtype=torch.bfloat16).train()
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(llama, num_labels=1).train()
    before = state(anchor), state(judge)
    train(keys, llama, rewards=[judge], **{"objective.anchors.a.model": anchor})
    assert (state(anchor), state(judge)) == before


def test_lora_does_not_leave_a_loaded_base_cast(keys, llama):
    model = train(keys, load(llama, dtype=torch.bfloat16), **{"model.lora": {}}).model
    assert {(weight.requires_grad, weight.dtype) for weight in model.parameters()} == {
        (False, torch.bfloat16),
        (True, torch.float32),
    }
    assert tiny.logits(model).isfinite().all()


@pytest.mark.parametrize("source", ["folder", "modules_to_save"])
def test_a_model_trained_with_lora_in_bfloat16_runs_without_autocast(keys, llama, source):
    model = llama if source == "folder" else tiny.adapted(llama, dtype=torch.bfloat16, modules_to_save=["lm_head"])
    result = train(keys, model, **{"model.lora": {}, "model.dtype": "bfloat16"})
    saved = peft.AutoPeftModelForCausalLM.from_pretrained(result.out / "model")
    torch.testing.assert_close(tiny.logits(result.model), tiny.logits(saved), rtol=0, atol=0.1)


def test_a_run_that_is_refused_leaves_the_model_untrained_and_uncast(keys, llama):
    model = load(llama, dtype=torch.bfloat16)
    before = [(name, weight.dtype, weight.requires_grad) for name, weight in model.named_parameters()]
    with pytest.raises(UserError, match="no folder"):
        train(keys, model, **{"model.lora": {}, "objective.anchors.a.model": "./nowhere"})
    assert [(name, weight.dtype, weight.requires_grad) for name, weight in model.named_parameters()] == before


def test_a_trainer_that_is_never_closed_keeps_its_training(keys, llama):
    model = load(llama)
    trainer = rollgrad.Trainer(keys, **{"model.name": model, "model.lora": {}})
    trainer.update(trainer.score(trainer.collect()))
    trained = tiny.logits(model)
    del trainer
    gc.collect()
    assert torch.equal(tiny.logits(model), trained)


@pytest.mark.parametrize("lora", [None, {}])
def test_the_policy_object_as_an_anchor_is_the_initial_anchor_when_the_run_is_extended(keys, llama, tmp_path, lora):
    def anchored(anchor):
        return {"model.lora": lora, "objective.anchors.start": {"model": anchor, "coef": 0.5}}

    whole, model = train(keys, llama, steps=2, out=tmp_path / "whole", **anchored("initial")), load(llama)
    train(keys, model, **anchored(model))
    extended = train(keys, model, steps=2, **anchored(model))
    assert extended.metrics[1]["kl/start"] == whole.metrics[1]["kl/start"] > 1e-5


def test_a_checkpoint_from_before_that_anchor_was_saved_still_resumes(keys, llama):
    def run(steps):
        model = load(llama)
        return train(keys, model, steps=steps, **{"objective.anchors.start.model": model})

    file = run(1).out / "checkpoints/step-000001/state.json"
    record = json.loads(file.read_text())
    record["numbers"].pop("policy_as_anchor", None)
    files = {name: kind for name, kind in record["files"].items() if kind != "initial"}
    file.write_text(json.dumps({name: record[name] for name in ("step", "numbers")} | {"format": 1, "files": files}))
    assert run(2).metrics[1]["kl/start"] > 1e-5


def test_an_anchor_that_is_also_the_critic_is_refused(keys, llama):
    model = load(llama)
    both = {"algorithm": "ppo", "objective.advantage.critic": model}
    with pytest.raises(UserError, match="so it would move"):
        train(keys, llama, **both, **{"objective.anchors.a.model": model})
    train(keys, llama, **both, **{"objective.anchors.a.model": copy.deepcopy(model)})


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"out": "elsewhere", "checkpoint": {"every": 50}}, "out, checkpoint.every."),
        (
            {"log.tensorboard": True, "log.wandb": "mine", "rollout.save": True},
            "rollout.save, log.tensorboard, log.wandb.",
        ),
        ({"log.wandb": False, "checkpoint.every": None, "log.top_k": 2}, None),
    ],
)
def test_a_trainer_says_once_which_keys_it_ignores(keys, caplog, given, named):
    del keys["out"]
    with caplog.at_level(logging.WARNING), rollgrad.Trainer(keys, **given) as trainer:
        trainer.update(trainer.score(trainer.collect()))
    assert caplog.text.count("ignores") == caplog.text.count(f"ignores {named}") == (named is not None)


def test_a_recipe_gives_a_trainer_nothing_to_say(keys, caplog):
    del keys["out"]
    rollgrad.Trainer("quickstart", **keys | {"data.eval": None}).close()
    assert "ignores" not in caplog.text
