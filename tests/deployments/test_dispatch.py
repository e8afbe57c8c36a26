"""Routing, admission, overload and cancellation, over the in-memory transport."""

import asyncio
from dataclasses import replace

import pytest

from leadout.api.backend import Admitted, Outputs
from leadout.errors import OverloadedError, UnavailableError
from tests.deployments.in_memory import Client, in_memory_targets
from tests.deployments.simulated_time import in_simulated_time, now


async def admit(router, requests, **options):
    """Send requests one after another, each once the last has been admitted."""
    clients = []
    for request in requests:
        clients.append(Client(router, request, **options))
        await clients[-1].admitted()
    return clients


async def assert_all_complete(models, clients):
    for client in clients:
        assert await client.reply() == models.expected(client.request)


@in_simulated_time
async def test_a_request_is_admitted_once_and_then_gets_its_outputs(models):
    async with in_memory_targets(models.replicas[:1]) as transport:
        client = Client(transport.add_router(models.resolved), models.request(), block_size=2)
        await assert_all_complete(models, [client])
    assert client.of_type(Admitted)[0].decision.block_size == 2
    assert [type(event) for event in client.events] == [Admitted] + [Outputs] * (len(client.events) - 1)
    assert any(len(output.tokens) > 1 for output in client.outputs)


@in_simulated_time
async def test_a_burst_spreads_evenly(models):
    async with in_memory_targets(models.replicas) as transport:
        router = transport.add_router(models.resolved)
        clients = [Client(router, models.request(max_tokens=4)) for _ in range(9)]
        await assert_all_complete(models, clients)
        assert [len(target.received) for target in transport.targets] == [3, 3, 3]


@in_simulated_time
async def test_queue_depths_and_limits_count_every_router(models):
    async with in_memory_targets(models.replicas[1:]) as transport:
        routers = [
            transport.add_router(models.resolved, policy="table", max_waiting_requests=1) for _ in range(2)
        ]
        clients = await admit(routers[0], [models.request() for _ in range(3)])
        clients += await admit(routers[1], [models.request() for _ in range(3)])
        for router in routers:
            with pytest.raises(OverloadedError):
                await Client(router, models.request()).reply()
        reasons = [(await client.admitted()).reason for client in clients]
        assert reasons == [f"queue depth {depth}" for depth in (1, 1, 2, 2, 3, 3)]
        await assert_all_complete(models, clients)


@in_simulated_time
async def test_a_router_that_has_filled_every_queue_refuses_without_asking(models):
    async with in_memory_targets(models.replicas[1:]) as transport:
        router = transport.add_router(models.resolved, max_waiting_requests=0)
        clients = await admit(router, [models.request() for _ in range(4)])
        with pytest.raises(OverloadedError):
            router.require_room()
        with pytest.raises(OverloadedError):
            await Client(router, models.request()).reply()
        assert [len(target.received) for target in transport.targets] == [2, 2]
        clients += await admit(router, [models.request()], refusable=False)
        await assert_all_complete(models, clients)


@in_simulated_time
async def test_when_one_target_is_full_another_is_tried(models):
    async with in_memory_targets(models.replicas[1:2]) as transport:
        transport.reported_load = lambda target: {}  # the second Router has not heard of the first's requests
        first, second = [transport.add_router(models.resolved, max_waiting_requests=0) for _ in range(2)]
        clients = await admit(first, [models.request(), models.request()])
        full = transport.targets[0]
        spare = transport.add_target(*models.replicas[2])

        clients += await admit(second, [models.request()])
        assert (len(full.received), len(spare.received)) == (3, 1)
        await assert_all_complete(models, clients)

        # Being full is no failure, so the next request goes there as before.
        await assert_all_complete(models, [Client(second, models.request())])
        assert (len(full.received), len(spare.received)) == (4, 1)


@in_simulated_time
async def test_each_full_target_is_asked_once_before_the_request_is_refused(models):
    async with in_memory_targets(models.replicas) as transport:
        first, second = [transport.add_router(models.resolved, max_waiting_requests=0) for _ in range(2)]
        clients = await admit(first, [models.request() for _ in range(6)])
        with pytest.raises(OverloadedError):
            await Client(second, models.request()).reply()
        assert [len(target.received) for target in transport.targets] == [3, 3, 3]
        await assert_all_complete(models, clients)


