"""Has rollgrad start its servers as stand-ins in threads, which saves each the seconds that importing takes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

from rollgrad.engines.vllm import launch, pool
from tests.engines.vllm.stand_in import COMMAND, StandIn, parse_flags


@contextmanager
def started_in_threads():
    """Yields the list of the servers, which get the flags that their processes would. Set `command` to `COMMAND`."""
    servers = []

    def start(settings, spec):
        words = launch.command(settings, spec, settings.port or 0)[len(COMMAND) :]
        model, flags, _ = parse_flags(words, launch.environment(settings, spec))
        with ThreadPoolExecutor() as thread:  # in which there is no pretend device
            servers.append(server := thread.submit(StandIn, model, **flags).result())
        methods = {"ended": server.dead.is_set, "tail": str, "stop": server.die}
        return mock.Mock(launch.ServerProcess, url=server.url, **methods)

    with mock.patch.object(pool, "ServerProcess", start):
        yield servers
