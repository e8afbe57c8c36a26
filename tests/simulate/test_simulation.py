import math
import random
from itertools import accumulate, pairwise

import pytest

from leadout.tools.simulate.ahead import HIT_RATE
from leadout.tools.simulate.profile import CostProfile
from leadout.tools.simulate.report import max_request_rate, simulate_arms
from leadout.tools.simulate.simulation import Simulation
from leadout.tools.simulate.trace import TraceRequest, generate_trace

# A pass of up to 16 tokens takes 0.1 s, and a pass of the drafter a tenth of that.
FLAT = CostProfile(
    verify=[(1, 0.1), (16, 0.1)], draft=[(1, 0.01), (16, 0.01)], acceptance=[0.5], kv_tokens=4096
)
INLINE = {"placement": "inline"}
TYPICAL = TraceRequest(0, 8, 41)


def evenly_spaced(interval, start, end):
    count = round((end - start) / interval)
    return [TYPICAL._replace(time=start + index * interval) for index in range(count)]


def scaling_changes(simulation):
    return [(change["deployment"], change["from"], change["to"]) for change in simulation.controller.changes]


@pytest.mark.parametrize(
    ("block_size", "latency"), [(0, 0.1 + 40 * 0.1), (1, 0.1 + 27 * 0.11), (2, 0.1 + 23 * 0.12)]
)
def test_a_lone_request_takes_its_passes(system, block_size, latency):
    simulation = Simulation(
        system(FLAT, speculative_config=INLINE).with_block_size(block_size), [TYPICAL]
    ).run()
    assert (*simulation.first_token_latencies, *simulation.latencies) == pytest.approx((0.1, latency))


@pytest.mark.parametrize(("block_size", "steps"), [(0, 40), (2, 23)])
def test_draft_tokens_share_their_sequences_read_of_the_kv_cache(system, block_size, steps):
    def decoding_s(per_kv_token):
        profile = FLAT.model_copy(update={"verify_per_kv_token": per_kv_token})
        inline = system(profile, speculative_config=INLINE).with_block_size(block_size)
        simulation = Simulation(inline, [TYPICAL._replace(prompt_tokens=999)]).run()
        return simulation.latencies[0] - simulation.first_token_latencies[0]

    assert decoding_s(1e-4) - decoding_s(0) == pytest.approx(steps * 1000 * 1e-4)


def test_a_target_never_waits_for_a_drafter_that_works_ahead_but_a_fixed_block_does(system):
    def latency(draft_s, block_size=None):
        profile = FLAT.model_copy(update={"draft": [(1, draft_s), (16, draft_s)]})
        ahead = system(profile) if block_size is None else system(profile).with_block_size(block_size)
        return Simulation(ahead, [TYPICAL]).run().latencies[0]

    assert latency(0.03) == pytest.approx(0.1 + math.ceil(40 / (1 + HIT_RATE * 0.75)) * 0.1)  # blocks of 2
    assert latency(0.5) == pytest.approx(4.1)
    assert latency(0.5, block_size=2) > 20


@pytest.mark.parametrize(
    "limit", [{"max_num_seqs": 1}, {"profile": FLAT.model_copy(update={"kv_tokens": 60})}]
)
def test_latency_in_a_queue_is_what_theory_gives(system, limit):
    """Pollaczek and Khinchine: at half load, with one service time, the mean wait is half of it."""
    rng = random.Random(0)
    gaps = [rng.expovariate(0.5 / 4.1) for _ in range(2000)]
    requests = [TYPICAL._replace(time=time) for time in accumulate(gaps)]
    one_at_a_time = system(**{"profile": FLAT} | limit).with_block_size(0)
    one_at_a_time.scaling["Target"].metrics_interval_s = 100
    simulation = Simulation(one_at_a_time, requests).run()
    assert sum(simulation.latencies) / len(requests) == pytest.approx(1.5 * 4.1, rel=0.05)


def test_a_full_queue_refuses(system):
    simulation = Simulation(
        system(FLAT, max_num_seqs=2, router={"max_waiting_requests": 3}), [TYPICAL] * 9
    ).run()
    assert (len(simulation.latencies), simulation.num_refused) == (5, 4)


