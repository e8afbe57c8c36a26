"""Routing, admission, overload and cancellation, over the in-memory transport."""

import asyncio
from dataclasses import replace

import pytest

from leadout.api.backend import Admitted, Outputs
from leadout.deployments.timeouts import DEFAULT_TIMEOUTS
from leadout.errors import OverloadedError, UnavailableError
from leadout.policy.fairness import SchedulingParams
from tests.deployments.in_memory import STEP_S, Client, in_memory_targets
from tests.deployments.simulated_time import in_simulated_time, now


async def admit(router, requests, **options):
    """Send requests one after another, each once the last has been admitted."""
    clients = []
    for request in requests:
        clients.append(Client(router, request, **options))
        await clients[-1].admitted()
    return clients


def from_client(name, request):
    return replace(request, scheduling=SchedulingParams(name))


async def assert_all_complete(models, clients):
    for client in clients:
        assert await client.reply() == models.expected(client.request)


@in_simulated_time
async def test_a_request_is_admitted_once_and_then_gets_its_outputs(models):
    async with in_memory_targets(models.replicas[:1]) as cluster:
        client = Client(cluster.add_router(models.resolved), models.request(), block_size=2)
        await assert_all_complete(models, [client])
    assert client.of_type(Admitted)[0].decision.block_size == 2
    assert [type(event) for event in client.events] == [Admitted] + [Outputs] * (len(client.events) - 1)
    assert any(len(output.tokens) > 1 for output in client.outputs)


@in_simulated_time
async def test_a_burst_spreads_evenly(models):
    async with in_memory_targets(models.replicas) as cluster:
        router = cluster.add_router(models.resolved)
        clients = [Client(router, models.request(max_tokens=4)) for _ in range(9)]
        await assert_all_complete(models, clients)
        assert [len(target.received) for target in cluster.targets] == [3, 3, 3]


@in_simulated_time
async def test_queue_depths_and_limits_count_every_router(models):
    async with in_memory_targets(models.replicas[1:]) as cluster:
        routers = [
            cluster.add_router(models.resolved, policy="table", max_waiting_requests=1) for _ in range(2)
        ]
        clients = await admit(routers[0], [models.request() for _ in range(3)])
        await asyncio.sleep(2 * STEP_S)  # for the second Router to hear of those
        clients += await admit(routers[1], [models.request() for _ in range(3)])
        for router in routers:
            with pytest.raises(OverloadedError):
                await Client(router, models.request()).reply()
        reasons = [(await client.admitted()).reason for client in clients]
        assert reasons == [f"queue depth {depth}" for depth in (1, 1, 2, 2, 3, 3)]
        await assert_all_complete(models, clients)


@in_simulated_time
async def test_a_router_that_has_filled_every_queue_refuses_without_asking(models):
    async with in_memory_targets(models.replicas[1:]) as cluster:
        router = cluster.add_router(models.resolved, max_waiting_requests=0)
        clients = await admit(router, [models.request() for _ in range(4)])
        with pytest.raises(OverloadedError):
            router.require_room("")
        with pytest.raises(OverloadedError):
            await Client(router, models.request()).reply()
        assert [len(target.received) for target in cluster.targets] == [2, 2]
        clients += await admit(router, [models.request()], refusable=False)
        await assert_all_complete(models, clients)


@in_simulated_time
async def test_when_one_target_is_full_another_is_tried(models):
    async with in_memory_targets(models.replicas[1:2]) as cluster:
        full = cluster.targets[0]
        full.handler._send_states = lambda: None  # so the second Router has not heard of the first's requests
        first, second = [cluster.add_router(models.resolved, max_waiting_requests=0) for _ in range(2)]
        clients = await admit(first, [models.request(), models.request()])
        spare = cluster.add_target(*models.replicas[2])

        clients += await admit(second, [models.request()])
        assert (len(full.received), len(spare.received)) == (3, 1)
        await assert_all_complete(models, clients)

        # Being full is no failure, so the next request goes there as before.
        await assert_all_complete(models, [Client(second, models.request())])
        assert (len(full.received), len(spare.received)) == (4, 1)


@in_simulated_time
async def test_each_full_target_is_asked_once_before_the_request_is_refused(models):
    async with in_memory_targets(models.replicas) as cluster:
        first, second = [cluster.add_router(models.resolved, max_waiting_requests=0) for _ in range(2)]
        clients = await admit(first, [models.request() for _ in range(6)])
        with pytest.raises(OverloadedError):
            await Client(second, models.request()).reply()
        assert [len(target.received) for target in cluster.targets] == [3, 3, 3]
        await assert_all_complete(models, clients)


