"""Running out of memory, estimating it, and not gathering any."""

import gc
import sys
import tracemalloc
from unittest import mock

import pytest
import torch

import rollgrad
from rollgrad import UserError
from rollgrad.config import parse_keywords, resolve
from rollgrad.engines.builtin.kv_cache import KVCache
from rollgrad.models.spec import model_spec
from rollgrad.preflight.memory import estimate
from tests.plain import tiny
from tests.plain.replaying import flat

UPDATE = {"update": {"optimizer": "sgd", "lr": 0.1, "epochs": 2, "micro_batch_tokens": 60}, "steps": 1}
ERRORS = [
    torch.OutOfMemoryError("CUDA out of memory."),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes."),
]


def trained(keys, refuses=None, **changes):
    """One step, in which `refuses(rows, phase)` may raise whenever a layer runs."""
    with rollgrad.Trainer(keys, model=tiny.model("llama"), tokenizer=tiny.tokenizer(), **UPDATE, **changes) as trainer:
        phase = "sample"

        def hook(module, inputs, output):
            rows = output.shape[:-1].numel()
            refuses(rows, phase)
            if output.requires_grad:
                output.register_hook(lambda _: refuses(rows, "backward"))

        for model in (trainer._policy, *(anchor.model for anchor in trainer._learner.anchors)) if refuses else ():
            model.hf_model.model.layers[0].register_forward_hook(hook)
        rollout, phase = trainer.collect(), "score"
        scored, phase = trainer.score(rollout), "forward"
        return trainer.update(scored), flat(trainer.model) - flat(tiny.model("llama"))


@pytest.mark.parametrize("error", ERRORS, ids=["cuda", "cpu"])
@pytest.mark.parametrize("where", ["sample", "score", "forward", "backward"])
def test_running_out_of_memory_starts_over_with_smaller_batches_and_the_same_update(keys, where, error, caplog):
    calls = []

    def refuses(rows, phase):
        calls.extend([rows] * (phase == where))
        # Not in the first micro-batch, so that some of the gradient has been added up by then.
        if phase == where and len(calls) > 1 and rows > (4 if where == "sample" else 22):
            raise error

    changes = {"objective.anchors.start.coef": 0.1, "data": ["a", "b", "c"]}
    (expected_metrics, expected), (metrics, update) = trained(keys, **changes), trained(keys, refuses, **changes)
    assert "ran out of memory" in caplog.text
    assert (update - expected).norm() < 1e-4 * expected.norm()
    for name in ("loss", "entropy", "grad_norm"):
        assert metrics[name] == pytest.approx(expected_metrics[name], rel=1e-4)


@pytest.mark.parametrize(("where", "message"), [("forward", "activation_checkpointing"), ("sample", "one sequence")])
def test_a_sequence_that_does_not_fit_alone_says_what_to_change(keys, where, message):
    def refuses(rows, phase):
        if phase == where:
            raise ERRORS[0]

    with pytest.raises(UserError, match=message):
        trained(keys, refuses)


