"""The policy as the controller runs it: pickled by value, inside Serve's own factors, delays and bounds."""

import logging
import math
import random
import subprocess
import sys
from types import SimpleNamespace

import pytest
from ray.serve import autoscaling_policy

from leadout import cluster_store
from leadout.autoscale import Autoscaler
from tests.autoscale.controller import DOWNSCALE_DELAY_S, UPSCALE_DELAY_S, Controller, Deployment
from tests.fake_cluster_store import FakeInternalKV


@pytest.fixture(autouse=True)
def clock_and_store(monkeypatch):
    monkeypatch.setattr(Controller, "now", 0)
    monkeypatch.setattr(autoscaling_policy, "time", SimpleNamespace(time=lambda: Controller.now))
    monkeypatch.setattr(cluster_store, "internal_kv", FakeInternalKV())


def pair(targets=2, drafters=1, max_gpus=None, goals=None, **config):
    return Controller(
        max_gpus, goals, Target=Deployment(targets, min_replicas=1, **config), Drafter=Deployment(drafters)
    )


@pytest.mark.parametrize(
    ("load", "max_gpus", "counts"),
    [
        ({"queue_depth": 0}, None, [1, 0]),
        ({"queue_depth": 5, "drafting": 5}, None, [2, 2]),
        ({"queue_depth": 17}, None, [5, 0]),
        ({"queue_depth": 170, "drafting": 1}, None, [6, 1]),
        ({"queue_depth": 1, "queued": 8}, None, [3, 0]),
        ({"queue_depth": 3, "kv_pressure": 2.5}, None, [4, 0]),
        ({"queue_depth": 9, "kv_pressure": 0.1}, None, [3, 0]),
        ({"queue_depth": 12, "drafting": 12}, 4, [3, 1]),
        ({"queue_depth": 40, "drafting": 12}, 4, [4, 0]),
    ],
)
def test_targets_follow_depth_and_pages_and_drafters_follow_drafting(load, max_gpus, counts):
    assert pair(max_gpus=max_gpus).run(DOWNSCALE_DELAY_S + 2, **load) == counts


def test_a_trainer_with_its_own_gpu_comes_last_and_does_not_flap():
    controller = Controller(
        3, Target=Deployment(1, min_replicas=1), Drafter=Deployment(1), Trainer=Deployment(1, 0, 1)
    )
    controller.reported_by_each = {"trainer_gpus": 1}
    assert controller.run(30, queue_depth=2, drafting=2) == [1, 1, 1]
    assert controller.run(2, queue_depth=7, drafting=2) == [1, 1, 0]
    assert controller.run(5, queue_depth=2, drafting=2) == [1, 1, 0]
    assert controller.run(UPSCALE_DELAY_S + 3, queue_depth=7, drafting=2) == [2, 1, 0]
    assert controller.run(3 * DOWNSCALE_DELAY_S, queue_depth=2, drafting=2) == [1, 1, 1]
    assert max(map(sum, controller.history)) == 3


def test_a_trainer_that_shares_a_gpu_always_runs():
    controller = Controller(3, Target=Deployment(1, min_replicas=1), Trainer=Deployment(1, 0, 1))
    assert controller.run(DOWNSCALE_DELAY_S + 2, queue_depth=40) == [3, 1]


def test_a_trainer_stops_with_the_last_target():
    controller = Controller(3, Target=Deployment(1), Trainer=Deployment(1, 0, 1))
    assert controller.run(3 * DOWNSCALE_DELAY_S, queue_depth=0) == [0, 0]


def costs(step_s, prefill_s=0.0, **others):
    """What each Target reports of its passes. `step_s` gives a step's seconds from its sequences."""
    steps = {f"step_s_at_{size}": step_s(size) for size in (1, 2, 4, 8, 16, 32, 64)}
    return steps | {"prefill_s": prefill_s, "token_budget": 128} | others


def traffic(rate, prompt_tokens=100, reply_tokens=100):
    return {
        "arrival_rate": rate,
        "finish_rate": rate,
        "prompt_token_rate": rate * prompt_tokens,
        "reply_token_rate": rate * reply_tokens,
    }


@pytest.mark.parametrize(
    ("rate", "prefill_s", "held", "targets"),
    [
        (10, 0, {"queue_depth": 3}, 3),  # a reply lasts 1 s, so a target serves 4 a second
        (10, 0.002, {"queue_depth": 3}, 5),  # and each takes 0.2 s more to prefill
        (10, 0, {"queue_depth": 15}, 4),
        (10, 0, {"queue_depth": 3, "kv_pressure": 1.1}, 5),  # 2.2 requests fill a cache
        (0, 0, {"queue_depth": 0}, 1),
    ],
)
def test_targets_are_counted_by_arriving_work_or_by_the_queue_whichever_gives_more(
    rate, prefill_s, held, targets
):
    controller = pair(targets=1)
    controller.reported_by_each = costs(lambda size: 0.01, prefill_s)
    assert controller.run(UPSCALE_DELAY_S + 9, **held, **traffic(rate))[0] == targets


