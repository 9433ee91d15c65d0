"""update.offload, on the pretend CUDA device."""

import pytest
import torch

from rollgrad.learner import adamw
from rollgrad.learner.offload import OffloadedWeights
from rollgrad.models.sharding.fsdp import local_tensor
from rollgrad.storage.checkpoints import Checkpoints
from tests.plain import tiny
from tests.plain.forked_ranks import on_two_ranks
from tests.plain.pretend_cuda import pretend_cuda
from tests.plain.replaying import flat, make_lines, replaying

MODEL = tiny.model("qwen2", intermediate_size=141, num_hidden_layers=1)
LINES = make_lines(MODEL, steps=2)
START, EXACT = {"coef": 0.5}, {"coef": 0.5, "estimator": "exact"}


def on_gpu(offload, objective, model=None, **update):
    update |= {"lr": 1e-2, "offload": offload}
    return replaying(
        MODEL, LINES, {"objective": objective, "update": update, "model": {"device": "cuda", **(model or {})}}
    )


def step(trainer):
    metrics = trainer.update(trainer.score(trainer.collect()))
    return {name: value for name, value in metrics.items() if not name.startswith(("time/", "tokens_per"))}


def allocated(model):
    """The names of the weights that have memory."""
    return {name for name, weight in model.module.named_parameters() if local_tensor(weight).untyped_storage().nbytes()}


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(adamw, "_CHUNK", {"cuda": 1024})
    adamw.codebooks()
    with pretend_cuda() as gpu:
        yield gpu


@pytest.mark.parametrize(
    ("optimizer", "objective", "model"),
    [
        ("adamw", {"anchors": {"a": START}}, {"dtype": "bfloat16"}),
        ("adamw_8bit", {"anchors": {"a": EXACT}, "advantage": {"baseline": "gae"}}, {}),
        ("adamw", {"anchors": {"a": EXACT, "b": START | {"model": "base"}}}, {"lora": {"rank": 2}}),
    ],
    ids=["grpo", "ppo in 8 bits", "lora"],
)
def test_it_changes_no_bit_and_resumes_with_or_without(gpu, optimizer, objective, model, tmp_path):
    plain, offloaded, resumed = (on_gpu(x, objective, model, optimizer=optimizer) for x in (False, True, True))
    assert step(plain) == step(offloaded)
    checkpoints = Checkpoints(tmp_path / "checkpoints", offloaded._learner.mesh)
    checkpoints.save(offloaded.state(), keep=1)
    for shard in resumed.state().tensors["initial"].values():
        shard.local.zero_()
    resumed.restore(checkpoints.load(1))
    plain.restore(checkpoints.load(1))
    assert step(plain) == step(offloaded) == step(resumed)
    assert torch.equal(flat(plain.model), flat(offloaded.model))
    assert torch.equal(flat(plain.model), flat(resumed.model))
    moments = [shard.local for name, shard in offloaded.state().tensors["optimizer"].items() if "exp_avg" in name]
    assert all(moment.is_pinned() for moment in moments)


def test_the_optimizer_brings_only_a_few_chunks_to_the_device(gpu):
    optimizer = on_gpu(True, {})._learner.optimizer
    optimizer.zero_gradients()
    optimizer._optimizer.register_step_pre_hook(lambda *_: torch.cuda.reset_peak_memory_stats())
    optimizer.step(1.0)
    assert 0 < gpu.peak_bytes - gpu.bytes < 5 * 4 * 1024 < optimizer.gradient_bytes / 3


def test_an_anchor_is_on_the_device_for_its_own_pass_and_only_its_head_for_exact_kl(gpu):
    teacher = tiny.model("qwen2", seed=3).to("cuda")
    before = flat(teacher)
    trainer = on_gpu(True, {"anchors": {"start": START, "teacher": EXACT | {"model": teacher}}})
    models = {"policy": trainer._policy} | {anchor.name: anchor.model for anchor in trainer._learner.anchors}
    seen = {}
    for name, model in models.items():
        model.layers[0].register_forward_pre_hook(
            lambda *_, name=name: seen.update({name: (allocated(models["start"]), allocated(models["teacher"]))})
        )
    step(trainer)
    start, whole = (set(dict(models[name].module.named_parameters())) for name in ("start", "teacher"))
    assert seen == {"start": (start, set()), "teacher": (set(), whole), "policy": (set(), {"lm_head.weight"})}
    assert not allocated(models["start"]) | allocated(models["teacher"])
    assert torch.equal(flat(teacher), before)


def test_on_a_cpu_it_does_nothing():
    trainer = replaying(MODEL, LINES, {"objective": {"anchors": {"a": START}}, "update": {"offload": True}})
    step(trainer)
    assert allocated(trainer._learner.anchors[0].model) == allocated(trainer._policy)


def test_sharded_anchors_are_offloaded_too(tmp_path):
    """FSDP cannot run on the pretend device, so these weights go from the CPU to the CPU."""
    anchors = {"a": START, "b": EXACT | {"model": tiny.save(tmp_path / "other", tiny.model("qwen2", seed=3))}}

    def work():
        for tensor in (1, 2):
            keys = {"objective": {"anchors": anchors}, "update": {"lr": 1e-2}, "parallel": {"tensor": tensor}}
            plain, offloaded = (replaying(MODEL, LINES, keys) for _ in range(2))
            learner = offloaded._learner
            learner.offloaded = OffloadedWeights([anchor.model for anchor in learner.anchors], [learner.policy])
            for _ in range(2):
                assert step(plain) == step(offloaded)
                assert not any(allocated(anchor.model) for anchor in learner.anchors)
            initial = [[s.local for s in each.state().tensors["initial"].values()] for each in (plain, offloaded)]
            torch.testing.assert_close(*initial, rtol=0, atol=0)

    on_two_ranks(work, tmp_path)
