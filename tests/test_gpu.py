"""The paths that only a CUDA device takes. `make gpu` runs these."""

import pytest
import torch

import rollgrad
from rollgrad import token_stats
from rollgrad.head import torch_kernels
from rollgrad.head.backend import backend_for
from rollgrad.models.attention import varlen
from tests.plain import tiny
from tests.plain.dense_head import Case
from tests.plain.replaying import SGD, check_against_reference, distance, make_lines, replay

pytestmark = pytest.mark.gpu

SAMPLING = {"temperature": 0.7, "top_p": 0.9}
OBJECTIVE = {"simko": {}, "correction": {}, "anchors": {"start": {"estimator": "exact", "coef": 0.3}}}


def test_the_triton_kernels_are_in_use_and_match_dense_autograd():
    assert backend_for(torch.device("cuda", 0), torch.float32).kernels is not torch_kernels
    Case(20, 20_000, seed=0, kl_views=("sampled", "raw"), softcap=6.0).check("cuda")


def test_bfloat16_logits_are_not_rounded():
    hidden, weight = (torch.randn(size, 256, device="cuda").bfloat16() for size in (300, 20_000))
    dense = (hidden.double() @ weight.double().T).log_softmax(1).diagonal()
    assert (token_stats(hidden, weight, torch.arange(300, device="cuda")).logprob - dense).abs().max() < 1e-3


def test_variable_length_attention_passes_its_probe():
    assert varlen.agrees(torch.device("cuda", 0), 8, 2, 64)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt2", "bloom"])
def test_the_update_matches_the_reference_in_float32_and_nearly_in_bfloat16(family, caplog):
    model = tiny.model(family)
    lines = make_lines(model, sampling=SAMPLING)
    keys = {"model": {"device": "cuda"}, "sampling": SAMPLING, "objective": OBJECTIVE, "update": SGD}
    reference = check_against_reference(model, lines, keys)
    rough, _ = replay(model, lines, keys | {"model": {"device": "cuda", "dtype": "bfloat16"}})
    assert distance(model, rough, reference.model) < 0.2
    assert "failed" not in caplog.text


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_decoding_with_cuda_graphs_agrees_with_the_learner(keys, dtype, tolerance, caplog):
    result = rollgrad.train(keys, model={"device": "cuda", "dtype": dtype}, sampling=SAMPLING | {"max_new_tokens": 40})
    assert max(row["mismatch/mean_abs"] for row in result.metrics) < tolerance
    assert "failed" not in caplog.text
