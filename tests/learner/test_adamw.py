"""AdamW with moments in float32 and in 8 bits, against torch's."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import rollgrad
from rollgrad.config.schema import UpdateConfig
from rollgrad.learner import adamw
from rollgrad.learner.optimizer import Optimizer
from rollgrad.models.sharding.layout import Sharding
from rollgrad.parallel import Mesh
from rollgrad.storage.checkpoints import Checkpoints
from rollgrad.storage.quantized import QuantizedShard
from tests.plain import tiny
from tests.plain.forked_ranks import on_two_ranks
from tests.plain.pretend_cuda import pretend_cuda
from tests.plain.replaying import distance, make_lines, replay, replaying

MODEL = tiny.model("llama", intermediate_size=141)  # whose MLP is large enough for 8 bits, and ends within a block
EIGHT_BIT = {"update": {"optimizer": "adamw_8bit", "lr": 1e-3}}
PPO = {"objective": {"advantage": {"baseline": "gae"}}}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(adamw, "_CHUNK", {"cpu": 1024, "cuda": 2048})


def optimizer_of(parts, **settings):
    parts = {name: (module, Sharding(Mesh())) for name, module in parts.items()}
    return Optimizer(UpdateConfig(max_grad_norm=None, **settings), parts, Mesh())


def errors_from_torch(device, **settings):
    """Of 20 steps with two rates and weight decay, for each weight, relative to its update."""
    torch.manual_seed(0)
    start = nn.ModuleDict({"policy": nn.Linear(70, 90), "value_head": nn.Linear(5000, 1)})
    start.policy.weight.data = start.policy.weight.data.T.contiguous().T
    ours, theirs = copy.deepcopy(start).to(device), copy.deepcopy(start)
    optimizer = optimizer_of(ours, lr=1e-2, value_lr=1e-3, weight_decay=2.0, **settings)
    groups = [{"params": theirs.policy.parameters(), "lr": 1e-2}, {"params": theirs.value_head.parameters()}]
    reference = torch.optim.AdamW(groups, lr=1e-3, weight_decay=2.0, fused=True)
    means = [torch.randn_like(weight) for weight in start.parameters()]
    for _ in range(20):
        for own, other, mean in zip(ours.parameters(), theirs.parameters(), means, strict=True):
            other.grad = mean + torch.randn_like(mean)
            own.grad = other.grad.clone().to(device)
        optimizer.step(1.0)
        reference.step()
    weights = zip(*(module.state_dict().values() for module in (start, ours, theirs)), strict=True)
    return [float((own.cpu() - other).norm() / (other - first).norm()) for first, own, other in weights]


def test_in_float32_it_is_torchs_adamw():
    assert errors_from_torch("cpu") == [0, 0, 0, 0]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_in_8_bits_it_tracks_torchs_adamw_and_small_tensors_equal_it(device):
    adamw.codebooks()
    with pretend_cuda() if device == "cuda" else nullcontext():
        weight, bias, head, head_bias = errors_from_torch(device, optimizer="adamw_8bit")
    assert 0 < min(weight, head) <= max(weight, head) < 0.04
    assert bias == head_bias == 0


def test_in_8_bits_a_weight_with_no_gradient_stays_and_one_with_a_tiny_gradient_does_not_jump():
    layer = nn.Linear(4096, 1, bias=False)
    weight, optimizer = nn.init.zeros_(layer.weight)[0], optimizer_of({"policy": layer}, optimizer="adamw_8bit", lr=1.0)
    for step in range(2):
        optimizer.zero_gradients()
        layer.weight.grad[0, :2] = torch.tensor([1, 1e-4]) * (step == 0)
        optimizer.step(1.0)
    assert -2 < weight[0] < weight[1] < -1
    assert not weight[2:].any()


def test_the_codebook_gives_each_value_about_its_nearest_code():
    torch.manual_seed(0)
    values = torch.randn(1000) * 10 ** -(6 * torch.rand(1000))
    for codebook, given in zip(adamw.codebooks(), (values, values.abs()), strict=True):
        codes, absmax = codebook.encode(given)
        assert absmax.tolist() == [block.abs().max() for block in given.split(256)]
        candidates = absmax.repeat_interleave(256)[:1000, None] * codebook.values
        least = (candidates - given[:, None]).abs().amin(1)
        assert ((codebook.decode(codes, absmax) - given).abs() <= least + given.abs() / 128).all()


@pytest.mark.parametrize("keys", [{}, PPO, {"model": {"lora": {"rank": 32}}}], ids=["grpo", "ppo", "lora"])
def test_training_in_8_bits_follows_training_in_float32(keys):
    lines = [line | {"step": step} for line in make_lines(MODEL) for step in (1, 2, 3, 4)]
    start = replaying(MODEL, lines, keys).model
    expected, got = (replay(MODEL, lines, keys | update)[0] for update in ({"update": {"lr": 1e-3}}, EIGHT_BIT))
    assert 0 < distance(start, got, expected) < 0.05


def moments(trainer):
    """This rank's shard of each moment in float32, with its place."""
    decoded = {}
    for name, shard in trainer.state().tensors["optimizer"].items():
        if isinstance(shard, QuantizedShard):
            decoded[name] = shard.codebook.decode(shard.local.view(-1), shard.absmax).view_as(shard.local), shard.slices
    return decoded


