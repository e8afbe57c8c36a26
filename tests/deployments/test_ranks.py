"""Tensor parallelism on real Ray. The first tests share a two-rank target and its drafter, and stop them."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from leadout import LLM, SamplingParams
from tests.passes import load, logits_of
from tests.serving import QUICK_HEALTH_CHECKS, eventually, finish, is_gone, serving, with_faults
from tests.tiny import random_llama, save

pytestmark = pytest.mark.slow


def rank_pids(replica):
    return [rank["pid"] for rank in (replica, *replica["ranks"])]


def rank_gpus(replica):
    return [gpu for rank in (replica, *replica["ranks"]) for gpu in rank["gpus"]]


@pytest.fixture(scope="module")
def expected(target):
    """The text from one rank, with no drafter."""
    params = SamplingParams(seed=1, max_tokens=40, ignore_eos=True)
    return LLM(target).generate("Once", params, progress=False)[0].text


@pytest.fixture(scope="class")
def server(tmp_path_factory, target, drafter):
    folder = tmp_path_factory.mktemp("server")
    args = {"model": target, "tensor_parallel_size": 2, "speculative_config": {"model": drafter}}
    env = with_faults(folder) | {"CUDA_VISIBLE_DEVICES": "10,11"}  # GPUs that no machine here has
    deployments = {"Router": {"user_config": {"failover_timeout_s": 300}}, "Target": QUICK_HEALTH_CHECKS}
    with serving(folder, args, "--num-gpus", "2", env=env, **deployments) as server:
        yield server


class TestATwoRankTargetAndItsDrafterOnTwoGpus:
    def test_each_rank_has_a_gpu_and_the_drafter_shares_one(self, server):
        status = server.status()
        (target,) = status["targets"]
        (drafter,) = status["drafters"]
        assert sorted(rank_gpus(target)) == [10, 11]
        assert rank_gpus(drafter) in ([10], [11])
        assert len(set(rank_pids(target) + rank_pids(drafter))) == 3

    def test_the_text_is_one_ranks_with_speculation_on_and_off(self, server, expected):
        eventually(lambda: server.complete(4).speculation["accepted"])
        assert [server.complete(size).choices[0].text for size in (0, 4, None)] == [expected] * 3

    def test_a_killed_rank_ends_its_replica_and_the_reply_goes_on_with_the_next(self, server, expected):
        leader, worker = rank_pids(server.status()["targets"][0])
        generated = server.metric("generation_tokens_total")
        with server.holding([leader], after_steps=6):
            stream = server.complete(3, stream=True)
            eventually(lambda: server.metric("generation_tokens_total") > generated)
            os.kill(worker, signal.SIGKILL)
            eventually(lambda: is_gone(leader), 10)
        assert finish(stream)[0] == expected
        assert server.metric("failovers_total") == 1

    def test_a_frozen_rank_has_its_replica_replaced(self, server, expected):
        leader, worker = rank_pids(server.status()["targets"][0])
        os.kill(worker, signal.SIGSTOP)
        eventually(lambda: is_gone(leader) and is_gone(worker))
        eventually(server.healthy, 300)
        assert server.complete(0).choices[0].text == expected

    def test_sigterm_leaves_no_rank_and_blames_none(self, server):
        family = server.family()
        earlier_output = server.log.read_text()
        server.process.terminate()
        assert server.process.wait(120) == 0
        assert all(is_gone(process.pid) for process in family)
        assert "Rank" not in server.log.read_text().removeprefix(earlier_output)


def test_a_two_rank_drafter_on_the_cpu_whose_dead_rank_costs_only_speculation(
    tmp_path, target, drafter, expected
):
    args = {"model": target, "speculative_config": {"model": drafter, "draft_tensor_parallel_size": 2}}
    with serving(tmp_path, args, "--num-gpus", "0") as server:
        eventually(lambda: server.complete(4).speculation["accepted"])
        assert server.complete(4).choices[0].text == expected
        leader, worker = rank_pids(server.status()["drafters"][0])
        os.kill(worker, signal.SIGKILL)
        eventually(lambda: is_gone(leader), 10)  # while idle, so no forward pass finds it out
        assert server.complete(4).choices[0].text == expected
        eventually(lambda: server.has_printed("Rank 1 has failed"))


def test_ranks_that_share_one_kv_head_give_one_ranks_logits_and_one_that_cannot_start_says_why(tmp_path):
    folder = save(random_llama(num_key_value_heads=1), tmp_path / "model")
    results = tmp_path / "results.pt"
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-m", "tests.deployments.rank_leader", folder, results]
    subprocess.run(command, env=env, check=True)
    logits, error = torch.load(results)
    assert_close(logits, logits_of(load(folder)), atol=1e-3, rtol=0)
    assert error == "Rank 1 failed to start: Its GPU is full."
