"""Two Targets that share one Drafter on real Ray, each on a logical GPU. The last test stops the server."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.serving import eventually, finish, is_gone, serving, with_faults

TOKENS = 60


@pytest.fixture(scope="module")
def server(tmp_path_factory, target, drafter):
    folder = tmp_path_factory.mktemp("server")
    args = {"model": target, "speculative_config": {"model": drafter}}
    env = with_faults(folder) | {"CUDA_VISIBLE_DEVICES": "10,11,12"}  # GPUs that no machine here has
    with serving(folder, args, "--num-gpus", "3", env=env, Target={"num_replicas": 2}) as server:
        wait_for_drafter(server)
        yield server


@pytest.fixture(scope="module")
def expected(server):
    return server.complete(0, max_tokens=TOKENS).choices[0].text


def wait_for_drafter(server):
    eventually(lambda: all(target["drafter_connected"] for target in server.status()["targets"]))


def target_pids(server):
    return [target["pid"] for target in server.status()["targets"]]


def depths(server):
    return [target["running"] + target["waiting"] for target in server.status()["targets"]]


def test_each_actor_is_pinned_to_its_own_gpu(server):
    status = server.status()
    assert status["policy"] == "auto"
    assert sorted(replica["gpus"] for replica in status["targets"] + status["drafters"]) == [[10], [11], [12]]


def test_a_burst_spreads_evenly_and_one_drafter_serves_both_targets(server, expected):
    def open_stream(_):
        return server.complete(3, max_tokens=TOKENS, stream=True)

    with server.holding(target_pids(server), after_steps=2), ThreadPoolExecutor(6) as clients:
        streams = list(clients.map(open_stream, range(6)))
        assert depths(server) == [3, 3]
    assert server.status()["drafters"][0]["targets"] == 2
    for stream in streams:
        text, report = finish(stream)
        assert text == expected
        assert report["accepted"] > 0


def test_an_idle_system_sends_a_prompt_where_its_prefix_is(server):
    prompt = "A long preamble that fills more than two pages of the cache. " * 2
    replies = [server.complete(prompt=prompt + ending, max_tokens=2) for ending in "abcd"]
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 112, 112, 112]


def test_auto_gives_the_same_text_and_a_reason(server, expected):
    reply = server.complete(max_tokens=TOKENS)
    assert reply.choices[0].text == expected
    assert reply.speculation["reason"].startswith("queue depth 1")


@pytest.mark.slow
def test_a_stalled_drafter_costs_only_speculation_and_a_dead_one_is_replaced(server, expected):
    pid = server.status()["drafters"][0]["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        text, report = finish(server.complete(3, max_tokens=TOKENS, stream=True))
    finally:
        os.kill(pid, signal.SIGKILL)
    assert text == expected
    assert report["drafted"] < report["steps"]
    assert server.complete(3, max_tokens=TOKENS).choices[0].text == expected
    eventually(lambda: server.has_printed("Lost the drafter"))
    eventually(lambda: [drafter["targets"] for drafter in server.status()["drafters"]] == [2])
    eventually(lambda: server.complete(3).speculation["accepted"])


def test_a_speculating_target_is_killed_and_no_reply_or_choice_changes(server, expected):
    wait_for_drafter(server)
    expected_choices = server.complete(0, max_tokens=TOKENS, n=5).choices
    counted = server.metric("generation_tokens_total")
    drafts = server.metric("spec_decode_num_drafts_total")
    eventually(server.idle)

    with server.holding(target_pids(server), after_steps=6):
        stream = server.complete(3, max_tokens=TOKENS, stream=True)
        eventually(lambda: server.metric("spec_decode_num_drafts_total") > drafts)
        (busy,) = [target for target in server.status()["targets"] if target["running"]]
        choices_stream = server.complete(3, max_tokens=TOKENS, n=5, stream=True)
        eventually(lambda: depths(server) == [3, 3])
        os.kill(busy["pid"], signal.SIGKILL)

    text, report = finish(stream)
    assert text == expected
    assert report["accepted"] > 0
    assert 1 + report["steps"] + report["accepted"] == TOKENS
    parts = [chunk.choices[0] for chunk in choices_stream]
    for choice in expected_choices:
        assert "".join(part.text for part in parts if part.index == choice.index) == choice.text
    assert server.metric("failovers_total") == 3
    assert server.metric("generation_tokens_total") == counted + 6 * TOKENS


@pytest.mark.slow
def test_a_drafter_that_dies_mid_reply_changes_no_text(server, expected):
    wait_for_drafter(server)
    drafts = server.metric("spec_decode_num_drafts_total")
    with server.holding(target_pids(server), after_steps=6):
        stream = server.complete(3, max_tokens=TOKENS, stream=True)
        eventually(lambda: server.metric("spec_decode_num_drafts_total") > drafts)
        os.kill(server.status()["drafters"][0]["pid"], signal.SIGKILL)
    text, report = finish(stream)
    assert text == expected
    assert 0 < report["drafted_per_position"][0] < report["steps"] - 1


@pytest.mark.slow
def test_the_killed_target_is_replaced_on_a_gpu_of_its_own(server):
    eventually(lambda: len(target_pids(server)) == 2)
    first, second = server.status()["targets"]
    assert len(first["gpus"] + second["gpus"]) == 2
    assert first["gpus"] != second["gpus"]


@pytest.mark.slow
def test_sigterm_drains_exits_0_and_leaves_no_process(server):
    family = server.family()
    stream = server.complete(0, max_tokens=400, stream=True)
    server.process.terminate()
    assert finish(stream)[1]["steps"] == 399
    assert server.process.wait(120) == 0
    assert all(is_gone(process.pid) for process in family)
