"""Two Routers and two Targets on real Ray, under overload and faults. The last test stops the server.

What the Router decides in each case is tested without Ray, in test_dispatch.py and test_failover.py.
"""

import socket

import openai
import psutil
import pytest

from leadout import LLM, SamplingParams
from tests.serving import QUICK_HEALTH_CHECKS, eventually, finish, is_gone, serving, with_faults

pytestmark = pytest.mark.slow

TOKENS = 40


@pytest.fixture(scope="module")
def server(tmp_path_factory, target):
    folder = tmp_path_factory.mktemp("server")
    args = {"model": target, "max_num_seqs": 2, "speculative_config": {"method": "ngram"}}
    live = {"policy": "table", "max_waiting_requests": 1}
    routers = {"num_replicas": 2, "user_config": live, "graceful_shutdown_timeout_s": 6}
    targets = {"num_replicas": 2, "graceful_shutdown_timeout_s": 2} | QUICK_HEALTH_CHECKS
    env = with_faults(folder, heartbeat_s=1, silence_s=8, hang_grace_s=10, cool_down_s=5)
    with serving(folder, args, env=env, Router=routers, Target=targets) as server:
        yield server


@pytest.fixture(autouse=True)
def recovered(server):
    wait_until_recovered(server)


@pytest.fixture(scope="module")
def expected(target):
    params = SamplingParams(seed=1, max_tokens=TOKENS, ignore_eos=True)
    return LLM(target).generate("Once", params, progress=False)[0].text


def wait_until_recovered(server):
    def has_every_replica():
        status = server.status()
        counts = [states["running"] for states in status["replicas"].values()]
        return counts == [2, 2] and [target["hung"] for target in status["targets"]] == [False, False]

    eventually(has_every_replica, 180)
    eventually(server.idle)


def target_pids(server):
    return [target["pid"] for target in server.status()["targets"]]


def busy_pid(server):
    (pid,) = eventually(lambda: [target["pid"] for target in server.status()["targets"] if target["running"]])
    return pid


def test_a_full_queue_gets_429_and_depths_count_both_routers(server, expected):
    def gauges():
        return server.metric("num_requests_running"), server.metric("num_requests_waiting")

    pids = target_pids(server)
    with server.holding(pids):
        streams = [server.complete(max_tokens=TOKENS, stream=True) for _ in range(6)]
        with pytest.raises(openai.RateLimitError) as refusal:
            server.complete()
        assert int(refusal.value.response.headers["Retry-After"]) >= 1
        with server.holding(pids, after_steps=4):
            eventually(lambda: gauges() == (4, 2))
    texts, reports = zip(*map(finish, streams), strict=True)
    assert set(texts) == {expected}
    reasons = sorted(report["reason"] for report in reports)
    assert reasons == [f"queue depth {depth}" for depth in (1, 1, 2, 2, 3, 3)]
    eventually(lambda: server.metric("request_failure_total", reason="overloaded") == 1)


def test_a_client_that_never_reads_holds_up_nobody(server, expected):
    finished = server.metric("request_success_total", finished_reason="length")
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        server.send(client, max_tokens=200, stream=True)
        assert server.complete(max_tokens=TOKENS).choices[0].text == expected
        eventually(lambda: server.metric("request_success_total", finished_reason="length") == finished + 2)
        eventually(server.idle)


def test_counters_cover_both_routers_and_a_new_router_continues_a_dead_ones(server):
    def totals_seen():
        return {server.metric("generation_tokens_total") for _ in range(8)}

    def generate_and_expect(total):
        for _ in range(10):
            server.complete(max_tokens=5)
        eventually(lambda: totals_seen() == {total})

    total = server.metric("generation_tokens_total") + 50
    generate_and_expect(total)
    assert not server.has_printed("continues the metric counts")

    server.named("leadout:Router")[0].kill()
    eventually(lambda: server.call("/metrics")[0] == 200)
    assert server.metric("generation_tokens_total") == total

    wait_until_recovered(server)
    eventually(lambda: totals_seen() == {total} and server.has_printed("continues the metric counts"))
    generate_and_expect(total + 50)


def test_a_target_whose_engine_hangs_loses_its_reply_and_is_replaced(server, expected):
    with server.holding(target_pids(server), after_steps=5):
        stream = server.complete(0, max_tokens=TOKENS, stream=True)
        pid = busy_pid(server)
        server.release([other for other in target_pids(server) if other != pid])
        assert finish(stream)[0] == expected
        eventually(lambda: is_gone(pid))
    eventually(lambda: len(target_pids(server)) == 2)


def test_a_frozen_target_loses_its_reply_and_is_replaced(server, expected):
    with server.holding(target_pids(server), after_steps=5):
        stream = server.complete(0, max_tokens=TOKENS, stream=True)
        pid = busy_pid(server)
        psutil.Process(pid).suspend()
    assert server.healthy()
    assert len(target_pids(server)) == 1
    assert finish(stream)[0] == expected
    eventually(lambda: is_gone(pid))
    eventually(lambda: len(target_pids(server)) == 2)


def test_a_stream_that_outlasts_the_drain_limit_ends_with_an_error(server):
    stream = server.complete(0, max_tokens=4000, stream=True)
    server.process.terminate()
    with pytest.raises(openai.APIError, match="drain limit"):
        finish(stream)
    assert server.process.wait(120) == 0
