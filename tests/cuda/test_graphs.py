"""The builtin engine's CUDA graphs, on the pretend device."""

from unittest import mock

import pytest
import torch

from rollgrad import fast_paths
from rollgrad.config.schema import LoraConfig
from rollgrad.engines import Request, SamplingParams
from rollgrad.engines.builtin import BuiltinEngine, cuda_graphs
from rollgrad.head.sampling import Sampler
from rollgrad.models import probe
from rollgrad.models.lora import add_lora
from tests.plain import tiny
from tests.plain.pretend_cuda import pretend_cuda

# Nine rows and then fewer, which takes two graphs.
REQUESTS = [Request((1, 5, 9), 7, 3, (0, 0), 0), Request((6,), 2, 6, (0, 1), 1)]


def generate(engine):
    completions = engine.generate(REQUESTS, SamplingParams(Sampler(top_p=0.9), frozenset()), version=0)
    engine.sleep()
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


def within_its_block(tensor):
    """The address of a tensor, if the allocator returns each block to where it was."""
    return tensor.untyped_storage()._cdata + tensor.storage_offset()


@pytest.mark.parametrize(("dtype", "lora"), [(torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True)])
def test_graphs_last_through_weight_updates_while_the_memory_goes_back(gpu, dtype, lora, caplog):
    module = tiny.model("qwen3", num_hidden_layers=1)
    module = add_lora(module.bfloat16(), LoraConfig(rank=2), seed=0) if lora else module
    model = probe(module.to("cuda"), dtype, key="model")
    engine = BuiltinEngine(model)
    with fast_paths.disabled("cuda_graphs"):
        plain = BuiltinEngine(model)
    with mock.patch.object(cuda_graphs, "address", within_its_block):
        for _ in range(2):  # the first learns the size of the rounded weights
            before = generate(engine)
        captures = len(gpu.captures)
        for weight in filter(lambda weight: weight.requires_grad, module.parameters()):
            weight.data += 0.1
        assert generate(engine) == generate(plain) != before
    assert len(gpu.captures) == captures and not caplog.text
    assert not any(buffer.untyped_storage().nbytes() for buffer in (engine.cache.buffer, engine._copies._buffer))


def test_graphs_are_captured_again_if_what_they_read_has_moved(gpu, engine, expected):
    with mock.patch.object(cuda_graphs, "address", within_its_block):
        generate(engine)
        weight = engine.model.layers[0].mlp.up_proj.weight
        old, weight.data = weight.data, weight.data.clone()
        old.zero_()
        assert generate(engine) == expected and len(gpu.captures) == 4


def test_graphs_are_dropped_if_the_learner_would_miss_their_memory(gpu, engine):
    with mock.patch.object(cuda_graphs, "address", within_its_block):
        generate(engine)
        with mock.patch("rollgrad.engines.builtin.engine.free_bytes", return_value=10**6):
            engine.sleep()
        generate(engine)
    assert len(gpu.captures) == 4


def test_a_sync_in_the_model_is_caught_in_the_capture_and_decoding_goes_on(gpu, engine, expected, caplog):
    with engine.model.layers[0].register_forward_hook(lambda *call: call[2].sum().item() and None):
        assert generate(engine) == generate(engine) == expected
    assert caplog.text.count("CUDA graphs failed") == 1 and "capturing" in caplog.text
    assert not gpu.calls["replay"]


def test_an_input_left_on_the_host_is_caught(engine):
    with (
        mock.patch("rollgrad.engines.builtin.paged_decoder.to_device", lambda values, _: torch.as_tensor(values)),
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