def test_the_routers_table_decides_by_the_depth_of_each_target(system):
    pair = system(
        FLAT, targets=(2, 2), speculative_config=INLINE, router={"table": [{"max_depth": 1, "block_size": 2}]}
    )
    latencies = sorted(Simulation(pair, [TYPICAL] * 3).run().latencies)
    assert latencies == pytest.approx([2.86, 2.86, 2.86 + 17 * 0.1])


def test_drafters_yield_their_gpus_at_the_peak_and_return(system):
    requests = evenly_spaced(4, 0, 60) + evenly_spaced(0.1, 60, 300) + evenly_spaced(4, 300, 800)
    simulation = Simulation(system(FLAT, targets=(1, 3), drafters=(0, 1), max_gpus=3), requests).run()
    counts = [(entry.targets, entry.drafters) for entry in simulation.replica_history]
    assert counts[1] == counts[-1] == (1, 1)
    assert (3, 0) in counts
    assert max(map(sum, counts)) == 3
    assert all(change["reason"] != "set by Serve" for change in simulation.controller.changes)


def test_a_request_waits_for_a_target_that_was_scaled_to_zero(system):
    simulation = Simulation(
        system(FLAT, targets=(0, 1)).with_block_size(0), [TYPICAL, TYPICAL._replace(time=599)]
    ).run()
    assert scaling_changes(simulation) == [("Target", 1, 0), ("Target", 0, 1)]
    assert simulation.latencies[1] == pytest.approx(1 + 30 + 4.1)


@pytest.mark.parametrize(("placement", "gpus"), [("dedicated", 7), ("shared", 6), ("inline", 6)])
def test_gpu_hours_count_every_rank_and_only_a_dedicated_drafter(system, placement, gpus):
    fixed = system(FLAT, targets=(3, 3), tensor_parallel_size=2, speculative_config={"placement": placement})
    rows = {row.arm: row for row in simulate_arms(fixed, [TYPICAL, TYPICAL._replace(time=360)], [2])}
    assert list(rows) == ["auto", "bypass", "block 2"]
    assert rows["block 2"].gpu_hours == pytest.approx(gpus * (360 + rows["block 2"].latency_p95) / 3600)
    assert rows["block 2"].drafter_gpu_hours == pytest.approx(rows["block 2"].gpu_hours * (gpus - 6) / gpus)
    assert rows["bypass"].gpu_hours == pytest.approx(6 * 364.1 / 3600)


def test_the_default_rate_fills_the_largest_pool(system):
    plain = system(FLAT, targets=(1, 5), max_gpus=3).with_block_size(0)
    assert max_request_rate(plain, TraceRequest(0, 1, 50)) == pytest.approx(3 * 8 / 5)


@pytest.mark.parametrize("seed", range(8))
def test_any_system_serves_or_refuses_every_request_and_none_beats_its_passes(system, seed):
    pick = random.Random(seed).choice
    kv_tokens = pick([40, 4096])
    acceptance = pick([[0], [0.9, 0.6], [1]])
    random_system = system(
        FLAT.model_copy(update={"kv_tokens": kv_tokens, "acceptance": acceptance}),
        targets=(pick([0, 1]), 3),
        drafters=(pick([0, 1]), 2),
        max_gpus=pick([None, 2]),
        router={
            "policy": pick(["auto", "auto", "table", "fixed", "off"]),
            "max_waiting_requests": pick([0, 9]),
        },
        max_num_seqs=pick([1, 6]),
        max_num_batched_tokens=pick([4, 64]),
    )
    shape = pick(["burst", "daily"])
    typical = TraceRequest(0, pick([1, 30]), pick([1, 30]))
    requests = generate_trace(shape, 2, 200, typical, kv_tokens, seed)
    simulation = Simulation(random_system, requests).run()
    assert len(simulation.latencies) + simulation.num_refused == len(requests)
    assert all(
        0.0999 < first <= whole
        for first, whole in zip(simulation.first_token_latencies, simulation.latencies, strict=True)
    )
    assert all(earlier.time <= later.time for earlier, later in pairwise(simulation.replica_history))
    assert all(
        counts.targets + counts.drafters <= random_system.max_gpus for counts in simulation.replica_history
    )
