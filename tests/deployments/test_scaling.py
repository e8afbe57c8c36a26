"""The autoscaler on real Ray, with three logical GPUs. Prometheus scrapes the server meanwhile."""

import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.prometheus import MONITORING, dashboard_queries, is_about_learning, require_answers
from tests.serving import eventually, serving, with_faults

pytestmark = pytest.mark.slow


QUICK = {"upscale_delay_s": 1, "downscale_delay_s": 3, "metrics_interval_s": 1, "look_back_period_s": 3}
needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus is not installed")


@pytest.fixture(scope="module")
def server(tmp_path_factory, target, drafter):
    folder = tmp_path_factory.mktemp("server")
    args = {"model": target, "speculative_config": {"model": drafter, "placement": "dedicated"}}
    targets = {"min_replicas": 1, "max_replicas": 2, "target_ongoing_requests": 4} | QUICK
    drafters = {"min_replicas": 0, "initial_replicas": 1, "max_replicas": 1} | QUICK
    deployments = {
        "Router": {"user_config": {"policy": "table", "table": [{"max_depth": 1, "block_size": 3}]}},
        "Target": {"autoscaling_config": targets, "graceful_shutdown_timeout_s": 2},
        "Drafter": {"autoscaling_config": drafters},
    }
    with serving(folder, args, "--num-gpus", "3", env=with_faults(folder), **deployments) as server:
        yield server


@contextmanager
def load(server, streams, block_size=None):
    """Keep `streams` requests running during the block. One that fails or differs fails the test."""
    expected = server.complete(0, max_tokens=100).choices[0].text
    done = threading.Event()

    def stream():
        while not done.is_set():
            assert server.complete(block_size, max_tokens=100).choices[0].text == expected

    with ThreadPoolExecutor(streams) as clients:
        running = [clients.submit(stream) for _ in range(streams)]
        try:
            yield
        finally:
            done.set()
    for future in running:
        future.result()


def counts(server):
    status = server.status()
    return len(status["targets"]), len(status["drafters"])


def test_load_adds_a_target_and_releases_the_drafter_and_a_lighter_load_undoes_both(server):
    with load(server, 7, block_size=0):
        eventually(lambda: counts(server) == (2, 0))
    with load(server, 1):
        eventually(lambda: counts(server) == (1, 1))
        accepted = server.metric("spec_decode_num_accepted_tokens_total")
        eventually(lambda: server.metric("spec_decode_num_accepted_tokens_total") > accepted)
    eventually(server.idle)
    assert server.metric("num_requests_running") == server.metric("kv_cache_usage_perc") == 0
    changes = server.status()["scaling"]
    moves = {(change["deployment"], change["from"], change["to"]) for change in changes}
    assert moves >= {("Target", 1, 2), ("Target", 2, 1), ("Drafter", 1, 0), ("Drafter", 0, 1)}
    assert all(change["reason"] for change in changes)


@needs_prometheus
def test_promtool_accepts_the_metrics_and_the_rules(server):
    lint = subprocess.run(
        ["promtool", "check", "metrics"], input=server.call("/metrics")[1], text=True, capture_output=True
    )
    # The colon is vLLM's convention, and promtool's only complaint.
    assert {line.partition(" ")[2] for line in lint.stderr.splitlines()} <= {
        "metric names should not contain ':'"
    }
    assert lint.returncode in (0, 3)
    subprocess.run(["promtool", "check", "config", MONITORING / "prometheus.yaml"], check=True)
    subprocess.run(["promtool", "test", "rules", Path(__file__).with_name("alert_cases.yaml")], check=True)


@needs_prometheus
def test_every_query_of_the_dashboard_returns_data(server, tmp_path):
    queries = [query for query in dashboard_queries() if not is_about_learning(query)]
    with load(server, 1):
        require_answers(server, tmp_path, queries)
