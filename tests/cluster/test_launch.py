"""Other ways to start. Each takes a Ray of its own, so most are slow."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.serving import BIN, eventually, finish, free_port, running, serving, write_config

REPOSITORY = Path(__file__).parents[2]
HEAD = """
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
def pair(target, drafter):
    return {"model": target, "speculative_config": {"model": drafter}}


@pytest.fixture
def cluster():
    """The address of a Ray with one logical GPU, and the environment that holds its token."""
    with subprocess.Popen(
        [sys.executable, "-c", HEAD], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as head:
        yield json.loads(head.stdout.readline())
        assert head.poll() is None
        head.communicate()


def refusal(*arguments, env=os.environ):
    """Its one message, once it has exited non-zero and left no process."""
    marked = {**env, "LEADOUT_TEST_RUN": str(port := free_port())}
    command = [BIN / "leadout", "serve", *arguments, "--port", str(port)]
    result = subprocess.run(command, env=marked, capture_output=True, text=True)
    survivors = [
        p
        for p in psutil.process_iter(["environ"])
        if (p.info["environ"] or {}).get("LEADOUT_TEST_RUN") == str(port)
    ]
    assert (result.returncode, survivors) == (1, [])
    (message,) = result.stderr.splitlines()
    return message


def test_a_mistake_stops_start_up_with_one_line(tmp_path):
    assert "is a GGUF file" in refusal("--model", tmp_path / "model.gguf")
    assert "not valid JSON" in refusal("--speculative-config", "{")
    assert "cannot be read: No such file" in refusal(tmp_path / "missing.yaml")


@pytest.mark.slow
def test_too_few_gpus(tmp_path, pair):
    config, _ = write_config(tmp_path, pair, Target={"num_replicas": 2})
    assert "need 2 GPUs, and there are 1" in refusal(config, "--num-gpus", "1")


@pytest.mark.slow
def test_the_death_of_ray_ends_the_server_and_all_its_processes(tmp_path, target):
    with serving(tmp_path, {"model": target}, "--num-gpus", "0") as server:
        family = server.family()
        next(process for process in family if process.name() == "raylet").kill()
        assert server.process.wait(60) == 1
        assert "error: Ray has stopped" in server.log.read_text()
        assert not [each for each in family if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.slow
def test_joining_a_cluster_shares_its_one_gpu_and_leaves_it_running(tmp_path, pair, cluster):
    address, environment = cluster
    message = refusal("--model", "/no/such/folder", "--address", address, env=environment)
    assert message == "error: There is no folder /no/such/folder."
    with serving(tmp_path, pair, "--address", address, env=environment) as server:
        status = server.status()
        assert status["targets"][0]["gpus"] == status["drafters"][0]["gpus"] == [0]
        assert server.complete(4).speculation["accepted"] > 0
        assert "already runs" in refusal("--address", address, env=environment)
        assert server.healthy()
    assert server.process.returncode == 0


@pytest.mark.slow
def test_rays_own_serve_run_with_an_inline_drafter(tmp_path, pair, cluster):
    address, environment = cluster
    pair["speculative_config"]["placement"] = "inline"
    config, port = write_config(tmp_path, pair, Router={"user_config": {"policy": "fixed"}})
    with running(
        [BIN / "serve", "run", config, "--address", address], port, tmp_path, env=environment
    ) as server:
        assert server.status()["drafters"] == []
        assert server.complete().speculation["accepted"] > 0


@pytest.mark.slow
def test_replicas_follow_the_load(tmp_path, pair):
    quick = {"upscale_delay_s": 0, "downscale_delay_s": 3, "metrics_interval_s": 0.5, "look_back_period_s": 2}
    targets = {
        "autoscaling_config": quick | {"min_replicas": 1, "max_replicas": 2, "target_ongoing_requests": 2}
    }
    drafters = {"autoscaling_config": quick | {"min_replicas": 0, "max_replicas": 1}}

    def counts_under(streams, block_size):
        replies = [server.complete(block_size, max_tokens=1500, stream=True) for _ in range(streams)]
        status = server.status()
        assert all(finish(reply)[1]["steps"] for reply in replies)
        return len(status["targets"]), len(status["drafters"])

    with serving(tmp_path, pair, "--num-gpus", "0", Target=targets, Drafter=drafters) as server:
        assert counts_under(1, 0) == (1, 0)
        eventually(lambda: counts_under(8, 0) == (2, 0))
        eventually(lambda: counts_under(1, 3) == (1, 1))
        eventually(lambda: server.complete(3).speculation["accepted"])
        eventually(lambda: counts_under(1, 0) == (1, 0))


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(tmp_path, target, drafter, source):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    package = f"git+{REPOSITORY.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", *offline, "--wheel-dir", tmp_path, REPOSITORY], check=True)
        (package,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", *offline, "--target", tmp_path / "site", package], check=True)
    environment, port = os.environ | {"PYTHONPATH": str(tmp_path / "site")}, free_port()
    home = [sys.executable, "-c", "import leadout; print(leadout.__file__)"]
    assert str(tmp_path) in subprocess.check_output(home, env=environment, cwd=tmp_path, text=True)
    flags = ["--model", target, "--draft-model", drafter, "--port", str(port), "--num-gpus", "0"]
    with running([tmp_path / "site/bin/leadout", "serve", *flags], port, tmp_path, env=environment) as server:
        assert server.client.completions.create(model=target, prompt="a").usage.prompt_tokens == 1
