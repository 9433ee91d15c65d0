"""How often the host waits for the device, and how many operations it launches: the counts of docs/performance.md."""

import pytest
import torch

from rollgrad import fast_paths
from rollgrad.engines import Request, SamplingParams
from rollgrad.engines.builtin import BuiltinEngine
from rollgrad.head.sampling import Sampler
from rollgrad.models import probe
from tests.plain import tiny
from tests.plain.on_cuda import ALL_METHODS, with_changes
from tests.plain.pretend_cuda import needs_paged_flash, pretend_cuda
from tests.plain.replaying import make_lines, replaying

PER_GRAPH = 2  # torch's own before a capture, and the check of its first replay
PER_STEP = 7  # to fetch per-token results, metrics and timings


@pytest.mark.parametrize(("sampler", "per_fetch"), [(Sampler(0.7), 1), (Sampler(0.7, 20, 0.9), 2)])
@pytest.mark.parametrize(("layers", "tokens"), [(1, 16), (2, 48)])
def test_decoding_fetches_once_after_the_prefill_and_once_for_16_tokens(sampler, per_fetch, layers, tokens):
    requests = [Request((1, 5, 9), 3, 1 + tokens, (0, 0), 0), Request((6,), 2, 1 + tokens, (0, 1), 1)]
    with pretend_cuda() as gpu:
        model = probe(tiny.model("llama", num_hidden_layers=layers).to("cuda"), torch.float32, key="model")
        gpu.syncs.clear()
        BuiltinEngine(model).generate(requests, SamplingParams(sampler, frozenset()), version=0)
    assert gpu.syncs.total() == PER_GRAPH + per_fetch * (1 + tokens // 16), gpu.syncs


def operations_per_token(layers, *disabled):
    """Those of one more decode step of a Qwen3 in bfloat16."""
    with pretend_cuda() as gpu, fast_paths.disabled(*disabled):
        engine = BuiltinEngine(probe(tiny.model("qwen3", num_hidden_layers=layers).to("cuda"), torch.bfloat16, key=""))
        counts = []
        for tokens in (3, 3, 4):
            gpu.operations.clear()
            engine.generate([Request((1, 5, 9), 3, tokens, (0,))], SamplingParams(Sampler(0.7, 20, 0.9)), version=0)
            counts.append(gpu.operations.total())
    return counts[2] - counts[1]


@needs_paged_flash
def test_a_qwen3_layer_decodes_in_22_operations():
    assert operations_per_token(2, "cuda_graphs") - operations_per_token(1, "cuda_graphs") == 22


def test_the_draw_is_inside_the_graph():
    assert operations_per_token(1) == 9  # four copies in, four out, and the next positions


def test_an_update_syncs_once_for_each_optimizer_step_and_never_for_a_micro_batch():
    def syncs(layers, micro_batch_tokens, epochs):
        model = tiny.model("llama", num_hidden_layers=layers)
        update = {"micro_batch_tokens": micro_batch_tokens, "epochs": epochs}
        keys = with_changes(ALL_METHODS, {"model": {"device": "cuda", "dtype": "bfloat16"}, "update": update})
        lines = make_lines(model, steps=2, sampling=keys["sampling"])
        with pretend_cuda() as gpu, replaying(model, lines, keys) as trainer:
            for _ in range(2):  # the first step checks kernels
                gpu.syncs.clear()
                trainer.update(trainer.score(trainer.collect()))
        return gpu.syncs

    small, large = syncs(1, 100, 1), syncs(2, 30, 2)
    assert (small.total(), large.total()) == (PER_STEP + 2, PER_STEP + 4), (small, large)
