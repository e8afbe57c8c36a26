import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray.serve._private.config import ReplicaConfig

from leadout.cluster.capacity import Cluster
from leadout.cluster.placement import HEAD, claims, drafter_cards, place
from leadout.errors import StartupError
from tests.configs import asking, config, node


def shares(placed):
    return [[bundle.get("GPU", 0) for bundle in claim.bundles] for claim in claims(placed).values()][1:]


UP_TO_FOUR = {"autoscaling_config": {"min_replicas": 1, "max_replicas": 4}}


@pytest.mark.parametrize(
    ("asked", "gpus", "expected", "cards"),
    [
        ({}, 0, [[0], [0]], 0),
        ({}, 1, [[0.6], [0.1]], 0),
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
        ({"Target": asking(accelerator_type="H100")}, 0, [[0.6], [0.1]], 0),
        ({"Target": asking(label_selector={"ray.io/accelerator-type": "H100"})}, 0, [[0.6], [0.1]], 0),
        ({"Drafter": asking(accelerator_type="L4")}, 0, [[1], [1]], 1),
    ],
)
def test_shares_of_a_card(asked, gpus, expected, cards):
    placed = place(config(**asked), gpus)
    assert (shares(placed), drafter_cards(placed)) == (expected, cards)


def test_every_rank_and_a_sharing_drafter_go_to_the_targets_kind_of_node():
    target = asking(accelerator_type="H100", label_selector={"rack": "a"}, resources={"nvlink": "1"})
    deployments = place(config(ranks=2, Target=target), 0).deployments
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
    assert claims(place(config(), 1))["Router"].bundles == [{HEAD: 0.001}]
    assert claims(place(config(Router=asking(label_selector={"a": "b"})), 1))["Router"] == ([{}], {"a": "b"})


@given(
    st.integers(1, 4),
    st.integers(1, 2),
    st.integers(0, 9),
    st.sampled_from([{}, asking(num_cpus=2), asking(memory=1e9, label_selector={"a": "b"})]),
)
def test_serve_accepts_what_is_placed_and_placing_again_changes_nothing(ranks, draft_ranks, gpus, target):
    placed = place(config(ranks, draft_ranks, Target=target), gpus)
    for deployment in placed.deployments.values():
        options = {key: value for key, value in deployment.items() if key.startswith(("ray_", "placement_"))}
        ReplicaConfig.create("code", **options)
    assert place(placed, 0).tree == place(placed, 64).tree == placed.tree
    assert [len(each) for each in shares(placed)] == [ranks, draft_ranks]
    assert all(len(each) == 1 or not 0 < each[0] <= 0.5 for each in shares(placed))


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"Target": asking(num_gpus=2)}, "set tensor_parallel_size"),
        ({"ranks": 2, "Target": asking(num_gpus=0.5)}, "two ranks of the Target"),
        ({"draft_ranks": 2, "placement": "shared"}, "two ranks of the Drafter"),
        ({"placement": "shared", "Target": asking(num_gpus=1)}, "room for both"),
        ({"placement": "shared", "Drafter": asking(accelerator_type="L4")}, "different nodes"),
        ({"placement": "dedicated", "Drafter": asking(num_gpus=0.5)}, "whole cards"),
        ({"device": "cpu", "Target": asking(num_gpus=1)}, "device is cpu"),
        ({"Target": asking(num_gpus=0, accelerator_type="L4")}, "num_gpus is 0"),
        ({"ranks": 2, "Target": {"placement_group_bundles": [{"GPU": 1}]}}, "must hold 2"),
        ({"ranks": 2, "Target": {"max_replicas_per_node": 1}}, "cannot be used with tensor_parallel_size"),
    ],
)
def test_a_contradiction_is_refused(asked, message):
    with pytest.raises(StartupError, match=message):
        place(config(**asked), 4)


@pytest.mark.parametrize(
    ("asked", "nodes", "message"),
    [
        ({"ranks": 4}, [node(2)], "need 4 GPUs, and there are 2.*lower tensor_parallel_size"),
        ({"placement": "dedicated"}, [node(1)], "need 2 GPUs, and there are 1.*placement: shared"),
        ({"device": "gpu"}, [node(0)], "there are 0.*device: cpu"),
        ({"Target": asking(accelerator_type="H100")}, [node(2)], "accelerator_type:H100"),
        ({"Target": asking(label_selector={"rack": "b"})}, [node(2, {"rack": "a"})], "No node has.*rack"),
        (
            {"ranks": 2, "Target": asking(label_selector={"rack": "in(a, c)"})},
            [node(1, {"rack": "a"}), node(4, {"rack": "b"})],
            "there are 1 on the nodes that it chooses",
        ),
        ({}, [node(0, {"ray.io/node-group": "head"})], "may add nodes.*device: gpu"),
    ],
)
def test_what_could_never_start_is_refused(asked, nodes, message):
    with pytest.raises(StartupError, match=message):
        Cluster(nodes).fit(config(**asked))


def test_a_cluster_that_may_grow_is_asked_for_cards_that_it_lacks():
    placed = Cluster([node(0, {"ray.io/node-group": "head"})]).fit(config(ranks=2, device="gpu"))
    assert shares(placed) == [[0.6, 0.6], [0.1]]
