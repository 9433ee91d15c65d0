"""The pretend device notices the mistakes that it is there to notice."""

import pytest
import torch

from tests.plain.pretend_cuda import pretend_cuda


@pytest.fixture
def gpu():
    with pretend_cuda() as gpu:
        yield gpu


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.cat([x, torch.ones(3)]),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: torch.nn.Linear(3, 3)(x),
        lambda x: setattr(x, "grad", torch.ones(3)),
    ],
)
def test_mixed_devices_are_refused(gpu, mistake):
    with pytest.raises(RuntimeError, match="same device"):
        mistake(torch.ones(3, device="cuda"))


@pytest.mark.parametrize(
    ("syncs", "work"),
    [
        (1, lambda x: x.sum().item()),
        (1, lambda x: bool(x.any())),
        (1, lambda x: x.cpu()),
        (1, lambda x: x[x > 0]),
        (1, lambda x: x[[0, 1]]),
        (1, lambda x: x.repeat_interleave(x.long())),
        (1, lambda x: x.new_tensor([1, 2])),
        (1, lambda x: torch.ones(3).to(x.device)),
        (1, lambda x: x.__setitem__(slice(None), torch.ones(3))),
        (0, lambda x: x.repeat_interleave(x.long(), output_size=3)),
        (0, lambda x: torch.ones(3).to(x.device, non_blocking=True) + x * torch.tensor(2.0)),
        (0, lambda x: x.double()[x.long()]),
    ],
)
def test_host_syncs_are_counted(gpu, syncs, work):
    work(torch.ones(3, device="cuda"))
    assert gpu.syncs.total() == syncs


def test_a_non_blocking_copy_may_be_read_only_after_its_event(gpu):
    host, event = torch.empty(3, pin_memory=True), torch.cuda.Event()
    host.copy_(torch.ones(3, device="cuda"), non_blocking=True)
    event.record()
    assert host.is_pinned() and not gpu.syncs
    with pytest.raises(RuntimeError, match="before it has arrived"):
        host.sum()
    event.synchronize()
    assert host.sum() == 3


def test_the_bytes_on_the_device_follow_weights_and_gradients(gpu):
    layer = torch.nn.Linear(10, 10, bias=False).to("cuda")
    layer(torch.ones(10, device="cuda")).sum().backward()
    assert layer.weight.grad.is_cuda and gpu.bytes == 800
    layer.weight.grad = None
    layer.weight.data = layer.weight.data.to("cpu")
    assert layer.weight.is_cpu and gpu.bytes == 0 and gpu.peak_bytes >= 800


def test_a_graph_replays_on_the_captured_tensors_and_takes_no_sync(gpu):
    x, factor, graph = torch.ones(3, device="cuda"), 2, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        y = x[1:] * factor
    x += 1
    factor = 5
    graph.replay()
    assert y.tolist() == [4, 4]
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        x.tolist()


def test_stand_ins_refuse_what_torch_would(gpu):
    with pytest.raises(TypeError):
        torch.cuda.Event(timing=True)
