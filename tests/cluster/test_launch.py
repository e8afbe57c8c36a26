"""Other ways to start: on a running Ray, by `serve run`, with too few GPUs, and with autoscaling."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import psutil
import pytest

from tests.serving import BIN, eventually, finish, free_port, running, serving, with_faults, write_config

pytestmark = pytest.mark.slow
HEAD_SCRIPT = """
import json, os, sys
from leadout.cluster.environment import prepare_environment
prepare_environment(embedded=True)
import ray
from leadout.cluster.connection import embedded_ray
with embedded_ray(gpus=1):
    print(json.dumps([ray.get_runtime_context().gcs_address, dict(os.environ)]), flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def args(target, drafter):
    return {"model": target, "speculative_config": {"model": drafter}}


def refusal(*arguments, env=os.environ):
    """Run a `leadout serve` that must exit with 1 and leave no process, and return its one line of error."""
    port = str(free_port())
    command = [BIN / "leadout", "serve", *arguments, "--port", port]
    result = subprocess.run(command, env={**env, "LEADOUT_TEST_RUN": port}, capture_output=True, text=True)
    assert result.returncode == 1
    for process in psutil.process_iter(["environ"]):
        assert (process.info["environ"] or {}).get("LEADOUT_TEST_RUN") != port
    (message,) = result.stderr.splitlines()
    return message


def test_too_few_gpus(tmp_path, args):
    config, _ = write_config(tmp_path, args, Target={"num_replicas": 2})
    assert "need 2 GPUs, and there are 1" in refusal(config, "--num-gpus", "1")


class TestOnARunningCluster:
    """These share one Ray, so the second also shows that the first left it fit for use."""

    @pytest.fixture(scope="class")
    @staticmethod
    def cluster(tmp_path_factory):
        """Yield the address of a Ray with one logical GPU, and the environment that holds its token."""
        command = [sys.executable, "-c", HEAD_SCRIPT]
        environment = with_faults(tmp_path_factory.mktemp("cluster")) | {"NUMBA_NUM_THREADS": "1"}
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
        ) as head:
            yield json.loads(head.stdout.readline())
            assert head.poll() is None
            head.communicate()

    def test_joining_shares_its_one_gpu_and_leaves_it_running(self, tmp_path, args, cluster):
        address, environment = cluster
        args["speculative_config"]["placement"] = "shared"
        message = refusal("--model", "/no/such/folder", "--address", address, env=environment)
        assert message == "error: There is no folder /no/such/folder."
        with serving(tmp_path, args, "--address", address, env=environment) as server:
            status = server.status()
            assert status["targets"][0]["gpus"] == status["drafters"][0]["gpus"] == [0]
            assert server.complete(4).speculation["accepted"] > 0
            assert "already runs" in refusal("--address", address, env=environment)
            assert server.healthy()
            stop = [BIN / "leadout", "stop", "--address", address]
            assert (
                subprocess.check_output(stop, env=environment, text=True) == "Draining leadout.\nStopped.\n"
            )
            assert server.process.wait(60) == 0

    def test_rays_own_serve_run_with_an_inline_drafter_and_a_key_set_later(self, tmp_path, args, cluster):
        address, environment = cluster
        args["speculative_config"].update(method="draft_model", placement="inline")
        # Written out as `apply` would complete it, since Serve restarts for a new method or bounds block.
        deployments = {
            "Router": {"user_config": {"policy": "fixed"}},
            "Target": {"autoscaling_config": {"min_replicas": 1, "max_replicas": 1}},
        }
        config, port = write_config(tmp_path, args, **deployments)
        command = [BIN / "serve", "run", config, "--address", address]
        with running(command, port, tmp_path, env=environment) as server:
            assert server.status()["drafters"] == []
            assert server.complete().speculation["accepted"] > 0

            (target,) = server.status()["targets"]
            apply = [BIN / "leadout", "apply", config, "--address", address]
            output = subprocess.check_output(apply, env=environment | {"LEADOUT_API_KEY": "hush"}, text=True)
            assert "API keys: 1 added, 0 revoked.\nNothing restarts." in output
            assert server.call("/v1/models")[0] == 401
            server.key = "hush"
            server.client.api_key = "hush"
            assert server.complete().speculation["accepted"] > 0
            assert [replica["pid"] for replica in server.status()["targets"]] == [target["pid"]]


def replica_counts(server):
    """Return the numbers of Targets and of Drafters."""
    status = server.status()
    return len(status["targets"]), len(status["drafters"])


@contextmanager
def steady_load(server, num_streams, block_size):
    """Keep this many streams running for the length of the block. Every one of them must finish."""
    done = Event()

    def run_client():
        while not done.is_set():
            assert finish(server.complete(block_size, max_tokens=100, stream=True))[1]["steps"]

    with ThreadPoolExecutor(num_streams) as pool:
        clients = [pool.submit(run_client) for _ in range(num_streams)]
        try:
            yield
        finally:
            done.set()
        for client in clients:
            client.result()


def test_replicas_follow_the_load(tmp_path, args):
    quick = {"upscale_delay_s": 0, "downscale_delay_s": 3, "metrics_interval_s": 0.5, "look_back_period_s": 2}
    target_bounds = {"min_replicas": 1, "max_replicas": 2, "target_ongoing_requests": 2}
    target = {"autoscaling_config": quick | target_bounds}
    drafter = {"autoscaling_config": quick | {"min_replicas": 0, "max_replicas": 1}}

    with serving(
        tmp_path, args, "--num-gpus", "0", env=with_faults(tmp_path), Target=target, Drafter=drafter
    ) as server:
        with steady_load(server, num_streams=1, block_size=0):
            assert replica_counts(server) == (1, 0)
        with steady_load(server, num_streams=8, block_size=0):
            eventually(lambda: replica_counts(server) == (2, 0))
        with steady_load(server, num_streams=1, block_size=3):
            eventually(lambda: replica_counts(server) == (1, 1))
            eventually(lambda: server.complete(3).speculation["accepted"])
        with steady_load(server, num_streams=1, block_size=0):
            eventually(lambda: replica_counts(server) == (1, 0))