@pytest.mark.parametrize("difference", ["model", "context"])
@in_simulated_time
async def test_an_unfit_target_is_passed_over_and_cools_down(models, difference):
    resolved, engine = models.replicas[1]
    if difference == "model":
        unfit = replace(resolved, target=resolved.target.quantized(8))
    else:
        unfit = replace(resolved, limits=replace(resolved.limits, context=8))
    async with in_memory_targets([(unfit, engine), models.replicas[2]]) as cluster:
        router = cluster.add_router(models.resolved)
        for _ in range(2):
            client = Client(router, models.request())
            await assert_all_complete(models, [client])
            assert client.failovers == 0
        assert [len(target.received) for target in cluster.targets] == [1, 2]


@in_simulated_time
async def test_an_unfit_target_does_not_keep_a_request_from_one_that_is_cooling_down(models):
    resolved, engine = models.replicas[1]
    unfit = replace(resolved, target=resolved.target.quantized(8))
    async with in_memory_targets([(unfit, engine), models.replicas[2]]) as cluster:
        router = cluster.add_router(models.resolved)
        router._cool_downs.start(cluster.targets[1].name, now())
        await assert_all_complete(models, [Client(router, models.request())])
        assert now() < 2


@in_simulated_time
async def test_a_target_with_lower_limits_than_the_router_applies_its_own(models):
    resolved, engine = models.replicas[1]
    request = models.request()
    shorter = replace(resolved, limits=replace(resolved.limits, context=len(request.prompt) + 5))
    async with in_memory_targets([(shorter, engine)]) as cluster:
        router = cluster.add_router(models.resolved)
        router.policy = replace(router.policy, name="fixed", largest_block=8)
        client = Client(router, request)
        assert await client.reply() == models.expected(request)[:5]
        assert (await client.admitted()).block_size == 3


@in_simulated_time
async def test_with_no_target_a_request_waits_for_the_failover_timeout(models):
    async with in_memory_targets([]) as cluster:
        router = cluster.add_router(models.resolved, failover_timeout_s=45, max_waiting_requests=0)
        clients = [Client(router, models.request()) for _ in range(2)]
        await asyncio.sleep(44)
        assert router.num_unassigned == 2
        with pytest.raises(OverloadedError):
            router.require_room("")
        for client in clients:
            with pytest.raises(UnavailableError, match="No target replica took this request within 45 s"):
                await client.reply()
        assert now() == pytest.approx(45, abs=0.5)


@in_simulated_time
async def test_a_waiting_request_is_served_by_the_first_target_to_start(models):
    async with in_memory_targets([]) as cluster:
        client = Client(cluster.add_router(models.resolved), models.request())
        await asyncio.sleep(100)
        cluster.add_target(*models.replicas[1])
        await assert_all_complete(models, [client])
        assert client.failovers == 0


@pytest.mark.parametrize("moment", ["no target", "unacknowledged", "queued", "mid-reply"])
@in_simulated_time
async def test_a_cancelled_request_is_taken_back(models, moment):
    async with in_memory_targets(models.replicas[:1]) as cluster:
        router = cluster.add_router(models.resolved)
        (target,) = cluster.targets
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
    async with in_memory_targets(models.replicas[1:2]) as cluster:
        router = cluster.add_router(models.resolved)
        running = Client(router, models.request(max_tokens=100))
        await running.has_tokens(3)
        cluster.targets[0].freeze()
        unassigned = Client(router, models.request())
        await asyncio.sleep(1)
        router.abort_all()
        late = Client(router, models.request())
        for client in running, unassigned, late:
            with pytest.raises(UnavailableError, match="drain limit"):
                await client.reply()
        assert now() < 2


@in_simulated_time
async def test_a_step_is_one_frame_for_all_requests_and_no_output_waits_for_the_next(models):
    async with in_memory_targets(models.replicas[1:2]) as cluster:
        router = cluster.add_router(models.resolved)
        clients = [Client(router, models.request(seed), block_size=0) for seed in range(2)]
        await assert_all_complete(models, clients)
        (end,) = cluster.targets[0].ends
        assert end.num_writes <= 24 + 5  # with the handshake, the Target's state and the acknowledgements
    for client in clients:
        assert [len(event.outputs) for event in client.of_type(Outputs)] == [1] * 24


@in_simulated_time
async def test_a_reader_that_is_behind_gets_all_that_it_missed_at_once(models):
    async with in_memory_targets(models.replicas[1:2]) as cluster:
        events = cluster.add_router(models.resolved).generate(models.request(), 0, refusable=True)
        await anext(events)
        await asyncio.sleep(1)
        assert [len(event.outputs) async for event in events] == [24]


@pytest.mark.parametrize(
    ("fault", "noticed_s"), [("break_connections", 0.05), ("freeze", DEFAULT_TIMEOUTS.silence_s + 2)]
)
@in_simulated_time
async def test_a_lost_routers_requests_stop_and_the_other_routers_go_on(models, fault, noticed_s):
    async with in_memory_targets(models.replicas[1:2]) as cluster:
        lost, other = [cluster.add_router(models.resolved) for _ in range(2)]
        (target,) = cluster.targets
        orphans = await admit(
            lost, [models.request(seed, max_tokens=100) for seed in range(60)], block_size=0
        )
        survivor = Client(other, from_client("b", models.request()))
        lost._transport.running_targets = dict  # or it would connect again
        getattr(cluster.routers[lost], fault)()
        await asyncio.sleep(noticed_s)
        assert target.thread.depth <= 1
        await assert_all_complete(models, [survivor])
        cluster.routers[lost].thaw()
        for client in orphans:
            client.task.cancel()