def test_one_long_reply_is_not_taken_for_a_burst_and_the_pool_goes_to_zero_after_it():
    controller = Controller(Target=Deployment(1))
    controller.reported_by_each = costs(lambda size: 0.1)
    for _ in range(3):  # a reply lasts 200 s, and Serve spreads each arrival over 20 s
        controller.run(20, queue_depth=1, **traffic(0.05, reply_tokens=2000))
        controller.run(180, queue_depth=1, **traffic(0))
    assert max(controller.history) == [1]
    assert controller.run(2 * DOWNSCALE_DELAY_S, queue_depth=0, **traffic(0)) == [0]


@pytest.mark.parametrize(
    ("goals", "targets", "reason"),
    [
        ({}, 2, "at queue depth 64"),
        ({"tpot_goal_s": 1}, 2, "at queue depth 64"),
        ({"tpot_goal_s": 0.02}, 4, "for tpot_goal_s 0.02"),  # 9 requests, each of 1.9 s
        ({"tpot_goal_s": 0.001}, 8, "tpot_goal_s 0.001 is out of reach"),
        ({"ttft_goal_s": 0.035, "tpot_goal_s": 1}, 3, "for ttft_goal_s 0.035"),  # 12 requests, each of 2.2 s
    ],
)
def test_a_latency_goal_adds_targets_as_far_as_they_help(goals, targets, reason):
    controller = pair(targets=1, goals=goals, target_ongoing_requests=64, max_replicas=99)
    controller.reported_by_each = costs(lambda size: 0.01 + 0.001 * size)
    assert controller.run(2 * UPSCALE_DELAY_S, queue_depth=5, drafting=1, **traffic(16))[0] == targets
    assert reason in controller.stored_changes()[-1]["reason"]


@pytest.mark.parametrize(
    ("per_sequence_s", "saving", "fixed", "max_targets", "drafters"),
    [
        (0.0001, 0.1, 0, 6, 1),  # a second target would gain 1.5%
        (0.01, 0.1, 0, 6, 0),  # it would gain 30%
        (0.01, 0.4, 0, 6, 1),
        (0.01, 0.1, 3, 6, 1),
        (0.01, 0.1, 0, 1, 1),
    ],
)
@pytest.mark.parametrize("drafters_before", [0, 1])
def test_a_drafter_has_a_gpu_only_while_it_gains_more_than_a_target_would(
    per_sequence_s, saving, fixed, max_targets, drafters, drafters_before
):
    controller = pair(targets=1, drafters=drafters_before, max_replicas=max_targets)
    controller.reported_by_each = costs(lambda size: 0.01 + per_sequence_s * size, drafter_saving=saving)
    load = {"queue_depth": 3, "drafting": 3, "fixed_drafting": fixed} | traffic(0.5)
    assert controller.run(DOWNSCALE_DELAY_S + 5, **load) == [1, drafters]


def test_serves_delays_are_kept():
    controller = pair()
    assert controller.run(UPSCALE_DELAY_S, queue_depth=20, drafting=1) == [2, 1]
    assert controller.run(1, queue_depth=20, drafting=1) == [5, 1]
    assert controller.run(DOWNSCALE_DELAY_S, queue_depth=0) == [5, 1]
    assert controller.run(1, queue_depth=0) == [1, 0]


def test_drafters_hand_their_gpus_to_targets_after_the_upscale_delay_and_get_them_back():
    controller = pair(targets=2, drafters=2, max_gpus=4)
    assert controller.run(UPSCALE_DELAY_S, queue_depth=40, drafting=8) == [2, 2]
    assert controller.run(4, queue_depth=40, drafting=8) == [4, 0]
    assert controller.run(DOWNSCALE_DELAY_S, queue_depth=6, drafting=6) == [4, 0]
    assert controller.run(2, queue_depth=6, drafting=6) == [2, 2]
    assert "targets come first" in controller.stored_changes()[0]["reason"]


@pytest.mark.parametrize("seed", range(6))
def test_the_gpus_requested_from_serve_never_exceed_max_gpus(seed):
    rng = random.Random(seed)
    controller = pair(max_gpus=6, upscaling_factor=[0.5, 1, 3][seed % 3], downscale_delay_s=30)
    controller.gpus_per_target = 1 + seed % 2
    controller.start_up_s = 20
    for _ in range(40):
        depth = rng.choice([0, 3, 7, 11, 40])
        controller.run(rng.randrange(1, 40), queue_depth=depth, drafting=rng.choice([0, depth]))
    gpus = [targets * controller.gpus_per_target + drafters for targets, drafters in controller.history]
    assert max(gpus) == 6


def test_a_load_that_hovers_at_a_boundary_does_not_flap():
    controller = pair(targets=3, max_gpus=4)
    for depth in [12.5, 11.5] * 3:
        controller.run(DOWNSCALE_DELAY_S + 20, queue_depth=depth, drafting=3)
    assert [(change["deployment"], change["to"]) for change in controller.stored_changes()] == [
        ("Drafter", 0),
        ("Target", 4),
    ]


