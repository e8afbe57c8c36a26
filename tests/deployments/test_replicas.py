"""Two targets that share one drafter, each on a logical GPU of its own. The tests end by stopping it."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.serving import eventually, finish, serving


@pytest.fixture(scope="module")
def server(tmp_path_factory, target, drafter):
    args = {"model": target, "speculative_config": {"model": drafter}}
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "10,11,12"}  # cards that no machine here has
    folder = tmp_path_factory.mktemp("server")
    with serving(folder, args, "--num-gpus", "3", env=environment, Target={"num_replicas": 2}) as server:
        eventually(lambda: "Ready in" in server.log.read_text())  # one target is enough for /health
        eventually(lambda: all(each["drafter_connected"] for each in server.status()["targets"]))
        yield server


@pytest.fixture(scope="module")
def expected(server):
    return server.complete(0, max_tokens=1000).choices[0].text


def test_each_actor_is_pinned_to_its_own_gpu(server):
    status = server.status()
    assert status["policy"] == "auto"
    assert sorted(each["gpus"] for each in status["targets"] + status["drafters"]) == [[10], [11], [12]]


def test_a_burst_spreads_evenly_and_one_drafter_serves_both_targets(server, expected):
    with ThreadPoolExecutor(6) as clients:
        streams = [*clients.map(lambda _: server.complete(3, max_tokens=1000, stream=True), range(6))]
    status = server.status()
    assert [target["running"] + target["waiting"] for target in status["targets"]] == [3, 3]
    assert status["drafters"][0]["targets"] == 2
    for text, report in map(finish, streams):
        assert text == expected
        assert report["accepted"] > 0


def test_an_idle_system_sends_a_prompt_where_its_prefix_is(server):
    prompt = "A long preamble that fills more than two pages of the cache. "
    replies = [server.complete(prompt=prompt + ending) for ending in "abcd"]
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 48, 48, 48]


def test_auto_gives_the_same_text_and_a_reason(server, expected):
    reply = server.complete(max_tokens=1000)
    assert reply.choices[0].text == expected
    assert reply.speculation["reason"].startswith("queue depth 1")


@pytest.mark.slow
def test_a_stalled_drafter_costs_only_speculation_and_a_dead_one_is_replaced(server, expected):
    pid = server.status()["drafters"][0]["pid"]
    stream = server.complete(3, max_tokens=1000, stream=True)
    os.kill(pid, signal.SIGSTOP)
    try:
        text, report = finish(stream)
    finally:
        os.kill(pid, signal.SIGKILL)
    assert text == expected
    assert report["drafted"] < report["steps"]
    assert server.complete(3, max_tokens=1000).choices[0].text == expected
    eventually(lambda: server.complete(3) and "Lost the drafter" in server.log.read_text())
    eventually(lambda: server.complete(3).speculation["accepted"])


def test_a_drafter_that_dies_mid_reply_changes_no_text(server, expected):
    eventually(lambda: all(target["drafter_connected"] for target in server.status()["targets"]))
    pid, stream = server.status()["drafters"][0]["pid"], server.complete(3, max_tokens=1000, stream=True)
    opening = "".join(next(stream).choices[0].text for _ in range(3))
    os.kill(pid, signal.SIGKILL)
    text, report = finish(stream)
    assert opening + text == expected
    assert report["drafted_per_position"][0] < report["steps"] - 1


@pytest.mark.slow
def test_a_target_that_dies_mid_reply_changes_no_text(server):
    whole, counted = server.complete(0, max_tokens=2000), server.metric("generation_tokens_total")
    stream = server.complete(3, max_tokens=2000, stream=True)
    opening = "".join(next(stream).choices[0].text for _ in range(3))
    (busy,) = [target for target in server.status()["targets"] if target["running"]]
    os.kill(busy["pid"], signal.SIGKILL)
    text, report = finish(stream)
    assert opening + text == whole.choices[0].text
    assert 1 + report["steps"] + report["accepted"] == 2000
    assert server.metric("failovers_total") == 1
    assert server.metric("generation_tokens_total") == counted + 2000
    eventually(lambda: len({target["pid"] for target in server.status()["targets"]} - {busy["pid"]}) == 2)


def test_the_choices_of_one_request_all_move(server):
    whole, stream = (
        server.complete(0, max_tokens=400, n=6),
        server.complete(0, max_tokens=400, n=6, stream=True),
    )
    os.kill(server.status()["targets"][0]["pid"], signal.SIGKILL)
    parts = [chunk.choices[0] for chunk in stream]
    for choice in whole.choices:
        assert "".join(part.text for part in parts if part.index == choice.index) == choice.text
    assert server.metric("failovers_total") >= 3


@pytest.mark.slow
def test_sigterm_drains_exits_0_and_leaves_no_process(server):
    stream, family = server.complete(0, max_tokens=4000, stream=True), server.family()
    server.process.terminate()
    assert finish(stream)[1]["steps"] == 3999
    assert server.process.wait(120) == 0
    assert not [each for each in family if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
