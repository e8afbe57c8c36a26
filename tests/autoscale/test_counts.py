import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leadout.autoscale.counts import Demand, ReplicaPool, drafter_demand, replica_counts, targets_wanted

pools = st.builds(
    ReplicaPool,
    desired=st.integers(0, 9),
    min_replicas=st.integers(0, 2),
    max_replicas=st.integers(2, 9),
    demand=st.none() | st.builds(Demand, st.floats(0, 20), st.just("load")),
    recent_peak=st.floats(0, 20),
    gpus_per_replica=st.sampled_from([0, 1, 2]),
)


@given(pools, pools, st.integers(8, 16) | st.just(math.inf), st.booleans())
def test_counts_stay_within_the_bounds_and_the_gpus(targets, drafters, max_gpus, skip_delay):
    for_targets, for_drafters = replica_counts(targets, drafters, max_gpus, skip_delay)
    assert targets.min_replicas <= for_targets.replicas <= targets.max_replicas
    assert drafters.min_replicas <= for_drafters.replicas <= drafters.max_replicas
    assert (
        for_targets.replicas * targets.gpus_per_replica + for_drafters.replicas * drafters.gpus_per_replica
        <= max_gpus
    )


@given(pools, pools, st.integers(8, 16))
def test_drafters_above_their_minimum_never_keep_a_target_out(targets, drafters, max_gpus):
    _, yielded = replica_counts(targets, drafters, max_gpus, skip_delay=True)
    for_targets, _ = replica_counts(targets, drafters._replace(desired=yielded.replicas), max_gpus)
    assert for_targets.replicas == targets_wanted(targets, drafters, max_gpus).replicas


@given(pools)
def test_a_count_that_was_granted_is_not_raised_again_by_the_same_demand(pool):
    granted = pool.recommend().replicas
    assert pool._replace(desired=granted).recommend().replicas <= granted


@pytest.mark.parametrize(
    ("drafting", "depth", "wanted"), [(0.05, 20, False), (1, 800, True), (0.05, 0.05, True)]
)
def test_a_stray_step_of_drafting_calls_no_drafter_but_a_lone_request_does(drafting, depth, wanted):
    assert bool(drafter_demand(drafting, 8, depth).replicas) == wanted