@in_simulated_time
async def test_the_engine_waits_for_a_router_that_is_behind_unless_another_is_not(models, monkeypatch):
    monkeypatch.setattr("leadout.deployments.target.request_handler.MAX_UNREAD_OUTPUTS", 8)
    monkeypatch.setattr("leadout.deployments.router.target_link._OUTPUTS_PER_RECEIPT", 1)
    async with in_memory_targets(models.replicas[1:2]) as cluster:
        slow, other = [cluster.add_router(models.resolved) for _ in range(2)]
        behind = await admit(slow, [models.request(max_tokens=100)], block_size=0)
        cluster.routers[slow].freeze()
        await asyncio.sleep(10)
        (sequence,) = cluster.targets[0].engine.scheduler.running
        assert sequence.num_generated <= 10

        await assert_all_complete(models, [Client(other, models.request())])
        assert now() < 11
        cluster.routers[slow].thaw()
        await assert_all_complete(models, behind)


@in_simulated_time
async def test_after_mass_disconnects_the_target_is_idle_within_a_step(models):
    async with in_memory_targets(models.replicas[1:2]) as cluster:
        router = cluster.add_router(models.resolved, max_waiting_requests=310)
        clients = [Client(router, models.request(seed, max_tokens=100)) for seed in range(312)]
        await clients[-1].admitted()
        for client in clients:
            client.task.cancel()
        await asyncio.sleep(2 * STEP_S)
        engine = cluster.targets[0].engine
        assert engine.scheduler.depth == engine.pool.used == 0


@pytest.mark.parametrize("same_router", [True, False])
@in_simulated_time
async def test_a_flooding_client_is_refused_and_another_is_served_at_once(models, same_router):
    async with in_memory_targets(models.replicas[1:2]) as cluster:
        routers = [cluster.add_router(models.resolved, max_waiting_requests=4) for _ in range(2)]
        flood = await admit(routers[0], [models.request(seed) for seed in range(6)])
        router = routers[0] if same_router else routers[1]
        with pytest.raises(OverloadedError):
            await Client(router, models.request()).reply()

        sent_at = now()
        other = Client(router, from_client("b", models.request()))
        await other.has_tokens(1)
        assert now() - sent_at < 3 * STEP_S
        await assert_all_complete(models, [*flood, other])


@in_simulated_time
async def test_requests_that_are_still_being_prepared_hold_places(models):
    async with in_memory_targets(models.replicas[1:2]) as cluster:
        router = cluster.add_router(models.resolved, max_waiting_requests=0)
        with router.reserve("a"), router.reserve("a"):
            with pytest.raises(OverloadedError), router.reserve("a"):
                pass
            router.require_room("b")
        router.require_room("a")


@pytest.mark.parametrize("same_router", [True, False])
@in_simulated_time
async def test_a_next_turn_goes_to_its_cached_history_unless_the_wait_there_costs_more(models, same_router):
    async with in_memory_targets(models.replicas[1:]) as cluster:
        routers = [cluster.add_router(models.resolved) for _ in range(2)]
        history = list(range(100 + same_router, 170))
        await Client(routers[0], models.request(prompt=history, max_tokens=2)).reply()
        home, other = cluster.targets
        other.is_listed = False
        busy = await admit(routers[0], [models.request(max_tokens=100)], block_size=0)
        other.is_listed = True
        await asyncio.sleep(3 * STEP_S)

        router = routers[0] if same_router else routers[1]
        turn = Client(router, models.request(prompt=[*history, 7], max_tokens=8))
        await assert_all_complete(models, [turn])
        assert turn.of_type(Admitted)[0].replica == home.name
        assert turn.outputs[0].reused == 64

        other.is_listed = False
        busy += await admit(routers[0], [models.request(max_tokens=40) for _ in range(12)], block_size=0)
        other.is_listed = True
        await asyncio.sleep(3 * STEP_S)
        turn = Client(router, models.request(prompt=[*history, 8], max_tokens=40))
        await assert_all_complete(models, [turn, *busy])
        assert turn.of_type(Admitted)[0].replica == other.name


@in_simulated_time
async def test_a_draining_target_finishes_its_replies_and_takes_no_more(models):
    async with in_memory_targets(models.replicas[1:]) as cluster:
        router = cluster.add_router(models.resolved)
        (running,) = await admit(router, [models.request()])
        draining, spare = cluster.targets
        drained = asyncio.create_task(draining.handler.drain())
        late = await admit(router, [models.request(), models.request()])
        await drained
        draining.kill()
        await assert_all_complete(models, [running, *late])
        assert running.failovers == 0
        assert len(spare.received) == 2
