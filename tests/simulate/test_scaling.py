"""The autoscaler in a whole simulation: beside a system with no drafter, and against latency goals."""

import pytest

from leadout.autoscale.capacity import LatencyGoals
from leadout.tools.simulate.profile import H100_ESTIMATE
from leadout.tools.simulate.report import ArmResult, max_request_rate, simulate_arms
from leadout.tools.simulate.system import System
from leadout.tools.simulate.trace import TraceRequest, generate_trace
from leadout.tools.simulate.verdict import write_verdict

TYPICAL = TraceRequest(0, 500, 400)


def run(system, requests):
    return next(simulate_arms(system, requests, []))


@pytest.mark.parametrize(
    ("shape", "minutes"),
    [("burst", 20), *(pytest.param(shape, 60, marks=pytest.mark.slow) for shape in ("burst", "daily"))],
)
def test_a_drafter_costs_the_pool_neither_its_headroom_nor_more_targets(shape, minutes):
    system = System.load(None, H100_ESTIMATE, start_up_seconds=90)
    rate = 0.9 * max_request_rate(system, TYPICAL)
    requests = generate_trace(shape, rate, 60 * minutes, TYPICAL, H100_ESTIMATE.kv_tokens, seed=0)
    auto = run(system, requests)
    bypass = run(system.with_block_size(0), requests)
    assert auto.latency_median <= bypass.latency_median
    assert auto.latency_p95 <= bypass.latency_p95
    assert auto.first_token_p95 <= bypass.first_token_p95
    assert auto.target_gpu_hours <= bypass.target_gpu_hours


@pytest.mark.parametrize(("key", "goal_s"), [("ttft_goal_s", 0.1), ("tpot_goal_s", 0.017)])
def test_a_goal_is_met_and_with_few_more_targets_than_it_takes(system, key, goal_s):
    pool = system(targets=(1, 20), goals={key: goal_s}, max_num_batched_tokens=1024).with_block_size(0)
    assert pool.scaling["Target"].target_ongoing_requests == 48
    pool.scaling["Target"].initial_replicas = 4
    requests = generate_trace("steady", 25, 150, TYPICAL, H100_ESTIMATE.kv_tokens, seed=0)
    scaled = run(pool, requests)
    assert f"{key} {goal_s} is met" in write_verdict([scaled], pool.goals)[0]
    halved = run(pool.with_replicas(scaled.replicas[-1].targets // 2, 0), requests)
    assert "MISSED" in write_verdict([halved], pool.goals)[0]


def arm(name, first_token_p95=1, drafter_gpu_hours=0, **figures):
    figures = {"latency_median": 4, "latency_p95": 8, "refused": 0} | figures
    return ArmResult(
        arm=name,
        first_token_p95=first_token_p95,
        gpu_hours=2 + drafter_gpu_hours,
        target_gpu_hours=2,
        drafter_gpu_hours=drafter_gpu_hours,
        latency_p95_by_window=[],
        replicas=[],
        changes=[],
        **figures,
    )


def test_the_verdict_puts_the_drafters_hours_beside_what_they_bought_and_names_any_loss():
    good = write_verdict([arm("auto", drafter_gpu_hours=1, latency_median=2), arm("bypass")], LatencyGoals())
    assert good[:2] == ["For 1.00 GPU-hours of drafters, auto takes:", "  the median from 4 to 2 s (-50.0%)"]
    assert good[-1].endswith("no worse than no drafter in any of these, for 1.50 times the GPU-hours in all.")
    bad = write_verdict([arm("auto", first_token_p95=9, refused=3), arm("bypass")], LatencyGoals())
    assert bad[-1] == "Verdict: auto is WORSE than no drafter in the first-token p95 and refused requests."
