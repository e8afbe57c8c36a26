"""Other ways to start: on a running Ray, by `serve run`, with too few GPUs, and with autoscaling."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from tests.serving import BIN, eventually, finish, free_port, running, serving, write_config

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
    def cluster():
        """Yield the address of a Ray with one logical GPU, and the environment that holds its token."""
        command = [sys.executable, "-c", HEAD_SCRIPT]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as head:
            yield json.loads(head.stdout.readline())
            assert head.poll() is None
            head.communicate()

    def test_joining_shares_its_one_gpu_and_leaves_it_running(self, tmp_path, args, cluster):
        address, environment = cluster
        message = refusal("--model", "/no/such/folder", "--address", address, env=environment)
        assert message == "error: There is no folder /no/such/folder."
        with serving(tmp_path, args, "--address", address, env=environment) as server:
            status = server.status()
            assert status["targets"][0]["gpus"] == status["drafters"][0]["gpus"] == [0]
            assert server.complete(4).speculation["accepted"] > 0
            assert "already runs" in refusal("--address", address, env=environment)
            assert server.healthy()
        assert server.process.returncode == 0

    def test_rays_own_serve_run_with_an_inline_drafter_and_a_key_set_later(self, tmp_path, args, cluster):
        address, environment = cluster
        args["speculative_config"]["placement"] = "inline"
        config, port = write_config(tmp_path, args, Router={"user_config": {"policy": "fixed"}})
        command = [BIN / "serve", "run", config, "--address", address]
        with running(command, port, tmp_path, env=environment) as server:
            assert server.status()["drafters"] == []
            assert server.complete().speculation["accepted"] > 0

            apply = [BIN / "leadout", "apply", config, "--address", address]
            output = subprocess.check_output(apply, env=environment | {"LEADOUT_API_KEY": "hush"}, text=True)
            assert "API keys: 1 added, 0 revoked.\nNothing restarts." in output
            assert server.call("/v1/models")[0] == 401
            server.key = "hush"
            assert server.call("/v1/models")[0] == 200


def test_replicas_follow_the_load(tmp_path, args):
    quick = {"upscale_delay_s": 0, "downscale_delay_s": 3, "metrics_interval_s": 0.5, "look_back_period_s": 2}
    target_bounds = {"min_replicas": 1, "max_replicas": 2, "target_ongoing_requests": 2}
    target = {"autoscaling_config": quick | target_bounds}
    drafter = {"autoscaling_config": quick | {"min_replicas": 0, "max_replicas": 1}}

    def replica_counts(num_streams, block_size):
        """Return the numbers of Targets and of Drafters while this many streams run."""
        streams = [server.complete(block_size, max_tokens=1500, stream=True) for _ in range(num_streams)]
        status = server.status()
        assert all(finish(stream)[1]["steps"] for stream in streams)
        return len(status["targets"]), len(status["drafters"])

    with serving(tmp_path, args, "--num-gpus", "0", Target=target, Drafter=drafter) as server:
        assert replica_counts(1, 0) == (1, 0)
        eventually(lambda: replica_counts(8, 0) == (2, 0))
        eventually(lambda: replica_counts(1, 3) == (1, 1))
        eventually(lambda: server.complete(3).speculation["accepted"])
        eventually(lambda: replica_counts(1, 0) == (1, 0))
