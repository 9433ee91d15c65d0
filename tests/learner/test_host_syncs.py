"""The learner on a GPU does not make the host wait for each micro-batch."""

import pytest
import torch

from tests.plain import tiny
from tests.plain.pretend_cuda import pretend_cuda
from tests.plain.replaying import SGD, flat, make_lines, replay

MODEL = tiny.model("llama")
OBJECTIVE = {"anchors": {"a": {"coef": 0.1}, "b": {"coef": 0.1, "estimator": "exact"}}, "correction": {}}


def test_the_learner_syncs_once_for_each_optimizer_step_and_gives_the_cpus_results():
    lines, syncs = make_lines(MODEL), {}
    for epochs, tokens in [(1, 100), (2, 16)]:
        keys = {"objective": OBJECTIVE, "update": SGD | {"epochs": epochs, "micro_batch_tokens": tokens}}
        with pretend_cuda() as gpu:
            trained, (metrics,) = replay(MODEL, lines, keys | {"model": {"device": "cuda"}})
            syncs[epochs] = sum(count for site, count in gpu.syncs.items() if site.startswith("learner."))
            weights = flat(trained)
    assert syncs == {1: 7, 2: 8}

    expected, (expected_metrics,) = replay(MODEL, lines, keys)
    torch.testing.assert_close(weights, flat(expected), rtol=0, atol=1e-5)
    for name, value in expected_metrics.items():
        if name in ("time/score", "time/forward", "time/backward", "time/optimizer"):
            assert metrics[name] > 0
        elif not name.startswith(("time/", "tokens_per")):
            assert metrics[name] == pytest.approx(value, rel=1e-3, abs=1e-5), name
