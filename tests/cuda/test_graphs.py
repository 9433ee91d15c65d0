"""The builtin engine's CUDA graphs, on the pretend device."""

from unittest import mock

import pytest
import torch

from rollgrad.engines import Request, SamplingParams
from rollgrad.engines.builtin import BuiltinEngine
from rollgrad.head.sampling import Sampler
from rollgrad.models import probe
from tests.plain import tiny
from tests.plain.pretend_cuda import pretend_cuda

# Nine rows and then fewer, which takes two graphs.
REQUESTS = [Request((1, 5, 9), 7, 3, (0, 0), 0), Request((6,), 2, 6, (0, 1), 1)]


def generate(engine):
    completions = engine.generate(REQUESTS, SamplingParams(Sampler(top_p=0.9), frozenset()), version=0)
    return [(completion.completion_ids, completion.support) for completion in completions]


@pytest.fixture(scope="module")
def expected():
    return generate(BuiltinEngine(probe(tiny.model("llama"), torch.float32, key="model")))


@pytest.fixture
def gpu(expected):
    with pretend_cuda() as gpu:
        yield gpu


@pytest.fixture
def engine(gpu):
    return BuiltinEngine(probe(tiny.model("llama").to("cuda"), torch.float32, key="model"))


def test_graphs_sample_what_the_cpu_does_and_share_one_pool_and_one_stream(gpu, engine, expected, caplog):
    assert generate(engine) == expected
    first, second = gpu.captures
    assert first == second and gpu.calls["replay"] > 2 and not caplog.text


def test_a_sync_in_the_model_is_caught_in_the_capture_and_decoding_goes_on(gpu, engine, expected, caplog):
    with engine.model.layers[0].register_forward_hook(lambda *call: call[2].sum().item() and None):
        assert generate(engine) == generate(engine) == expected
    assert caplog.text.count("CUDA graphs failed") == 1 and "capturing" in caplog.text
    assert not gpu.calls["replay"]


def test_an_input_left_on_the_host_is_caught(engine):
    with (
        mock.patch("rollgrad.engines.builtin.scheduler.to_device", lambda values, _: torch.as_tensor(values)),
        pytest.raises(RuntimeError, match="same device"),
    ):
        generate(engine)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("no room"), RuntimeError("CUDA error: out of memory")])
def test_a_graph_that_does_not_fit_is_tried_again_in_the_next_rollout(gpu, engine, expected, error, caplog):
    def run_out(*_):
        if torch.cuda.is_current_stream_capturing():
            raise error

    with engine.model.layers[0].register_forward_hook(run_out):
        assert generate(engine) == expected
    assert len(gpu.captures) == 2 and not gpu.calls["replay"]  # one try for each batch size
    assert generate(engine) == expected
    assert gpu.calls["replay"] and caplog.text.count("did not fit") == 1 and "failed" not in caplog.text
