import math
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray.serve._private.common import DeploymentID
from ray.serve.config import AutoscalingConfig, AutoscalingContext

from leadout.autoscale import Autoscaler
from leadout.autoscale.counts import Pool, replica_counts


def context(name, running=1, wanted=None, least=0, queued=0, **metrics):
    return AutoscalingContext(
        deployment_id=DeploymentID(name),
        deployment_name=name,
        app_name="default",
        current_num_replicas=running,
        target_num_replicas=running if wanted is None else wanted,
        running_replicas=[*range(running)],
        total_num_requests=0,
        total_queued_requests=queued,
        aggregated_metrics={metric: dict(enumerate(values)) for metric, values in metrics.items()},
        raw_metrics=None,
        capacity_adjusted_min_replicas=least,
        capacity_adjusted_max_replicas=6,
        policy_state={},
        last_scale_up_time=None,
        last_scale_down_time=None,
        current_time=0,
        config=AutoscalingConfig(target_ongoing_requests=4, max_replicas=6),
    )


def decide(*contexts, max_gpus=None):
    counts, _ = Autoscaler(max_gpus)({each.deployment_id: each for each in contexts})
    return [counts[each.deployment_id] for each in contexts]


@pytest.mark.parametrize(
    ("depths", "drafting", "max_gpus", "counts"),
    [
        ([0, 0], [0, 0], None, [1, 0]),
        ([3, 2], [3, 2], None, [2, 2]),
        ([9, 8], [0, 0], None, [5, 0]),
        ([90, 80], [1, 0], None, [6, 1]),
        ([6, 6], [6, 6], 4, [3, 1]),
        ([20, 20], [6, 6], 4, [4, 0]),
    ],
)
def test_targets_follow_depth_and_drafters_follow_drafting(depths, drafting, max_gpus, counts):
    targets = context("Target", 2, least=1, queue_depth=depths, drafting=drafting, gpus=[1], drafter_gpus=[1])
    assert decide(targets, context("Drafter"), max_gpus=max_gpus) == counts


@pytest.mark.parametrize("depths", [[], [0], ["broken", 1]])
def test_missing_or_broken_metrics_hold_the_counts_starting_replicas_included(depths):
    assert decide(context("Target", 2, wanted=3, queue_depth=depths), context("Drafter", 2)) == [3, 2]


def test_requests_queued_in_the_router_count():
    assert decide(context("Target", queue_depth=[1], queued=8)) == [3]


def test_beside_fixed_targets_drafters_go_by_their_own_load_and_one_stays():
    assert decide(context("Drafter", drafting=[9])) == [3]
    assert decide(context("Drafter", drafting=[0])) == [1]


pools = st.builds(
    Pool,
    wanted=st.integers(0, 9),
    least=st.integers(0, 2),
    most=st.integers(2, 9),
    capacity=st.floats(0.5, 9),
    demand=st.none() | st.floats(0, 99),
    gpus=st.sampled_from([0, 1]),
)


@given(pools, pools, st.integers(4, 12) | st.just(math.inf))
def test_counts_stay_within_the_bounds_and_the_gpus(targets, drafters, max_gpus):
    target_count, drafter_count = replica_counts(targets, drafters, max_gpus)
    assert targets.least <= target_count <= targets.most
    assert drafters.least <= drafter_count <= drafters.most
    assert target_count * targets.gpus + drafter_count * drafters.gpus <= max_gpus


def test_the_controller_can_import_it_without_torch():
    script = "import sys, leadout.autoscale; print(sorted({'torch', 'ray', 'numpy'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
