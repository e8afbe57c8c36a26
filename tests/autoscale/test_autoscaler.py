"""The policy as the controller runs it: pickled by value, inside Serve's own factors, delays and bounds."""

import logging
import math
import random
import subprocess
import sys
from types import SimpleNamespace

import pytest
from ray.serve import autoscaling_policy
from ray.serve._private.common import DeploymentID
from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy

from leadout import cluster_store as board
from leadout.autoscale import Autoscaler

UP, DOWN = 10, 120
PICKLED = AutoscalingPolicy(policy_function="leadout.autoscale:Autoscaler")


class Store(dict):
    """In place of Ray's own."""

    def _internal_kv_put(self, key, value, namespace):
        self[key.encode()] = value

    def _internal_kv_get(self, key, namespace):
        return self[key]

    def _internal_kv_list(self, prefix, namespace):
        return [key for key in self if key.startswith(prefix.encode())]


class Deployment:
    def __init__(self, count, least=0, most=6, **config):
        self.ready_at = [0] * count
        config = {"target_ongoing_requests": 4, "upscale_delay_s": UP, "downscale_delay_s": DOWN} | config
        self.config = AutoscalingConfig(min_replicas=least, max_replicas=most, **config)


class Controller:
    now, start_up, gpus, silent = 0, 0, 1, 0

    def __init__(self, max_gpus=None, **deployments):
        self.deployments, self.max_gpus, self.history = deployments, max_gpus, []
        self.restart()

    def restart(self):
        self.autoscaler, self.state = PICKLED.get_policy()(self.max_gpus), {}

    @property
    def counts(self):
        return [len(each.ready_at) for each in self.deployments.values()]

    def run(self, seconds, queued=0, **load):
        """`load` is shared among the running replicas."""
        policy = autoscaling_policy._apply_app_level_autoscaling_config(self.autoscaler)
        for _ in range(seconds):
            Controller.now += 1
            contexts = [self.context(name, queued, load) for name in self.deployments]
            decisions, self.state = policy({each.deployment_id: each for each in contexts})
            for key, count in decisions.items():
                each = self.deployments[key.name]
                count = min(max(math.ceil(count), each.config.min_replicas), each.config.max_replicas)
                each.ready_at = (each.ready_at + [self.now + self.start_up] * count)[:count]
            self.history.append(self.counts)
        return self.counts

    def context(self, name, queued, load):
        each, key = self.deployments[name], DeploymentID(name, "app")
        running = [i for i, ready in enumerate(each.ready_at) if ready <= self.now]
        load, queued = {"drafting": 0} | load, 0 if name == "Drafter" else queued
        metrics = {
            metric: {i: load[metric] / len(running) for i in running[self.silent :]} for metric in load
        }
        metrics |= {"gpus": dict.fromkeys(running, self.gpus), "drafter_gpus": dict.fromkeys(running, 1)}
        bounds, state = (each.config.min_replicas, each.config.max_replicas), self.state.get(key, {})
        return AutoscalingContext(
            *(key, name, "app", len(running), len(each.ready_at), running, queued, queued, metrics, None),
            *(*bounds, state, None, None, self.now, each.config),
        )

    def posted(self):
        self.autoscaler._announcer._thread.submit(int).result()
        return board.ClusterStore("app", "scaling").read().get("autoscaler", [])


@pytest.fixture(autouse=True)
def clock_and_store(monkeypatch):
    monkeypatch.setattr(Controller, "now", 0)
    monkeypatch.setattr(autoscaling_policy, "time", SimpleNamespace(time=lambda: Controller.now))
    monkeypatch.setattr(board, "internal_kv", Store())


def pair(targets=2, drafters=1, max_gpus=None, **config):
    return Controller(max_gpus, Target=Deployment(targets, least=1, **config), Drafter=Deployment(drafters))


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
    assert pair(max_gpus=max_gpus).run(DOWN + 2, **load) == counts


def test_serves_delays_are_kept():
    controller = pair()
    assert controller.run(UP, queue_depth=20, drafting=1) == [2, 1]
    assert controller.run(1, queue_depth=20, drafting=1) == [5, 1]
    assert controller.run(DOWN, queue_depth=0) == [5, 1]
    assert controller.run(1, queue_depth=0) == [1, 0]


def test_drafters_hand_their_cards_to_targets_after_the_upscale_delay_and_get_them_back():
    controller = pair(targets=2, drafters=2, max_gpus=4)
    assert controller.run(UP, queue_depth=40, drafting=8) == [2, 2]
    assert controller.run(4, queue_depth=40, drafting=8) == [4, 0]
    assert controller.run(DOWN, queue_depth=6, drafting=6) == [4, 0]
    assert controller.run(2, queue_depth=6, drafting=6) == [2, 2]
    assert "targets come first" in controller.posted()[0]["reason"]


