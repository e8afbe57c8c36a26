"""Two Routers and two targets with short queues, under overload and faults. The tests end by stopping it."""

import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from leadout import LLM, SamplingParams
from tests.faults.sitecustomize import DEADLY_SEED, HANGING_SEED
from tests.serving import eventually, finish, serving, with_faults

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory, target):
    folder = tmp_path_factory.mktemp("server")
    args = {"model": target, "max_num_seqs": 2, "speculative_config": {"method": "ngram"}}
    live = {"policy": "table", "max_waiting_requests": 1}
    routers = {"num_replicas": 2, "user_config": live, "graceful_shutdown_timeout_s": 6}
    targets = {"num_replicas": 2, "graceful_shutdown_timeout_s": 2}
    with serving(folder, args, env=with_faults(folder), Router=routers, Target=targets) as server:
        yield server


@pytest.fixture(autouse=True)
def recovered(server):
    def whole():
        status = server.status()
        counts = [each["running"] for each in status["replicas"].values()]
        return counts == [2, 2] and [each["hung"] for each in status["targets"]] == [False, False]

    eventually(whole, 180)
    eventually(server.idle)


@pytest.fixture(scope="module")
def expected(target):
    llm = LLM(target)

    def text(seed, tokens):
        params = SamplingParams(seed=seed, max_tokens=tokens, ignore_eos=True)
        return llm.generate("Once", params, progress=False)[0].text

    return text


def test_a_full_queue_gets_429_and_depths_count_both_routers(server, expected):
    streams, refusals = [], []
    while len(streams) < 6:
        try:
            streams.append(server.complete(max_tokens=600, stream=True))
        except openai.RateLimitError as refusal:  # one Router has yet to hear what the other sent
            refusals.append(refusal)
    with pytest.raises(openai.RateLimitError) as refusal:
        server.complete()
    assert int(refusal.value.response.headers["Retry-After"]) >= 1
    assert server.metric("num_requests_running") == 4 and server.metric("num_requests_waiting") == 2
    texts, reports = zip(*map(finish, streams), strict=True)
    assert set(texts) == {expected(1, 600)}
    assert sorted(report["reason"] for report in reports) == [f"queue depth {n}" for n in (1, 1, 2, 2, 3, 3)]
    eventually(lambda: server.metric("request_failure_total", reason="overloaded") == 1 + len(refusals))


def test_a_client_that_never_reads_holds_up_nobody(server, expected):
    finished = server.metric("request_success_total", finished_reason="length")
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        server.send(client, max_tokens=200, stream=True)
        assert server.complete().choices[0].text == expected(1, 40)
        eventually(lambda: server.metric("request_success_total", finished_reason="length") == finished + 2)
        eventually(server.idle)


def test_counters_cover_both_routers_and_outlive_one(server):
    total = server.metric("generation_tokens_total") + 10 * 5
    for _ in range(10):
        server.complete(max_tokens=5)
    eventually(lambda: {server.metric("generation_tokens_total") for _ in range(8)} == {total})
    server.named("leadout:Router")[0].kill()
    eventually(lambda: server.call("/metrics")[0] == 200)
    assert server.metric("generation_tokens_total") == total


def test_a_hung_engine_and_a_frozen_process_lose_their_requests_to_others_and_are_replaced(server, expected):
    def busy():
        return [target["pid"] for target in server.status()["targets"] if target["running"]]

    for seed in HANGING_SEED, 1:
        stream = server.complete(seed=seed, max_tokens=200, stream=True)
        (pid,) = eventually(busy)
        if seed != HANGING_SEED:
            psutil.Process(pid).suspend()
            assert server.healthy() and len(server.status()["targets"]) == 1
        assert finish(stream)[0] == expected(seed, 200)
        eventually(lambda: not psutil.pid_exists(pid), 180)  # noqa: B023
        eventually(lambda: len(server.status()["targets"]) == 2)


def test_a_request_that_kills_its_targets_fails_alone(server, expected):
    with ThreadPoolExecutor() as clients:
        bystanders = [clients.submit(finish, server.complete(max_tokens=300, stream=True)) for _ in range(2)]
        # More than 3 if the last tokens before a death were lost, so that the next seemed to come later.
        with pytest.raises(openai.APIError, match=r"[345] target replicas failed"):
            finish(server.complete(seed=DEADLY_SEED, stream=True))
        assert {each.result()[0] for each in bystanders} == {expected(1, 300)}


def test_a_stream_that_outlasts_the_drain_limit_ends_with_an_error(server):
    stream = server.complete(0, max_tokens=4000, stream=True)
    server.process.terminate()
    with pytest.raises(openai.APIError, match="drain limit"):
        finish(stream)
    assert server.process.wait(120) == 0