def test_a_lull_as_the_delay_ends_does_not_take_more_than_the_calm_before_it():
    controller = pair(targets=6)
    controller.run(DOWNSCALE_DELAY_S - 3, queue_depth=14)
    assert controller.run(5, queue_depth=0)[0] == 4


@pytest.mark.parametrize("factor", [0.3, 1, 2])
@pytest.mark.parametrize(("silent", "depth"), [(1, 0), (1, 99), (2, 0), (0, math.nan), (0, 1j)])
def test_missing_or_broken_metrics_hold_the_counts(silent, depth, factor):
    controller = pair(drafters=2, upscaling_factor=factor)
    controller.num_silent = silent
    assert controller.run(DOWNSCALE_DELAY_S + 2, queue_depth=depth) == [2, 2]


@pytest.mark.parametrize("factor", [0.3, 1, 2])
@pytest.mark.parametrize("load", [{}, {"queue_depth": 19}], ids=["silent", "busy"])
def test_replicas_still_starting_are_neither_cancelled_nor_requested_twice(load, factor):
    controller = pair(upscaling_factor=factor)
    controller.deployments["Target"].ready_at += [math.inf] * 3
    assert controller.run(DOWNSCALE_DELAY_S + 2, **load)[0] == 5


def test_the_first_replicas_may_take_longer_to_start_than_the_downscale_delay():
    controller = Controller(
        Router=Deployment(2, min_replicas=1), Target=Deployment(3, min_replicas=1), Drafter=Deployment(2)
    )
    for deployment in controller.deployments.values():
        deployment.ready_at = [math.inf] * len(deployment.ready_at)
    assert controller.run(DOWNSCALE_DELAY_S + 2) == [2, 3, 2]


def test_everything_goes_to_zero_and_a_waiting_request_brings_it_back():
    controller = Controller(Target=Deployment(1), Drafter=Deployment(1))
    assert controller.run(DOWNSCALE_DELAY_S + 5, queue_depth=0) == [0, 0]
    assert controller.run(1, queued=1) == [1, 0]
    assert controller.run(2, queue_depth=1, drafting=1) == [1, 1]
    assert "no target is running" in controller.stored_changes()[-2]["reason"]


def test_beside_fixed_targets_drafters_go_by_their_own_load_and_one_stays():
    controller = Controller(Drafter=Deployment(1))
    assert controller.run(UPSCALE_DELAY_S + 1, drafting=9) == [3]
    assert controller.run(3 * DOWNSCALE_DELAY_S, drafting=0) == [1]


def test_a_change_is_logged_and_stored_when_serve_applies_it(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ray.serve"), "handlers", [caplog.handler])
    controller = pair()
    controller.run(UPSCALE_DELAY_S, queue_depth=11, drafting=1)
    assert controller.stored_changes() == []
    with caplog.at_level(logging.INFO, "ray.serve"):
        controller.run(5, queue_depth=11, drafting=1)
    reason = "queue depth 11.0, at 4 a replica"
    assert controller.stored_changes() == [
        {"time": UPSCALE_DELAY_S + 2, "deployment": "Target", "from": 2, "to": 3, "reason": reason}
    ]
    assert f"Target goes from 2 to 3 replicas: {reason}." in caplog.text


def test_the_latest_changes_outlive_the_policy_and_a_failing_store(monkeypatch):
    controller = pair(max_replicas=99)
    for count in range(3, 28):
        controller.run(UPSCALE_DELAY_S + 2, queue_depth=4 * count - 1, drafting=1)
    controller.wait_for_publisher()
    controller.restart()
    with monkeypatch.context() as patch:
        patch.setattr(cluster_store, "internal_kv", None)
        assert controller.run(UPSCALE_DELAY_S + 2, queue_depth=111, drafting=1) == [28, 1]
        controller.wait_for_publisher()
    controller.deployments["Target"] = Deployment(5, max_replicas=5)
    controller.run(1, queue_depth=111, drafting=1)
    assert [change["to"] for change in controller.stored_changes()] == [*range(10, 29), 5]
    assert controller.stored_changes()[-1]["reason"] == "its bounds are now 0 to 5"


@pytest.mark.parametrize("key", ["max_gpus", "ttft_goal_s", "tpot_goal_s"])
@pytest.mark.parametrize("value", [0, -1, True, "many", math.nan])
def test_a_bad_setting_is_refused(key, value):
    with pytest.raises(ValueError, match=f"{key} must be a number above 0"):
        Autoscaler(**{key: value})


def test_the_controller_can_import_it_without_torch():
    script = "import sys, leadout.autoscale; print(sorted({'torch', 'ray', 'numpy'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_routers_scale_by_relayed_requests_and_by_those_that_serve_counts():
    controller = Controller(Router=Deployment(1, min_replicas=1))
    assert controller.run(UPSCALE_DELAY_S + 2, queued=3, relayed_requests=9) == [3]
