"""/health, and the broadcast beneath it, over a stand-in for a Serve handle."""

import asyncio
import math
from types import SimpleNamespace

import pytest
from ray.exceptions import ActorDiedError
from ray.serve.exceptions import DeploymentUnavailableError

from leadout.deployments.broadcast import BroadcastResult, broadcast
from leadout.deployments.router import overview as overview_module
from leadout.deployments.router.overview import Overview
from tests.deployments.simulated_time import in_simulated_time, now

WORKING = {"hung": False, "drafter_connected": True}
HUNG = {"hung": True, "drafter_connected": True}
NO_DRAFTER = {"hung": False, "drafter_connected": False}
SLOW = "slow"
DEAD = "dead"


class Call:
    def __init__(self, answer):
        self._answer = answer

    async def get_async(self):
        if self._answer == DEAD:
            raise ActorDiedError
        if self._answer == SLOW:
            await asyncio.Event().wait()
        return self._answer


class Handle:
    """A deployment with one replica for each of `answers`."""

    def __init__(self, *answers):
        self.answers = answers

    def broadcast(self, method):
        return self

    async def _fetch_replica_results_async(self):
        if not self.answers:
            raise DeploymentUnavailableError("Target")
        return [Call(answer) for answer in self.answers]


@pytest.fixture(autouse=True)
def outside_serve(monkeypatch):
    monkeypatch.setattr(overview_module.serve, "get_replica_context", lambda: SimpleNamespace(app_name="app"))
    monkeypatch.setattr(overview_module, "_own_actor_name", lambda: "router")


def never_heard():
    return math.inf


@in_simulated_time
async def test_a_broadcast_tells_a_slow_replica_from_a_dead_one():
    assert await broadcast(Handle(1, DEAD, 2), "status", 4) == BroadcastResult([1, 2], timed_out=False)
    assert await broadcast(Handle(), "status", 4) == BroadcastResult([], timed_out=False)
    assert await broadcast(Handle(SLOW, 1, 2), "status", 4, stop_at=lambda n: n == 2) == BroadcastResult([2])
    assert now() == 0
    assert await broadcast(Handle(SLOW, 2), "status", 4) == BroadcastResult([2], timed_out=True)
    assert now() == 4


@pytest.mark.parametrize(
    ("answers", "seconds_since_heartbeat", "healthy", "seconds_taken"),
    [
        ([SLOW, WORKING], math.inf, True, 0),
        ([SLOW, SLOW], 0.5, True, 0),
        ([SLOW, SLOW], 10, True, 4),
        ([SLOW, SLOW], 30, False, 4),
        ([HUNG], 10, False, 0),
        ([DEAD], 10, False, 0),
        ([], 10, False, 0),
    ],
)
@in_simulated_time
async def test_a_busy_target_is_healthy_but_not_a_hung_dead_or_silent_one(
    answers, seconds_since_heartbeat, healthy, seconds_taken
):
    targets = Handle(WORKING)
    overview = Overview(targets, None)
    assert await overview.healthy(never_heard)
    targets.answers = answers
    assert await overview.healthy(lambda: seconds_since_heartbeat) == healthy
    assert now() == seconds_taken


@in_simulated_time
async def test_a_router_that_starts_among_busy_targets_is_healthy_once_it_hears_one():
    overview = Overview(Handle(SLOW), None)
    assert not await overview.healthy(never_heard)
    assert await overview.healthy(lambda: 0.5)


@pytest.mark.parametrize("drafters_starting", [0, 1])
def test_only_start_up_waits_for_a_drafter_and_only_for_one_that_is_coming(drafters_starting):
    async def check():
        targets = Handle(NO_DRAFTER)
        overview = Overview(targets, None)
        overview._count_replicas = lambda: {"Drafter": {"starting": drafters_starting, "running": 0}}
        assert await overview.healthy(never_heard) == (drafters_starting == 0)
        for answer in WORKING, NO_DRAFTER:
            targets.answers = [answer]
            assert await overview.healthy(never_heard)

    asyncio.run(check())