@pytest.mark.parametrize("difference", ["model", "context"])
@in_simulated_time
async def test_an_unfit_target_is_passed_over_and_cools_down(models, difference):
    resolved, engine = models.replicas[1]
    if difference == "model":
        unfit = replace(resolved, target=resolved.target.quantized(8))
    else:
        unfit = replace(resolved, limits=replace(resolved.limits, context=8))
    async with in_memory_targets([(unfit, engine), models.replicas[2]]) as transport:
        router = transport.add_router(models.resolved)
        for _ in range(2):
            client = Client(router, models.request())
            await assert_all_complete(models, [client])
            assert client.failovers == 0
        assert [len(target.received) for target in transport.targets] == [1, 2]


@in_simulated_time
async def test_a_target_with_lower_limits_than_the_router_applies_its_own(models):
    resolved, engine = models.replicas[1]
    request = models.request()
    shorter = replace(resolved, limits=replace(resolved.limits, context=len(request.prompt) + 5))
    async with in_memory_targets([(shorter, engine)]) as transport:
        router = transport.add_router(models.resolved)
        router.policy = replace(router.policy, name="fixed", largest_block=8)
        client = Client(router, request)
        assert await client.reply() == models.expected(request)[:5]
        assert (await client.admitted()).block_size == 3


@in_simulated_time
async def test_with_no_target_a_request_waits_for_the_failover_timeout(models):
    async with in_memory_targets([]) as transport:
        router = transport.add_router(models.resolved, failover_timeout_s=45, max_waiting_requests=0)
        clients = [Client(router, models.request()) for _ in range(2)]
        await asyncio.sleep(44)
        assert router.num_unassigned == 2
        with pytest.raises(OverloadedError):
            router.require_room()
        for client in clients:
            with pytest.raises(UnavailableError, match="No target replica took this request within 45 s"):
                await client.reply()
        assert now() == pytest.approx(45, abs=0.5)


@in_simulated_time
async def test_a_waiting_request_is_served_by_the_first_target_to_start(models):
    async with in_memory_targets([]) as transport:
        client = Client(transport.add_router(models.resolved), models.request())
        await asyncio.sleep(100)
        transport.add_target(*models.replicas[1])
        await assert_all_complete(models, [client])
        assert client.failovers == 0


@pytest.mark.parametrize("moment", ["no target", "unacknowledged", "queued", "mid-reply"])
@in_simulated_time
async def test_a_cancelled_request_is_taken_back(models, moment):
    async with in_memory_targets(models.replicas[:1]) as transport:
        router = transport.add_router(models.resolved)
        (target,) = transport.targets
        others = []
        if moment == "no target":
            target.kill()
        elif moment == "unacknowledged":
            target.freeze()
        elif moment == "queued":
            others = await admit(router, [models.request(), models.request()])

        client = Client(router, models.request(max_tokens=100))
        await asyncio.sleep(0.05)
        assert bool(client.tokens) == (moment == "mid-reply")
        client.task.cancel()
        await asyncio.sleep(0.05)
        assert target.thread.depth == len(others)
        await assert_all_complete(models, others)
        await asyncio.sleep(0.05)
        assert target.engine.pool.used == 0


@in_simulated_time
async def test_a_stopping_router_ends_every_request_with_an_error(models):
    async with in_memory_targets(models.replicas[1:2]) as transport:
        router = transport.add_router(models.resolved)
        running = Client(router, models.request(max_tokens=100))
        await running.has_tokens(3)
        transport.targets[0].freeze()
        unassigned = Client(router, models.request())
        await asyncio.sleep(1)
        router.abort_all()
        late = Client(router, models.request())
        for client in running, unassigned, late:
            with pytest.raises(UnavailableError, match="drain limit"):
                await client.reply()
        assert now() < 2


@in_simulated_time
async def test_outputs_are_batched_to_the_routers_rate_but_the_first_and_last_do_not_wait(
    models, monkeypatch
):
    monkeypatch.setattr("leadout.deployments.router.dispatch._MESSAGES_PER_SECOND", 1)
    async with in_memory_targets(models.replicas[1:2]) as transport:
        client = Client(transport.add_router(models.resolved), models.request(), block_size=0)
        await assert_all_complete(models, [client])
        assert now() < 1
    assert [len(event.outputs) for event in client.of_type(Outputs)] == [1, 23]