def test_any_other_error_is_not_retried(keys):
    refuses = mock.Mock(side_effect=RuntimeError("shapes differ"))
    with pytest.raises(RuntimeError, match="shapes differ"):
        trained(keys, refuses)
    assert refuses.call_count == 1


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
def test_the_estimate_has_the_weights_moments_anchors_and_gradients_that_a_run_holds(keys, family, lora, tmp_path):
    keys |= {"model": {"name": tiny.save(tmp_path / "m", tiny.model(family)), "lora": lora, "dtype": "float32"}}
    config = resolve([parse_keywords(keys | {"objective.anchors.start": {}})])
    memory = estimate(
        config, model_spec(config.model.name, "", False, config.model.lora), 10, torch.device("cpu"), torch.float32, 1
    )
    with rollgrad.Trainer(keys) as trainer:
        weights = list(trainer.model.parameters())
        moments = sum(shard.local.nbytes for name, shard in trainer._learner.optimizer.state().items() if "exp" in name)
    trains = sum(weight.nbytes for weight in weights if weight.requires_grad)
    expected = {"weights": sum(w.nbytes for w in weights), "optimizer": moments, "anchors": trains, "reward models": 0}
    assert {name: memory.persistent[name] for name in expected} == expected
    assert memory.learning["gradients"] == trains


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
@pytest.mark.parametrize(("new_tokens", "micro_batch"), [(8, "auto"), (40, "auto"), (40, 100)])
def test_the_estimate_is_close_to_the_activations_and_the_cache_that_a_step_holds(
    keys, family, new_tokens, micro_batch, tmp_path
):
    model = tiny.model(family, eos_token_id=None)
    model.save_pretrained(tmp_path / "m")
    tokenizer = tiny.tokenizer()
    tokenizer.eos_token = None  # every completion then has the length that the estimate assumes
    keys |= {"model": {"name": str(tmp_path / "m"), "tokenizer": tokenizer, "dtype": "float32"}}
    keys |= {"data": [letter * 19 for letter in "cde"], "rewards": [lambda prompts, **_: list(range(len(prompts)))]}
    keys |= {"sampling": {"max_new_tokens": new_tokens}, "update": {"micro_batch_tokens": micro_batch}}
    spec = model_spec(keys["model"]["name"], "", False)
    memory = estimate(resolve([parse_keywords(keys)]), spec, 20, torch.device("cpu"), torch.float32, 1)

    with rollgrad.Trainer(keys) as trainer:
        with mock.patch.object(KVCache, "resize", autospec=True, side_effect=KVCache.resize) as resize:
            batch = trainer.score(trainer.collect())
        cache = max(call.args[0].page_bytes * call.args[1] for call in resize.call_args_list)
        weights, saved = {weight.untyped_storage().data_ptr() for weight in trainer.model.parameters()}, [{}]

        def save(tensor):
            if (storage := tensor.untyped_storage()).data_ptr() not in weights:
                saved[-1][storage.data_ptr()] = storage.nbytes()
            return tensor.detach()

        trainer.model.get_input_embeddings().register_forward_pre_hook(lambda *_: saved.append({}))
        with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
            trainer.update(batch)
    activations = max(sum(micro.values()) for micro in saved)
    assert cache <= memory.sampling["KV cache"] <= 1.15 * cache
    assert memory.learning["activations"] == pytest.approx(activations, rel=0.15)


def test_a_run_that_cannot_fit_is_warned_of_before_its_weights_are_loaded(keys, caplog):
    with (
        mock.patch("rollgrad.preflight.memory.free_bytes", return_value=2**20),
        mock.patch("rollgrad.run.trainer.build_policy", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        rollgrad.train(keys)
    assert "and 1.0 MB is free" in caplog.text


@pytest.mark.parametrize(("cache_gb", "warns"), [(1e-6, True), (1e-3, False), (1e6, False)])
def test_a_cache_too_small_for_one_sequence_is_warned_of_before_the_weights_are_loaded(keys, caplog, cache_gb, warns):
    with (
        mock.patch("rollgrad.run.trainer.build_policy", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        rollgrad.train(keys, **{"rollout.cache_gb": cache_gb})
    assert ("of cache, and rollout.cache_gb is" in caplog.text) == warns


def test_a_step_leaves_nothing_behind(keys):
    held = []

    def watches(completions, **_):
        if len(held) in (10, 40):
            gc.collect()
            sys._clear_type_cache()  # it keeps up to 4,096 of the attribute names that torch's C++ makes
            tensors = sum(type(x) is torch.Tensor for x in gc.get_objects())
            held.append((tensors, tracemalloc.get_traced_memory()[0]))
            tracemalloc.start()
        else:
            held.append(None)
        return tiny.vowels(completions)

    try:
        rollgrad.train(keys, rewards=[watches], steps=41, **{"objective.anchors.start": {}, "rollout.save": True})
    finally:
        tracemalloc.stop()
    assert held[40][0] == held[10][0]
    assert held[40][1] < 300_000
