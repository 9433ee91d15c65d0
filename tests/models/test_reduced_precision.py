"""Matmuls that round: TF32, and bfloat16 arithmetic."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rollgrad
from rollgrad.models import probe
from tests.plain import tiny

aten = torch.ops.aten


class Tf32(TorchDispatchMode):
    """Gives each matmul's result the error of TF32. As with cuBLAS, that error depends on the shapes."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func in (aten.mm.default, aten.addmm.default, aten.bmm.default) and result.dtype == torch.float32:
            return result * (1 + 3e-4 * torch.randn_like(result))
        return result


def test_under_tf32_a_good_model_takes_the_fast_paths_and_a_leaky_one_does_not(caplog):
    torch.manual_seed(0)
    good, leaky = tiny.model("llama"), tiny.model("mamba")
    with Tf32():
        model = probe(good, torch.float32, key="model")
        assert (model.layout, bool(model.head), caplog.text) == ("packed", True, "")
        assert probe(leaky, torch.float32, key="model").layout == "padded"


def test_in_bfloat16_no_micro_batch_allocates_the_heads_whole_gradient(keys, tmp_path):
    vocabulary, width = 60_000, 32
    folder = tiny.save(tmp_path / "m", tiny.model("llama", vocab_size=vocabulary, num_hidden_layers=1))
    keys |= {"model": {"name": folder, "dtype": "bfloat16", "device": "cpu"}}
    keys |= {"rollout": {"prompts": 1, "group_size": 6}, "rewards": [lambda prompts, **_: list(range(6))]}

    def allocations(micro_batch_tokens):
        with rollgrad.Trainer(keys | {"update.micro_batch_tokens": micro_batch_tokens}) as trainer:
            batch = trainer.score(trainer.collect())
            with torch.profiler.profile(profile_memory=True) as profile:
                assert trainer.update(batch)["grad_norm"] > 0
        return sum(event.self_cpu_memory_usage == 4 * vocabulary * width for event in profile.events())

    assert 0 < allocations(16) == allocations(1000)
