"""Targets that die, freeze and hang, over the in-memory transport and with the production timeouts."""

import asyncio
import math
import random
from dataclasses import replace

import pytest

from leadout.deployments.timeouts import DEFAULT_TIMEOUTS as TIMEOUTS
from leadout.errors import UnavailableError
from tests.deployments.in_memory import POISON_SEED, STEP_S, Client, in_memory_targets
from tests.deployments.simulated_time import in_simulated_time, now

# For each fault, the least and the most seconds until a Router has noticed it.
NOTICED_AFTER = {
    "kill": (0, 0),
    "freeze": (TIMEOUTS.silence_s, TIMEOUTS.silence_s + TIMEOUTS.heartbeat_s),
    "hang": (TIMEOUTS.hang_grace_s, TIMEOUTS.hang_grace_s + TIMEOUTS.heartbeat_s),
}


@pytest.mark.parametrize("num_tokens", [0, 1, 9])
@pytest.mark.parametrize("fault", NOTICED_AFTER)
@in_simulated_time
async def test_a_reply_that_loses_its_target_goes_on_with_the_same_text(models, fault, num_tokens):
    async with in_memory_targets(models.replicas[:2]) as cluster:
        client = Client(cluster.add_router(models.resolved), models.request(), block_size=3)
        await client.admitted()
        await client.has_tokens(num_tokens)
        failed, spare = cluster.targets
        getattr(failed, fault)()
        reached = client.tokens
        failed_at = now()

        assert await client.reply() == models.expected(client.request)
        assert client.failovers == 1
        assert list(spare.received[0].request.resumed) == reached
        least, most = NOTICED_AFTER[fault]
        assert least <= now() - failed_at <= most + 1


@in_simulated_time
async def test_a_target_that_dies_before_its_acknowledgement_is_not_seen_by_the_client(models):
    async with in_memory_targets(models.replicas[1:]) as cluster:
        cluster.targets[0].dies_on_receipt = True
        client = Client(cluster.add_router(models.resolved), models.request())
        assert await client.reply() == models.expected(client.request)
        assert client.failovers == 0


@in_simulated_time
async def test_a_target_that_does_not_acknowledge_is_left_and_never_runs_the_request(models):
    async with in_memory_targets(models.replicas[1:]) as cluster:
        slow, spare = cluster.targets
        slow.freeze()
        client = Client(cluster.add_router(models.resolved), models.request())
        await client.admitted()
        assert now() == pytest.approx(TIMEOUTS.acknowledgement_s, abs=0.5)
        slow.thaw()
        await asyncio.sleep(STEP_S)
        assert slow.thread.depth == 0
        assert slow.received[0].request.id != spare.received[0].request.id
        assert await client.reply() == models.expected(client.request)
        assert client.failovers == 0


@in_simulated_time
async def test_a_hung_target_refuses_the_requests_of_a_router_that_has_not_noticed(models):
    async with in_memory_targets(models.replicas[1:]) as cluster:
        hung, spare = cluster.targets
        hung.hang()
        await Client(cluster.add_router(models.resolved), models.request()).reply()
        sent_at = now()
        client = Client(cluster.add_router(models.resolved), models.request())
        assert await client.reply() == models.expected(client.request)
        assert (len(hung.received), len(spare.received)) == (2, 2)
        assert client.failovers == 0
        assert now() - sent_at < 1


@in_simulated_time
async def test_failures_of_the_transport_are_not_held_against_a_request(models):
    async with in_memory_targets(models.replicas[1:2]) as cluster:
        cluster.undeliverable = 20
        client = Client(cluster.add_router(models.resolved), models.request())
        assert await client.reply() == models.expected(client.request)
        assert not cluster.targets[0].received[0].quarantined


@in_simulated_time
async def test_heartbeats_keep_a_request_that_waits_longer_than_the_silence_limit(models):
    timeouts = replace(TIMEOUTS, heartbeat_s=2 * STEP_S, silence_s=5 * STEP_S)
    async with in_memory_targets(models.replicas[1:2], timeouts) as cluster:
        router = cluster.add_router(models.resolved)
        clients = [Client(router, models.request(), block_size=0) for _ in range(3)]
        for client in clients:
            assert await client.reply() == models.expected(client.request)
            assert client.failovers == 0
        assert now() > 5 * timeouts.silence_s


