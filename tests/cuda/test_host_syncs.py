"""How often the host waits for the device: the counts of docs/performance.md."""

import pytest
import torch

from rollgrad.engines import Request, SamplingParams
from rollgrad.engines.builtin import BuiltinEngine
from rollgrad.head.sampling import Sampler
from rollgrad.models import probe
from tests.plain import tiny
from tests.plain.pretend_cuda import pretend_cuda

PER_GRAPH = 2  # torch's own before a capture, and the check of its first replay


@pytest.mark.parametrize(("sampler", "per_fetch"), [(Sampler(0.7), 1), (Sampler(0.7, 20, 0.9), 5)])
@pytest.mark.parametrize(("layers", "tokens"), [(1, 16), (2, 48)])
def test_decoding_fetches_once_after_the_prefill_and_once_for_16_tokens(sampler, per_fetch, layers, tokens):
    requests = [Request((1, 5, 9), 3, 1 + tokens, (0, 0), 0), Request((6,), 2, 1 + tokens, (0, 1), 1)]
    with pretend_cuda() as gpu:
        model = probe(tiny.model("llama", num_hidden_layers=layers).to("cuda"), torch.float32, key="model")
        gpu.syncs.clear()
        BuiltinEngine(model).generate(requests, SamplingParams(sampler, frozenset()), version=0)
    assert gpu.syncs.total() == PER_GRAPH + per_fetch * (1 + tokens // 16), gpu.syncs
