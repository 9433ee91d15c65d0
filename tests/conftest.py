import logging
import os
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests.plain import tiny
from tests.startup import sitecustomize

if find_spec("hypothesis"):  # tests/test_gpu.py also runs on machines that lack it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")

# The models are tiny, and the tests run in several processes.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, (os.environ.get("PYTHONPATH"), str(Path(sitecustomize.__file__).parent)))
)

# As the command line does. On some CPUs its import warns, in whichever test is the first to use peft.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)

# nohup starts a process with SIGHUP ignored, and a script's & with SIGINT. The runs that tests signal would inherit it.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)  # pytest still outlives its terminal


def pytest_addoption(parser):
    parser.addoption("--pretend-cuda", action="store_true", help="rehearse the gpu tests on the pretend device")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and config.getoption("--pretend-cuda"):
            item.fixturenames.append("_pretend_cuda")
        elif item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture
def _pretend_cuda():
    from tests.plain.pretend_cuda import pretend_cuda

    with pretend_cuda():
        yield


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a tiny Llama and its tokenizer."""
    return tiny.save(tmp_path_factory.mktemp("llama"), tiny.model("llama"))


@pytest.fixture(scope="session")
def other(tmp_path_factory):
    """A model of another family and width, with the same vocabulary."""
    return tiny.save(tmp_path_factory.mktemp("other"), tiny.model("gemma2", seed=5, hidden_size=24))


@pytest.fixture
def keys(llama, tmp_path):
    """A short run on the tiny Llama, as keyword arguments."""
    return tiny.run_keys(llama, tmp_path / "run")
