"""A cluster of real Ray nodes with logical GPUs: a head with none, two for targets and one for a drafter."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tests.serving import BIN, Server, eventually, finish, with_faults, write_config

pytestmark = pytest.mark.slow
NODES_SCRIPT = """
import json, os, sys
from leadout.cluster.environment import prepare_environment, private_home
prepare_environment(embedded=True)
from ray.cluster_utils import Cluster
with private_home():
    cluster = Cluster(initialize_head=True, head_node_args={"num_gpus": 0, "include_dashboard": False})
    try:
        big = {"resources": {"accelerator_type:H100": 1}}
        small = {"labels": {"pool": "small"}}
        nodes = [cluster.add_node(num_gpus=1, **kind) for kind in (small, big, big)]
        raylets = {node.node_id: node.all_processes["raylet"][0].process.pid for node in nodes}
        print(json.dumps([cluster.address, raylets, dict(os.environ)]), flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()
"""


@pytest.fixture
def cluster(tmp_path):
    """Yield the cluster's process, its address, each worker's raylet pid, and the environment to join it."""
    environment = with_faults(tmp_path) | {"NUMBA_NUM_THREADS": "1"}
    command = [sys.executable, "-c", NODES_SCRIPT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as nodes:
        address, raylets, environment = json.loads(nodes.stdout.readline())
        yield nodes, address, raylets, environment
        nodes.communicate()


def locations(replicas):
    return sorted((replica["node"], replica["gpus"]) for replica in replicas)


def test_deployments_land_on_their_nodes_and_losing_one_loses_no_request(cluster, tmp_path, target, drafter):
    nodes, address, raylets, environment = cluster
    small_node, *big_nodes = raylets
    config, port = write_config(
        tmp_path,
        {"model": target, "speculative_config": {"model": drafter}},
        Target={"num_replicas": 2, "ray_actor_options": {"accelerator_type": "H100"}},
        Drafter={"ray_actor_options": {"label_selector": {"pool": "small"}}},
    )

    def apply(*flags, **variables):
        command = [BIN / "leadout", "apply", config, "--address", address, *flags]
        return subprocess.check_output(command, env=environment | variables, text=True)

    assert "hush" not in apply(LEADOUT_API_KEY="hush")
    server = Server(nodes, port, config, "hush")
    status = server.status()
    assert locations(status["targets"]) == [(node, [0]) for node in sorted(big_nodes)]
    assert locations(status["drafters"]) == [(small_node, [0])]
    eventually(lambda: server.complete(4).speculation["accepted"])

    def reply(seed):
        return finish(server.complete(2, seed=seed, max_tokens=400, stream=True))[0]

    with ThreadPoolExecutor() as clients:
        expected = list(clients.map(reply, range(4)))
        replies = clients.map(reply, range(4))
        eventually(lambda: [replica["running"] for replica in server.status()["targets"]] == [2, 2])
        raylet = psutil.Process(raylets[big_nodes[0]])
        for process in raylet, *raylet.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        assert list(replies) == expected
    eventually(lambda: server.metric("failovers_total") == 2)
    assert locations(server.status()["targets"]) == [(big_nodes[1], [0])]

    router = "  - {name: Router, user_config: {policy: off}}\n"
    config.write_text(config.read_text().replace("deployments:\n", f"deployments:\n{router}"))
    assert "Nothing restarts." in apply()
    assert server.status()["policy"] == "off"
    assert Server(nodes, port, config, "another").call("/v1/models")[0] == 401