@pytest.mark.parametrize("seed", range(6))
def test_the_cards_asked_of_serve_never_exceed_max_gpus(seed):
    chance = random.Random(seed)
    controller = pair(max_gpus=6, upscaling_factor=[0.5, 1, 3][seed % 3], downscale_delay_s=30)
    controller.gpus, controller.start_up = 1 + seed % 2, 20
    for _ in range(40):
        depth = chance.choice([0, 3, 7, 11, 40])
        controller.run(chance.randrange(1, 40), queue_depth=depth, drafting=chance.choice([0, depth]))
    cards = [targets * controller.gpus + drafters for targets, drafters in controller.history]
    assert max(cards) == 6


def test_a_load_that_hovers_at_a_boundary_does_not_flap():
    controller = pair(targets=3, max_gpus=4)
    for depth in [12.5, 11.5] * 3:
        controller.run(DOWN + 20, queue_depth=depth, drafting=3)
    assert [(each["deployment"], each["to"]) for each in controller.posted()] == [
        ("Drafter", 0),
        ("Target", 4),
    ]


def test_a_lull_as_the_delay_ends_does_not_take_more_than_the_calm_before_it():
    controller = pair(targets=6)
    controller.run(DOWN - 3, queue_depth=14)
    assert controller.run(5, queue_depth=0)[0] == 4


@pytest.mark.parametrize("factor", [0.3, 1, 2])
@pytest.mark.parametrize(("silent", "depth"), [(1, 0), (1, 99), (2, 0), (0, math.nan), (0, 1j)])
def test_missing_or_broken_metrics_hold_the_counts(silent, depth, factor):
    controller = pair(drafters=2, upscaling_factor=factor)
    controller.silent = silent
    assert controller.run(DOWN + 2, queue_depth=depth) == [2, 2]


@pytest.mark.parametrize("factor", [0.3, 1, 2])
@pytest.mark.parametrize("load", [{}, {"queue_depth": 19}], ids=["silent", "busy"])
def test_replicas_still_starting_are_neither_cancelled_nor_asked_for_twice(load, factor):
    controller = pair(upscaling_factor=factor)
    controller.deployments["Target"].ready_at += [math.inf] * 3
    assert controller.run(DOWN + 2, **load)[0] == 5


def test_the_first_replicas_may_take_longer_to_start_than_the_downscale_delay():
    controller = Controller(
        Router=Deployment(2, least=1), Target=Deployment(3, least=1), Drafter=Deployment(2)
    )
    for each in controller.deployments.values():
        each.ready_at = [math.inf] * len(each.ready_at)
    assert controller.run(DOWN + 2) == [2, 3, 2]


def test_everything_goes_to_zero_and_a_waiting_request_brings_it_back():
    controller = Controller(Target=Deployment(1), Drafter=Deployment(1))
    assert controller.run(DOWN + 5, queue_depth=0) == [0, 0]
    assert controller.run(1, queued=1) == [1, 0]
    assert controller.run(2, queue_depth=1, drafting=1) == [1, 1]
    assert "no target is running" in controller.posted()[-2]["reason"]


def test_beside_fixed_targets_drafters_go_by_their_own_load_and_one_stays():
    controller = Controller(Drafter=Deployment(1))
    assert controller.run(UP + 1, drafting=9) == [3]
    assert controller.run(3 * DOWN, drafting=0) == [1]


def test_a_change_is_logged_and_posted_when_serve_applies_it(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ray.serve"), "handlers", [caplog.handler])
    controller = pair()
    controller.run(UP, queue_depth=11, drafting=1)
    assert controller.posted() == []
    with caplog.at_level(logging.INFO, "ray.serve"):
        controller.run(5, queue_depth=11, drafting=1)
    reason = "queue depth 11.0, at 4 a replica"
    assert controller.posted() == [
        {"time": UP + 2, "deployment": "Target", "from": 2, "to": 3, "reason": reason}
    ]
    assert f"Target goes from 2 to 3 replicas: {reason}." in caplog.text


def test_the_latest_changes_outlive_the_policy_and_a_failing_store(monkeypatch):
    controller = pair(most=99)
    for count in range(3, 28):
        controller.run(UP + 2, queue_depth=4 * count - 1, drafting=1)
    controller.posted()
    controller.restart()
    with monkeypatch.context() as patch:
        patch.setattr(board, "internal_kv", None)
        assert controller.run(UP + 2, queue_depth=111, drafting=1) == [28, 1]
        controller.autoscaler._announcer._thread.submit(int).result()
    controller.deployments["Target"] = Deployment(5, most=5)
    controller.run(1, queue_depth=111, drafting=1)
    assert [change["to"] for change in controller.posted()] == [*range(10, 29), 5]
    assert controller.posted()[-1]["reason"] == "its bounds are now 0 to 5"


@pytest.mark.parametrize("max_gpus", [0, -1, True, "many", math.nan])
def test_a_bad_max_gpus_is_refused(max_gpus):
    with pytest.raises(ValueError, match="max_gpus must be a number above 0"):
        Autoscaler(max_gpus)


def test_the_controller_can_import_it_without_torch():
    script = "import sys, leadout.autoscale; print(sorted({'torch', 'ray', 'numpy'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