@in_simulated_time
async def test_a_failed_target_is_ranked_last_until_its_cool_down_ends(models):
    async with in_memory_targets(models.replicas[1:]) as cluster:
        router = cluster.add_router(models.resolved)
        failed, spare = cluster.targets
        failed.freeze()
        await Client(router, models.request(max_tokens=2)).reply()
        failed.thaw()

        await asyncio.sleep(TIMEOUTS.cool_down_s - 2)
        await asyncio.gather(*(Client(router, models.request(max_tokens=2)).reply() for _ in range(3)))
        assert (len(failed.received), len(spare.received)) == (1, 4)

        await asyncio.sleep(2)
        await Client(router, models.request(max_tokens=2)).reply()
        assert len(failed.received) == 2


@in_simulated_time
async def test_a_target_that_is_cooling_down_is_used_if_there_is_no_other(models):
    async with in_memory_targets(models.replicas[1:2]) as cluster:
        cluster.targets[0].freeze()
        client = Client(cluster.add_router(models.resolved), models.request())
        await asyncio.sleep(TIMEOUTS.acknowledgement_s + 1)
        cluster.targets[0].thaw()
        assert await client.reply() == models.expected(client.request)
        assert now() < TIMEOUTS.cool_down_s


@in_simulated_time
async def test_a_reply_that_is_failing_over_is_not_refused_by_a_full_target(models):
    async with in_memory_targets(models.replicas[1:]) as cluster:
        router = cluster.add_router(models.resolved, max_waiting_requests=0)
        clients = []
        for seed in range(4):
            clients.append(Client(router, models.request(seed)))
            await clients[-1].admitted()
        cluster.targets[0].kill()
        for client in clients:
            assert await client.reply() == models.expected(client.request)
        assert [client.failovers for client in clients] == [1, 0, 1, 0]


@pytest.mark.parametrize("restart_s", [30, 200])
@in_simulated_time
async def test_a_reply_waits_for_a_lone_targets_replacement_but_not_for_ever(models, restart_s):
    async with in_memory_targets(models.replicas[:1]) as cluster:
        cluster.restart_s = restart_s
        router = cluster.add_router(models.resolved, failover_timeout_s=120)
        client = Client(router, models.request())
        await client.has_tokens(5)
        assert router.targets.seconds_since_heartbeat() == 0
        cluster.targets[0].kill()
        await asyncio.sleep(1)
        assert router.num_unassigned == 1
        assert router.targets.seconds_since_heartbeat() == math.inf
        if restart_s < 120:
            assert await client.reply() == models.expected(client.request)
        else:
            with pytest.raises(UnavailableError, match="within 120 s"):
                await client.reply()


@in_simulated_time
async def test_a_reply_never_moves_to_another_model(models):
    resolved, engine = models.replicas[2]
    other_precision = replace(resolved, target=resolved.target.quantized(8))
    async with in_memory_targets([models.replicas[1], (other_precision, engine)]) as cluster:
        client = Client(cluster.add_router(models.resolved), models.request())
        await client.has_tokens(5)
        cluster.targets[0].kill()
        assert await client.reply() == models.expected(client.request)
        assert cluster.targets[1].received
        assert now() > cluster.restart_s


@pytest.mark.parametrize("num_targets", [1, 2])
@in_simulated_time
async def test_a_poison_request_fails_alone(models, num_targets):
    async with in_memory_targets(models.replicas[1 : 1 + num_targets]) as cluster:
        router = cluster.add_router(models.resolved)
        poison = Client(router, models.request(POISON_SEED), block_size=0)
        bystanders = [Client(router, models.request(seed, max_tokens=60), block_size=0) for seed in range(3)]
        with pytest.raises(UnavailableError, match="3 target replicas failed while serving this request"):
            await poison.reply()
        for client in bystanders:
            assert await client.reply() == models.expected(client.request)
        assert any(client.failovers for client in bystanders)


