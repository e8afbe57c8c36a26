"""What only a whole system shows: starting up, separate processes, Serve's relay, and the commands."""

import json
import os
import socket
import subprocess
from ipaddress import ip_address
from itertools import takewhile

import openai
import psutil
import pytest

from leadout import SamplingParams
from tests.api.conftest import THINKING_TEMPLATE
from tests.api.in_process import KEY, ORIGIN, parse_events
from tests.api.protocols import HELLO, PROTOCOLS
from tests.serving import BIN, eventually, finish, serving, with_faults

TABLE = [{"max_depth": 1, "block_size": 8}, {"max_depth": 3, "block_size": 3}]


@pytest.fixture(scope="module")
def server(tmp_path_factory, target, drafter):
    """`leadout serve` on the CPU, with a Drafter actor, a table policy and an API key."""
    args = {"model": target, "speculative_config": {"model": drafter}, "chat_template": THINKING_TEMPLATE}
    router = {"user_config": {"policy": "table", "table": TABLE, "cors_origins": [ORIGIN]}}
    folder = tmp_path_factory.mktemp("server")
    env = with_faults(folder) | {"LEADOUT_API_KEY": KEY}
    with serving(folder, args, "--num-gpus", "0", env=env, Router=router) as server:
        yield server


def keyed(server):
    return os.environ | {"LEADOUT_API_KEY": server.key}


def test_start_up_says_what_a_newcomer_needs_and_nothing_else(server):
    eventually(lambda: "curl" in server.log.read_text())
    *stages, ready, curl = takewhile(
        lambda line: "request id=" not in line, server.log.read_text().splitlines()
    )
    assert "No GPU found: running on the CPU." in stages
    assert all(
        line.startswith(("Checking", "Fetching", "Starting", "No GPU", "Compiling")) for line in stages
    )
    assert f"http://127.0.0.1:{server.port}/v1" in ready
    reply = subprocess.run(f"{curl} --noproxy '*'", shell=True, capture_output=True, env=keyed(server)).stdout
    assert json.loads(reply)["choices"][0]["message"]["role"] == "assistant"


def test_everything_listens_and_talks_on_loopback_alone(server):
    connections = [connection for process in server.family() for connection in process.net_connections()]
    hosts = {
        ip_address(end.ip)
        for connection in connections
        for end in (connection.laddr, connection.raddr)
        if end
    }
    assert hosts
    assert all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts)


def test_status_shows_separate_processes(server):
    status = server.status()
    (target,), (drafter,) = status["targets"], status["drafters"]
    assert status["policy"] == "table"
    assert target["gpus"] == drafter["gpus"] == []
    titles = {
        process.pid: " ".join(process.cmdline())
        for process in server.family()
        if process.status() != "zombie"
    }
    assert "Target" in titles[target["pid"]] and "Drafter" in titles[drafter["pid"]]
    assert sum("leadout:Router" in title for title in titles.values()) == 1
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("tiny").id]


@pytest.mark.parametrize("protocol", PROTOCOLS, ids=lambda protocol: protocol.path)
def test_each_protocol_gives_the_librarys_text_through_serve(server, llm, protocol):
    (expected,) = llm.chat(HELLO, SamplingParams(seed=1, max_tokens=30, ignore_eos=True), progress=False)
    body = protocol.body(30, seed=1, ignore_eos=True)
    whole = json.loads(server.call(protocol.path, body)[1])
    events = parse_events(server.call(protocol.path, body | {"stream": True})[1])
    assert protocol.text(whole) == protocol.streamed_text(events) == expected.text
    assert whole["speculation"]["accepted"] > 0


