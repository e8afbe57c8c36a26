import random
from itertools import pairwise

import pytest

from leadout.tools.simulate.profile import Profile
from leadout.tools.simulate.report import compare, full_rate
from leadout.tools.simulate.simulation import Simulation
from leadout.tools.simulate.trace import Request, shaped

# A pass of up to 16 tokens takes 0.1 s, and a pass of the drafter a tenth of that.
FLAT = Profile(verify=[(1, 0.1), (16, 0.1)], draft=[(1, 0.01), (16, 0.01)], acceptance=[0.5], kv_tokens=4096)
TYPICAL = Request(0, 8, 41)


def every(seconds, start, end):
    return [TYPICAL._replace(time=start + i * seconds) for i in range(round((end - start) / seconds))]


def scaling(run):
    return [(change["deployment"], change["from"], change["to"]) for change in run.controller.changes]


@pytest.mark.parametrize(
    ("block", "latency"), [(0, 0.1 + 40 * 0.1), (1, 0.1 + 27 * 0.11), (2, 0.1 + 23 * 0.12)]
)
def test_a_lone_request_takes_its_passes(system, block, latency):
    run = Simulation(system(FLAT).with_block(block), [TYPICAL]).run()
    assert (*run.first_tokens, *run.latencies) == pytest.approx((0.1, latency))


@pytest.mark.parametrize(
    "limit", [{"max_num_seqs": 1}, {"profile": FLAT.model_copy(update={"kv_tokens": 60})}]
)
def test_latency_in_a_queue_is_what_theory_gives(system, limit):
    """Pollaczek and Khinchine: at half load, with one service time, the mean wait is half of it."""
    chance, time = random.Random(0), 0
    requests = [TYPICAL._replace(time=(time := time + chance.expovariate(0.5 / 4.1))) for _ in range(2000)]
    one_at_a_time = system(**{"profile": FLAT} | limit).with_block(0)
    one_at_a_time.scaling["Target"].metrics_interval_s = 100
    run = Simulation(one_at_a_time, requests).run()
    assert sum(run.latencies) / len(requests) == pytest.approx(1.5 * 4.1, rel=0.05)


def test_a_full_queue_refuses(system):
    run = Simulation(system(FLAT, max_num_seqs=2, router={"max_waiting_requests": 3}), [TYPICAL] * 9).run()
    assert (len(run.latencies), run.refused) == (5, 4)


def test_the_routers_table_decides_by_the_depth_of_each_target(system):
    pair = system(
        FLAT, targets=(2, 2), drafters=(2, 2), router={"table": [{"max_depth": 1, "block_size": 2}]}
    )
    latencies = sorted(Simulation(pair, [TYPICAL] * 3).run().latencies)
    assert latencies == pytest.approx([2.86, 2.86, 2.86 + 17 * 0.1])


def test_drafters_yield_their_cards_at_the_peak_and_return(system):
    requests = every(4, 0, 60) + every(0.1, 60, 300) + every(4, 300, 800)
    run = Simulation(system(FLAT, targets=(1, 3), drafters=(0, 1), max_gpus=3), requests).run()
    counts = [(moment.targets, moment.drafters) for moment in run.moments]
    assert counts[1] == counts[-1] == (1, 1) and (3, 0) in counts
    assert max(map(sum, counts)) == 3
    assert all(change["reason"] != "set by Serve" for change in run.controller.changes)


def test_a_request_waits_for_a_target_that_was_scaled_to_zero(system):
    run = Simulation(system(FLAT, targets=(0, 1)).with_block(0), [TYPICAL, TYPICAL._replace(time=599)]).run()
    assert scaling(run) == [("Target", 1, 0), ("Target", 0, 1)]
    assert run.latencies[1] == pytest.approx(1 + 30 + 4.1)


@pytest.mark.parametrize(("placement", "cards"), [("dedicated", 7), ("shared", 6), ("inline", 6)])
def test_gpu_hours_count_every_rank_and_only_a_dedicated_drafter(system, placement, cards):
    fixed = system(FLAT, targets=(3, 3), tensor_parallel_size=2, speculative_config={"placement": placement})
    rows = {row.arm: row for row in compare(fixed, [TYPICAL, TYPICAL._replace(time=360)], [2])}
    assert [*rows] == ["auto", "bypass", "block 2"]
    assert rows["block 2"].gpu_hours == pytest.approx(cards * (360 + rows["block 2"].latency_p95) / 3600)
    assert rows["bypass"].gpu_hours == pytest.approx(6 * 364.1 / 3600)


def test_the_default_rate_fills_the_largest_pool(system):
    plain = system(FLAT, targets=(1, 5), max_gpus=3).with_block(0)
    assert full_rate(plain, Request(0, 1, 50)) == pytest.approx(3 * 8 / 5)


@pytest.mark.parametrize("seed", range(8))
def test_any_system_serves_or_refuses_every_request_and_none_beats_its_passes(system, seed):
    pick = random.Random(seed).choice
    anything = system(
        FLAT.model_copy(
            update={"kv_tokens": (room := pick([40, 4096])), "acceptance": pick([[0], [0.9, 0.6], [1]])}
        ),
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
    requests = shaped(pick(["burst", "daily"]), 2, 200, Request(0, pick([1, 30]), pick([1, 30])), room, seed)
    run = Simulation(anything, requests).run()
    assert len(run.latencies) + run.refused == len(requests)
    assert all(0.0999 < first <= whole for first, whole in zip(run.first_tokens, run.latencies, strict=True))
    assert all(now.time <= then.time for now, then in pairwise(run.moments))
    assert all(moment.targets + moment.drafters <= anything.max_gpus for moment in run.moments)
