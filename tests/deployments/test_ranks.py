"""Tensor parallelism through Ray. The first tests share a two-rank target and its drafter, and stop them."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from torch.testing import assert_close

from leadout import LLM, SamplingParams
from tests.passes import load, logits_of
from tests.serving import eventually, finish, serving
from tests.tiny import random_llama, save

pytestmark = pytest.mark.slow

TOKENS = 600
# A stand-in for a replica, since the API does not give out logits.
LEADER = """
import sys
from leadout.cluster.environment import prepare_environment
prepare_environment(embedded=True)
import ray, torch
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from leadout.cluster.connection import embedded_ray
from leadout.deployments import ranks
from leadout.engine.resolved_config import Blueprint
from leadout.engine.config import EngineSettings
from leadout.errors import StartupError
from tests.passes import logits_of

class Unfit(ranks.RankWorker):
    def run(self, *_):
        raise StartupError("Its card is full.")

@ray.remote(num_cpus=0.1)
class Leader:
    def logits(self, blueprint):
        self.ranks = ranks.Ranks()
        return logits_of(self.ranks.load(blueprint, blueprint.target))

    def refusal(self, blueprint):
        ranks.RankWorker = Unfit
        try:
            ranks.Ranks().load(blueprint, blueprint.target)
        except StartupError as error:
            return str(error)

def leader():
    group = ray.util.placement_group([{"CPU": 0.1}] * 2)
    return Leader.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0)).remote()

blueprint = Blueprint.draw_up(EngineSettings(sys.argv[1], max_model_len=64, tensor_parallel_size=2))
with embedded_ray(gpus=0):
    first, second = leader(), leader()
    torch.save(ray.get([first.logits.remote(blueprint), second.refusal.remote(blueprint)]), sys.argv[2])
"""


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def pids(replica):
    return [rank["pid"] for rank in (replica, *replica["ranks"])]


def cards(replica):
    return [card for rank in (replica, *replica["ranks"]) for card in rank["gpus"]]


@pytest.fixture(scope="module")
def expected(target):
    """From one rank, with no drafter."""
    params = SamplingParams(seed=1, max_tokens=40, ignore_eos=True)
    return LLM(target).generate("Once", params, progress=False)[0].text


@pytest.fixture(scope="class")
def server(tmp_path_factory, target, drafter):
    args = {"model": target, "tensor_parallel_size": 2, "speculative_config": {"model": drafter}}
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "10,11"}  # cards that no machine here has
    folder, patient = tmp_path_factory.mktemp("server"), {"user_config": {"failover_timeout_s": 300}}
    with serving(folder, args, "--num-gpus", "2", env=environment, Router=patient) as server:
        yield server


class TestATwoRankTargetAndItsDrafterOnTwoCards:
    def test_each_rank_has_a_card_and_the_drafter_shares_one(self, server):
        status = server.status()
        (target,), (drafter,) = status["targets"], status["drafters"]
        assert sorted(cards(target)) == [10, 11]
        assert cards(drafter) in ([10], [11])
        assert len({*pids(target), *pids(drafter)}) == 3

    def test_the_text_is_one_ranks_with_speculation_on_and_off(self, server, expected):
        eventually(lambda: server.complete(4).speculation["accepted"])
        assert [server.complete(size).choices[0].text for size in (0, 4, None)] == [expected] * 3

    def test_a_killed_rank_ends_its_replica_and_the_reply_goes_on_with_the_next(self, server):
        whole = server.complete(0, max_tokens=TOKENS).choices[0].text
        leader, follower = pids(server.status()["targets"][0])
        stream = server.complete(3, max_tokens=TOKENS, stream=True)
        opening = next(stream).choices[0].text
        os.kill(follower, signal.SIGKILL)
        eventually(lambda: gone(leader), 10)
        assert opening + finish(stream)[0] == whole
        assert server.metric("failovers_total") == 1

    def test_a_frozen_rank_has_its_replica_replaced(self, server, expected):
        processes = pids(server.status()["targets"][0])
        os.kill(processes[1], signal.SIGSTOP)
        eventually(lambda: all(map(gone, processes)))
        eventually(server.healthy, 300)
        assert server.complete(0).choices[0].text == expected

    def test_sigterm_leaves_no_rank_and_blames_none(self, server):
        family, before = server.family(), server.log.read_text()
        server.process.terminate()
        assert server.process.wait(120) == 0
        assert all(gone(each.pid) for each in family)
        assert "Rank" not in server.log.read_text().removeprefix(before)


def test_a_two_rank_drafter_on_the_cpu_whose_dead_rank_costs_only_speculation(
    tmp_path, target, drafter, expected
):
    args = {"model": target, "speculative_config": {"model": drafter, "draft_tensor_parallel_size": 2}}
    with serving(tmp_path, args, "--num-gpus", "0") as server:
        eventually(lambda: server.complete(4).speculation["accepted"])
        assert server.complete(4).choices[0].text == expected
        leader, follower = pids(server.status()["drafters"][0])
        os.kill(follower, signal.SIGKILL)
        eventually(lambda: gone(leader), 10)  # while idle, so no pass finds it out
        assert server.complete(4).choices[0].text == expected
        eventually(lambda: "Rank 1 has failed" in server.log.read_text())


def test_ranks_that_share_one_kv_head_give_one_ranks_logits_and_one_that_cannot_start_says_why(tmp_path):
    folder, saved = save(random_llama(num_key_value_heads=1), tmp_path / "model"), tmp_path / "results.pt"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-c", LEADER, folder, saved], env=environment, check=True)
    logits, refusal = torch.load(saved)
    assert_close(logits, logits_of(load(folder)), atol=1e-3, rtol=0)
    assert refusal == "Rank 1 failed to start: Its card is full."
