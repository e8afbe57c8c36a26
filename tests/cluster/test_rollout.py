"""What `leadout apply` makes of a new config: its changes, its restarts and its outage."""

import re

import pytest
from ray.serve.schema import ServeApplicationSchema

from leadout.cluster import capacity
from leadout.cluster.capacity import Cluster
from leadout.cluster.placement import place
from leadout.cluster.rollout import RunningApplication
from leadout.errors import StartupError
from tests.configs import actor_options, make_config, make_node

EVERYTHING = ["Router", "Target", "Drafter"]
OFF = {"user_config": {"policy": "off"}}


def running(old, gpus, labels=None):
    """Describe the config `old` as running with its initial replicas, on one node."""
    stored = ServeApplicationSchema.model_validate(old.application).model_dump(exclude_unset=True)
    counts = {name: old.initial_replicas(name) for name in old.deployments}
    return RunningApplication(stored, counts, Cluster([make_node(gpus, labels) | {"NodeID": "only"}]))


@pytest.mark.parametrize(
    ("change", "restarts"),
    [
        ({}, []),
        ({"Router": OFF}, []),
        ({"Target": {"autoscaling_config": {"min_replicas": 1, "max_replicas": 9}}}, []),
        ({"Target": {"graceful_shutdown_timeout_s": 5}}, []),
        ({"Drafter": actor_options(num_cpus=1)}, ["Drafter"]),
        ({"args": {"max_num_seqs": 3}}, EVERYTHING),
        ({"max_gpus": 2}, EVERYTHING),
    ],
)
def test_what_restarts(change, restarts):
    system = running(place(make_config(), 2), 2)
    assert system.restarts(system.place(make_config(**change))) == restarts


@pytest.mark.parametrize("then", [0, 1, 2, None])
@pytest.mark.parametrize("now", [0, 1, 8])
def test_a_live_change_restarts_nothing_though_nodes_have_come_or_gone(then, now):
    system = running(make_config() if then is None else place(make_config(), then), now)
    placed = system.place(make_config(Router=OFF))
    assert system.restarts(placed) == []
    assert system.changes(placed) == ["Router.user_config.policy: unset -> off"]


@pytest.mark.parametrize(("targets", "gpus"), [(1, 1), (2, 2)])
def test_a_live_change_leaves_a_shared_drafter_where_it_is(targets, gpus):
    target = {"num_replicas": targets}
    system = running(place(make_config(Target=target), gpus, may_inline=False), gpus)
    placed = system.place(make_config(Target=target, Router=OFF))
    assert placed.settings.speculative_config.placement == "shared"
    assert system.restarts(placed) == []


def test_more_replicas_may_need_another_placement_or_be_refused():
    system = running(place(make_config(), 2), 2)
    changes = system.changes(system.place(make_config(Target={"num_replicas": 2})))
    assert "args.speculative_config.placement: dedicated -> shared" in changes
    with pytest.raises(StartupError, match="need 3 GPUs, and there are 2"):
        system.place(make_config(Target={"num_replicas": 3}))


def test_a_variable_is_never_shown():
    system = running(place(make_config(), 1), 1)
    placed = system.place(make_config(Target=actor_options(runtime_env={"env_vars": {"HF_TOKEN": "hush"}})))
    assert system.changes(placed) == ["Target.ray_actor_options.runtime_env.env_vars.HF_TOKEN: changed"]


@pytest.mark.parametrize(
    ("options", "gpus", "idle", "outage"),
    [
        ({}, 0, 0, None),
        ({}, 1, 0.3, "no spare GPU .* nothing is served: new requests wait up to 120 s"),
        ({}, 2, 0, "no spare GPU"),
        ({}, 3, 1, None),
        ({}, 3, 0, "no spare GPU"),  # another application has it
        ({"max_gpus": 2}, 3, 1, "no spare GPU"),
        ({"ranks": 2}, 4, 1, "no spare GPU"),
        ({"Target": {"num_replicas": 4}}, 4, 1.5, "each of the 4 stops .* capacity is lower"),
        ({"Target": {"max_surge_percent": 50}}, 2, 0, "no spare GPU"),  # it would wait for ever
        ({"Target": {"max_surge_percent": 0}}, 3, 1, "max_surge_percent is 0"),
    ],
)
def test_an_outage_is_stated_unless_a_target_can_start_first(monkeypatch, options, gpus, idle, outage):
    monkeypatch.setattr(capacity, "available_resources_per_node", lambda: {"only": {"GPU": idle}})
    system = running(place(make_config(**options), gpus), gpus)
    placed = system.place(make_config(**options, args={"max_num_seqs": 3}))
    rollout = system.plan_target_rollout(placed, has_spare_memory=True)
    surge_percent = placed.deployments["Target"]["max_surge_percent"]
    if outage:
        assert rollout.is_outage
        assert re.search(outage, rollout.description)
        assert surge_percent == 0
    else:
        assert rollout == ("a new one loads before an old one drains.", False)
        assert surge_percent == 1


def test_a_full_machine_means_an_outage_but_a_growing_cluster_may_be_waited_for():
    system = running(place(make_config(), 0), 0)
    placed = system.place(make_config(args={"max_num_seqs": 3}))
    rollout = system.plan_target_rollout(placed, has_spare_memory=False)
    assert rollout.is_outage
    assert "no room" in rollout.description

    system = running(place(make_config(), 1), 1, {"ray.io/node-group": "head"})
    patient = make_config(args={"max_num_seqs": 3}, Target={"max_surge_percent": 10})
    assert not system.plan_target_rollout(system.place(patient), has_spare_memory=True).is_outage


def test_a_pool_that_is_running_keeps_its_count():
    def scaled(max_replicas):
        return make_config(Target={"autoscaling_config": {"min_replicas": 0, "max_replicas": max_replicas}})

    for count, initial in (5, None), (0, 1):
        system = running(place(scaled(6), 16), 16)
        system.num_replicas["Target"] = count
        placed = system.place(scaled(8))
        system.keep_replica_counts(placed.application)
        assert placed.deployments["Target"]["autoscaling_config"].get("initial_replicas") == initial
        assert system.changes(placed) == ["Target.autoscaling_config.max_replicas: 6 -> 8"]