@in_simulated_time
async def test_a_request_is_given_up_after_five_losses_at_different_tokens(models):
    async with in_memory_targets(models.replicas[1:]) as cluster:
        client = Client(cluster.add_router(models.resolved), models.request(), block_size=0)
        for num_tokens in range(2, 12, 2):
            await client.has_tokens(num_tokens)
            cluster.busy_target().kill()
        with pytest.raises(UnavailableError, match="5 target replicas failed"):
            await client.reply()


async def quarantine(cluster, clients):
    """Kill the lone Target twice before it has given any of these requests a token."""
    for _ in range(2):
        while cluster.targets[0].handler.num_requests < len(clients):
            await asyncio.sleep(STEP_S / 2)
        cluster.targets[0].kill()
        await asyncio.sleep(STEP_S / 4)


@in_simulated_time
async def test_quarantined_requests_start_one_at_a_time_however_long_that_takes(models):
    timeouts = replace(TIMEOUTS, quarantine_delay_s=20)
    async with in_memory_targets(models.replicas[1:2], timeouts) as cluster:
        cluster.restart_s = 1
        router = cluster.add_router(models.resolved, failover_timeout_s=5)
        clients = [Client(router, models.request(seed)) for seed in range(3)]
        await quarantine(cluster, clients)
        for num_started in range(1, 4):
            await asyncio.sleep(22)
            assert sum(bool(client.tokens) for client in clients) == num_started
        for client in clients:
            assert await client.reply() == models.expected(client.request)


@in_simulated_time
async def test_a_death_before_a_quarantined_request_is_acknowledged_is_not_its_fault(models):
    async with in_memory_targets(models.replicas[1:2]) as cluster:
        cluster.restart_s = 1
        client = Client(cluster.add_router(models.resolved), models.request())
        await quarantine(cluster, [client])
        for _ in range(4):
            doomed = await cluster.next_target()
            doomed.dies_on_receipt = True
            await doomed.dead.wait()
            assert doomed.received[0].quarantined
        assert await client.reply() == models.expected(client.request)


@pytest.mark.parametrize("seed", range(30))
@in_simulated_time
async def test_under_random_faults_every_reply_equals_the_undisturbed_one(models, seed):
    rng = random.Random(seed)
    async with in_memory_targets(models.replicas) as cluster:
        cluster.restart_s = rng.choice([0.1, 30])
        routers = [cluster.add_router(models.resolved) for _ in range(2)]
        clients = []
        cancelled = []
        for _ in range(4):
            for _ in range(rng.randint(1, 3)):
                request = models.request(rng.randrange(4), max_tokens=rng.choice([1, 8, 20]))
                clients.append(Client(rng.choice(routers), request, block_size=rng.choice([0, 1, 3])))
            await asyncio.sleep(rng.choice([0, 0.0005, rng.uniform(0, 10 * STEP_S)]))
            if rng.random() < 0.3:
                cancelled.append(clients.pop(rng.randrange(len(clients))))
                cancelled[-1].task.cancel()
            inject_fault(rng, cluster)
            await asyncio.sleep(rng.choice([0, STEP_S, 26]))

        for client in clients:
            assert await client.reply() == models.expected(client.request)
        for client in cancelled:
            assert client.tokens == models.expected(client.request)[: len(client.tokens)]


def inject_fault(rng, cluster):
    """Break a Target, a busy one if there is any. As in Serve, one that stays broken is killed later."""
    loop = asyncio.get_running_loop()
    busy = [target for target in cluster.living() if target.handler.num_requests]
    fault = rng.choice(["kill", "freeze", "pause", "hang", "undeliverable"])
    if fault == "undeliverable" or not cluster.living():
        cluster.undeliverable = rng.randint(1, 3)
        return
    target = rng.choice(busy or cluster.living())
    if fault == "kill":
        target.kill()
    elif fault == "pause":
        target.freeze()
        loop.call_later(rng.uniform(0, 40), target.thaw)
    else:
        getattr(target, fault)()
        loop.call_later(50, target.kill)