def test_the_key_and_the_origins_are_in_force_and_the_key_is_shown_nowhere(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    response = server.client.models.with_raw_response.list(extra_headers={"Origin": ORIGIN})
    assert response.headers["Access-Control-Allow-Origin"] == ORIGIN
    shown = [server.log.read_text(), *(server.call(path)[1] for path in ("/status", "/metrics", "/"))]
    assert server.key not in "".join(shown)


def test_the_table_gives_smaller_blocks_as_the_queue_grows_and_then_bypasses(server):
    eventually(server.idle)
    drafted_before = server.metric("spec_decode_num_draft_tokens_total")
    with server.holding([server.status()["targets"][0]["pid"]]):
        streams = [server.complete(max_tokens=400, stream=True) for _ in range(5)]
    for stream in streams:
        for _ in range(3):
            next(stream)
    status = server.status()
    assert (status["targets"][0]["running"], status["drafters"][0]["running"]) == (5, 3)
    reports = [finish(stream)[1] for stream in streams]
    assert [report["block_size"] for report in reports] == [8, 3, 3, 0, 0]
    assert [len(report["drafted_per_position"]) for report in reports] == [8, 3, 3, 0, 0]
    assert [report["reason"].split(":")[0] for report in reports] == [f"queue depth {n}" for n in range(1, 6)]
    drafted = server.metric("spec_decode_num_draft_tokens_total") - drafted_before
    assert drafted == sum(report["drafted"] for report in reports)


@pytest.mark.parametrize(("stream", "n"), [(True, 1), (False, 1), (True, 3)])
def test_a_client_that_leaves_frees_its_pages(server, stream, n):
    eventually(server.idle)
    finished = server.metric("e2e_request_latency_seconds_count")
    with socket.socket() as client:
        server.send(client, max_tokens=4000, n=n, stream=stream)
        eventually(lambda: server.status()["drafters"][0]["kv_pages_used"])
    most_pages = []

    def is_idle():
        most_pages.append(server.status()["targets"][0]["kv_pages_used"])
        return server.idle()

    eventually(is_idle)
    assert max(most_pages) < n * 4000 / 16 / 2  # it was cut short, rather than left to finish
    assert server.metric("e2e_request_latency_seconds_count") == finished


def test_each_request_gets_one_log_line_without_its_text(server):
    reply = server.complete(prompt="a secret", max_tokens=7)
    request_id = reply.id.removeprefix("cmpl-")
    (line,) = eventually(lambda: [line for line in server.log.read_text().splitlines() if request_id in line])
    assert "outcome=length" in line and "prompt_tokens=8 completion_tokens=7" in line
    assert "secret" not in server.log.read_text()


def test_the_status_command_shows_the_replicas(server):
    server.complete()
    command = [BIN / "leadout", "status", "--url", f"{server.url}/v1", "--api-key", server.key]
    table, raw = (subprocess.check_output(command + flags, text=True) for flags in ([], ["--json"]))
    status = json.loads(raw)
    assert status["replicas"]["Target"] == {"starting": 0, "running": 1, "stopping": 0}
    (target,) = status["targets"]
    assert target["block_size"] > 0 and 0 < target["acceptance"] < 1
    assert str(target["pid"]) in table and f"{target['acceptance']:.0%}" in table


def test_bench_measures_it_and_finds_the_texts_equal(server, tmp_path):
    options = f"--url http://127.0.0.1:{server.port} --workload code@1,3 --max-tokens 12 --repeats 1"
    subprocess.run([BIN / "leadout", "bench", *options.split()], cwd=tmp_path, check=True, env=keyed(server))
    report = json.loads((tmp_path / "leadout-bench.json").read_text())
    assert report["arms"] == ["bypass", "block 3", "block 8", "table"]
    assert report["texts"]["compared"] > 0 and not report["texts"]["mismatches"]


@pytest.mark.slow
def test_a_second_server_finds_the_port_in_use(server, target):
    command = [BIN / "leadout", "serve", "--model", target, "--port", str(server.port)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith(
        f"error: Cannot listen on 127.0.0.1 port {server.port}: Address already in use."
    )
    assert result.stderr.count("\n") == 1
    assert psutil.pid_exists(server.process.pid) and server.healthy()