def test_a_checkpoint_in_8_bits_resumes_bit_for_bit_and_opens_in_other_layouts(tmp_path):
    # LoRA's matrices of one row leave the second rank an empty shard.
    wide = tiny.model("llama", intermediate_size=4099, hidden_size=8, num_hidden_layers=1)
    runs = {"full": (MODEL, PPO), "lora": (wide, {"model": {"lora": {"rank": 1}}})}
    lines = make_lines(MODEL, steps=3)

    def step(trainer):
        trainer.update(trainer.score(trainer.collect()))

    def trainer_and_folder(run, name, tensor):
        model, keys = runs[run]
        trainer = replaying(model, lines, keys | EIGHT_BIT | {"parallel": {"tensor": tensor}})
        return trainer, Checkpoints(tmp_path / f"{run}-{name}", trainer._learner.mesh)

    def restored(run, name, tensor=1):
        trainer, checkpoints = trainer_and_folder(run, name, tensor)
        trainer.restore(checkpoints.load(2))
        return trainer

    def check_resuming(run, name, tensor=1):
        trainer, checkpoints = trainer_and_folder(run, name, tensor)
        step(trainer), step(trainer)
        checkpoints.save(trainer.state(), keep=1)
        saved, resumed = moments(trainer), restored(run, name, tensor)
        step(trainer), step(resumed)
        for name, shard in trainer.state().tensors["weights"].items():
            assert torch.equal(shard.local, resumed.state().tensors["weights"][name].local)
        return saved

    def check_moments(run, trainer):
        assert expected[run]
        for name, (whole, _) in expected[run].items():
            local, slices = moments(trainer)[name]
            assert (local - whole[slices]).norm() <= 0.05 * whole[slices].norm()

    expected = {run: check_resuming(run, "one") for run in runs}
    layouts = [("full", 1), ("full", 2), ("lora", 1)]

    def work():
        for run, tensor in layouts:
            check_moments(run, restored(run, "one", tensor))
            check_resuming(run, f"two-{tensor}", tensor)
        check_moments("full", restored("full", "two-1", tensor=2))

    on_two_ranks(work, tmp_path)
    for run, tensor in layouts:
        check_moments(run, restored(run, f"two-{tensor}"))


def test_a_policy_learns_with_only_weights_whose_moments_are_in_8_bits(keys):
    model = copy.deepcopy(MODEL)
    for weight in model.parameters():
        weight.requires_grad_(weight.numel() >= adamw.MIN_8BIT_ELEMENTS)
    keys |= {"model": {"name": model, "tokenizer": tiny.tokenizer(), "dtype": "float32"}, "steps": 12}
    keys |= {"update": {"optimizer": "adamw_8bit", "lr": 2e-2}, "rollout": {"prompts": 4, "group_size": 8}}
    rewards = [row["reward/mean"] for row in rollgrad.train(keys).metrics]
    assert rewards[-1] > 3 * rewards[0] > 0
