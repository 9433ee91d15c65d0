import threading

import pytest

from rollgrad.engines import Request, SamplingParams
from rollgrad.engines.vllm.request_queue import RequestQueue
from rollgrad.errors import UserError
from rollgrad.head.sampling import Sampler
from tests.engines.vllm.policy import PROMPT, sampled

FREE = SamplingParams(Sampler())
SLOW, QUICK = Request(PROMPT[:7], 2, 3, (0,)), Request(PROMPT, 2, 3, (1,))


def hold(server, request):
    """The server answers this request only once the event is set."""
    released, misbehave = threading.Event(), server._misbehave

    def holding(body):
        if tuple(body["prompt"]) == request.prompt_ids:
            released.wait(30)
        misbehave(body)

    server._misbehave = holding
    return released


def next_finished(queue):
    return next(filter(None, (queue.step() for _ in range(600))))


def test_a_request_joins_while_another_runs_and_returns_when_it_is_done(stand_in, synced):
    server = stand_in()
    pool = synced(server)
    expected = [sampled(pool, [request], FREE) for request in (SLOW, QUICK)]
    queue, released = RequestQueue(pool), hold(server, SLOW)
    slow = queue.add_request(SLOW, FREE, 0)
    assert queue.step() == {}
    quick = queue.add_request(QUICK, FREE, 0)
    assert next_finished(queue) == {quick: expected[1]}
    released.set()
    assert queue.step(drain=True) == {slow: expected[0]}
    assert queue.step() == queue.step(drain=True) == {}


def test_new_weights_wait_for_the_requests_of_the_old_ones(stand_in, connect, policy):
    server = stand_in()
    pool = connect(server)
    queue, released = RequestQueue(pool), hold(server, SLOW)
    for version, request in enumerate((SLOW, QUICK)):
        policy.update()
        queue.add_snapshot(policy.snapshot(pool))
        queue.add_request(request, FREE, version)
    assert queue.step() == queue.step() == {}
    assert len(server.bodies("/collective_rpc")) == 1
    released.set()
    assert [group[0].policy_version for group in queue.step(drain=True).values()] == [0, 1]


def test_a_failure_drops_the_unfinished_requests(stand_in, synced):
    server = stand_in()
    queue, released = RequestQueue(synced(server, settings={"retries": 0})), hold(server, SLOW)
    server.faults.errors = 1
    for request in (SLOW, QUICK):
        queue.add_request(request, FREE, 0)
    with pytest.raises(UserError, match="HTTP 500"):
        queue.step(drain=True)
    released.set()
    again = queue.add_request(QUICK, FREE, 0)
    assert list(queue.step(drain=True)) == [again]
