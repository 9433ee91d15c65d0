from contextlib import ExitStack, closing

import pytest

from rollgrad.config.vllm import VllmConfig
from rollgrad.engines.vllm import server as http
from rollgrad.engines.vllm.pool import ServerPool
from tests.engines.vllm.policy import Policy, server_spec, tiny_model
from tests.engines.vllm.stand_in import StandIn


@pytest.fixture(autouse=True)
def quick_retries_and_no_key(monkeypatch):
    monkeypatch.setattr(http, "_FIRST_BACKOFF", 0.01)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    tiny_model().save_pretrained(folder)
    return folder


@pytest.fixture
def policy(tmp_path):
    return Policy(tmp_path)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def stand_in(base, stack):
    return lambda folder=base, **flags: stack.enter_context(StandIn(folder, **flags))


@pytest.fixture
def connect(base, stack):
    def connect(*servers, settings=None, **changes):
        config = VllmConfig(urls=[server.url for server in servers], **settings or {})
        return stack.enter_context(closing(ServerPool(config, server_spec(base, **changes))))

    return connect


@pytest.fixture
def synced(connect, policy):
    def synced(*servers, **changes):
        pool = connect(*servers, **changes)
        pool.sync(policy.snapshot(pool))
        return pool

    return synced
