"""Placing a config: what each replica asks of Ray, and what a cluster refuses."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray.serve._private.config import ReplicaConfig

from leadout.cluster.app import _place_on_current_cluster
from leadout.cluster.capacity import Cluster
from leadout.cluster.placement import place
from leadout.cluster.resources import HEAD_RESOURCE, dedicated_gpus, replica_resources
from leadout.config import Config
from leadout.errors import StartupError
from tests.configs import actor_options, make_config, make_node


def gpu_fractions(placed):
    """Return the GPU fraction of each rank of the Target and, if there is one, of the Drafter."""
    resources = replica_resources(placed)
    del resources["Router"]
    return [[bundle.get("GPU", 0) for bundle in replica.bundles] for replica in resources.values()]


UP_TO_FOUR = {"autoscaling_config": {"min_replicas": 1, "max_replicas": 4}}


@pytest.mark.parametrize(
    ("options", "gpus", "fractions", "drafter_gpus"),
    [
        ({}, 0, [[0], [0]], 0),
        ({}, 1, [[1]], 0),
        ({"Target": actor_options(num_cpus=2)}, 1, [[1]], 0),
        ({"Target": actor_options(num_gpus=0.7)}, 1, [[0.7], [0.1]], 0),
        ({"Drafter": actor_options(num_cpus=1)}, 1, [[0.6], [0.1]], 0),
        ({"Drafter": {"autoscaling_config": {"min_replicas": 0}}}, 1, [[0.6], [0.1]], 0),
        ({"placement": "shared"}, 1, [[0.6], [0.1]], 0),
        ({"device": "cpu"}, 1, [[0], [0]], 0),
        ({}, 2, [[1], [1]], 1),
        ({"Target": UP_TO_FOUR}, 4, [[0.6], [0.1]], 0),
        ({"Target": UP_TO_FOUR, "max_gpus": 4}, 4, [[1], [1]], 1),
        ({"placement": "shared"}, 8, [[0.6], [0.1]], 0),
        ({"placement": "dedicated"}, 0, [[0], [0]], 0),
        ({"placement": "inline"}, 2, [[1]], 0),
        ({"ranks": 2}, 2, [[0.6, 0.6], [0.1]], 0),
        ({"ranks": 2}, 3, [[1, 1], [1]], 1),
        ({"ranks": 2, "draft_ranks": 2}, 4, [[1, 1], [1, 1]], 2),
        ({"ranks": 2, "draft_ranks": 2}, 0, [[0, 0], [0, 0]], 0),
        ({"device": "cpu"}, 2, [[0], [0]], 0),
        ({"device": "gpu"}, 0, [[0.6], [0.1]], 0),
        ({"Target": actor_options(accelerator_type="H100")}, 0, [[0.6], [0.1]], 0),
        ({"Target": actor_options(label_selector={"ray.io/accelerator-type": "H100"})}, 0, [[0.6], [0.1]], 0),
        ({"Drafter": actor_options(accelerator_type="L4")}, 0, [[1], [1]], 1),
    ],
)
def test_each_rank_gets_its_fraction_of_a_gpu(options, gpus, fractions, drafter_gpus):
    placed = place(make_config(**options), gpus)
    assert gpu_fractions(placed) == fractions
    assert dedicated_gpus(placed, "Drafter") == drafter_gpus


def learning(**speculative):
    return {"speculative_config": {"learn": {"path": "/drafters"}, **speculative}}


@pytest.mark.parametrize(
    ("options", "gpus", "fractions"),
    [
        ({"args": learning()}, 0, [[0], [0]]),
        ({"args": learning()}, 1, [[0.6], [0.1]]),
        ({"args": learning()}, 2, [[1], [1]]),
        ({"args": learning(), "Target": UP_TO_FOUR}, 4, [[0.6], [0.1]]),
        ({"args": learning(), "Target": UP_TO_FOUR, "max_gpus": 4}, 4, [[1], [1]]),
        ({"args": learning(), "Trainer": actor_options(num_gpus=0.2)}, 2, [[0.6], [0.2]]),
        ({"args": learning(model="small")}, 1, [[0.6], [0.1]]),
        ({"args": learning(model="small")}, 2, [[0.6], [1], [0.1]]),
        ({"args": learning(model="small")}, 3, [[1], [1], [1]]),
    ],
)
def test_the_trainer_gets_a_gpu_only_if_one_is_left(options, gpus, fractions):
    placed = Cluster([make_node(gpus)]).place(make_config(**options))
    assert gpu_fractions(placed) == fractions
    assert gpu_fractions(place(placed, gpus)) == fractions
    for gpus_at_build in 1, 8:  # `build_app` sees only the args, on a cluster that may have changed
        built = place(Config.parse(placed.application["args"]), gpus_at_build)
        assert dedicated_gpus(built, "Trainer") == dedicated_gpus(placed, "Trainer")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"args": learning(), "Trainer": {"num_replicas": 2}}, "only one Trainer"),
        ({"args": learning(), "Trainer": actor_options(num_gpus=2)}, "at most one GPU"),
        ({"args": learning(), "Target": actor_options(num_gpus=1)}, "let the Trainer share a GPU"),
        (
            {
                "args": learning(learn={"path": "/a", "placement": "shared"}),
                "Target": actor_options(num_gpus=1),
            },
            "0.1 for the Trainer",
        ),
        (
            {
                "args": learning(learn={"path": "/a", "placement": "dedicated"}),
                "Trainer": actor_options(num_gpus=0.5),
            },
            "the Trainer's num_gpus is 0.5",
        ),
        ({"args": learning(method="eagle3")}, "needs method dflash, or a model"),
        ({"args": learning(learn={"path": "drafters"})}, "must be absolute"),
        ({"args": learning(learn={"path": "/a", "retention_hours": 0})}, "must be above 0"),
        ({"args": learning(learn={"paht": "/a"})}, "Did you mean path"),
        ({"args": learning(learn={})}, "learn.path"),
        ({"args": learning(learn=True)}, "must hold keys and values"),
        ({"args": learning() | {"load_format": "dummy"}}, "nothing to learn from"),
    ],
)
def test_a_mistake_about_learning_is_named(options, message):
    with pytest.raises(StartupError, match=message):
        Cluster([make_node(1)]).place(make_config(**options))


@pytest.mark.parametrize("device", ["auto", "gpu"])
def test_plain_serve_keeps_the_drafter_that_its_file_may_list(monkeypatch, device):
    monkeypatch.setattr(Cluster, "current", lambda: Cluster([make_node(1)]))
    assert gpu_fractions(_place_on_current_cluster(make_config(device=device))) == [[0.6], [0.1]]


def test_every_rank_and_a_sharing_drafter_go_to_the_targets_kind_of_node():
    target = actor_options(accelerator_type="H100", label_selector={"rack": "a"}, resources={"nvlink": "1"})
    deployments = place(make_config(ranks=2, Target=target), 0).deployments
    rank = {"GPU": 0.6, "accelerator_type:H100": 0.001, "nvlink": 1}
    assert deployments["Target"]["placement_group_bundles"] == [rank, rank]
    assert deployments["Target"]["placement_group_bundle_label_selector"] == [{"rack": "a"}] * 2
    assert deployments["Drafter"]["ray_actor_options"] == {
        "num_cpus": 0,
        "num_gpus": 0.1,
        "accelerator_type": "H100",
        "label_selector": {"rack": "a"},
    }


def test_the_router_stays_on_the_head_unless_it_is_sent_elsewhere():
    assert replica_resources(place(make_config(), 1))["Router"].bundles == [{HEAD_RESOURCE: 0.001}]
    elsewhere = make_config(Router=actor_options(label_selector={"a": "b"}))
    assert replica_resources(place(elsewhere, 1))["Router"] == ([{}], {"a": "b"})


@given(
    st.integers(1, 4),
    st.integers(1, 2),
    st.integers(0, 9),
    st.sampled_from([{}, actor_options(num_cpus=2), actor_options(memory=1e9, label_selector={"a": "b"})]),
)
def test_serve_accepts_what_is_placed_and_placing_again_changes_nothing(ranks, draft_ranks, gpus, target):
    placed = place(make_config(ranks, draft_ranks, Target=target), gpus)
    for deployment in placed.deployments.values():
        options = {key: value for key, value in deployment.items() if key.startswith(("ray_", "placement_"))}
        ReplicaConfig.create("code", **options)
    assert place(placed, 0).tree == place(placed, 64).tree == placed.tree
    sizes = [ranks] if ranks == draft_ranks == gpus == 1 else [ranks, draft_ranks]
    assert [len(fractions) for fractions in gpu_fractions(placed)] == sizes
    for fractions in gpu_fractions(placed):
        two_ranks_fit_on_one_gpu = len(fractions) > 1 and 0 < fractions[0] <= 0.5
        assert not two_ranks_fit_on_one_gpu


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"Target": actor_options(num_gpus=2)}, "set tensor_parallel_size"),
        ({"ranks": 2, "Target": actor_options(num_gpus=0.5)}, "two ranks of the Target"),
        ({"draft_ranks": 2, "placement": "shared"}, "two ranks of the Drafter"),
        ({"placement": "shared", "Target": actor_options(num_gpus=1)}, "room for both"),
        ({"placement": "shared", "Drafter": actor_options(accelerator_type="L4")}, "different nodes"),
        ({"placement": "dedicated", "Drafter": actor_options(num_gpus=0.5)}, "whole GPUs"),
        ({"device": "cpu", "Target": actor_options(num_gpus=1)}, "device is cpu"),
        ({"Target": actor_options(num_gpus=0, accelerator_type="L4")}, "num_gpus is 0"),
        ({"ranks": 2, "Target": {"placement_group_bundles": [{"GPU": 1}]}}, "must hold 2"),
        ({"ranks": 2, "Target": {"max_replicas_per_node": 1}}, "cannot be used with tensor_parallel_size"),
    ],
)
def test_a_contradiction_is_refused(options, message):
    with pytest.raises(StartupError, match=message):
        place(make_config(**options), 4)


@pytest.mark.parametrize(
    ("options", "nodes", "message"),
    [
        ({"ranks": 4}, [make_node(2)], "need 4 GPUs, and there are 2.*lower tensor_parallel_size"),
        ({"placement": "dedicated"}, [make_node(1)], "need 2 GPUs, and there are 1.*placement: shared"),
        ({"device": "gpu"}, [make_node(0)], "there are 0.*device: cpu"),
        ({"Target": actor_options(accelerator_type="H100")}, [make_node(2)], "accelerator_type:H100"),
        (
            {"Target": actor_options(label_selector={"rack": "b"})},
            [make_node(2, {"rack": "a"})],
            "No node has.*rack",
        ),
        (
            {"ranks": 2, "Target": actor_options(label_selector={"rack": "in(a, c)"})},
            [make_node(1, {"rack": "a"}), make_node(4, {"rack": "b"})],
            "there are 1 on the nodes that it chooses",
        ),
        ({}, [make_node(0, {"ray.io/node-group": "head"})], "may add nodes.*device: gpu"),
    ],
)
def test_what_could_never_start_is_refused(options, nodes, message):
    with pytest.raises(StartupError, match=message):
        Cluster(nodes).place(make_config(**options))


def test_a_cluster_that_can_add_nodes_is_asked_for_gpus_that_it_lacks():
    placed = Cluster([make_node(0, {"ray.io/node-group": "head"})]).place(make_config(ranks=2, device="gpu"))
    assert gpu_fractions(placed) == [[0.6, 0.6], [0.1]]
