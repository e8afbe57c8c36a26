"""What holds alike on Chat Completions, Responses and Messages."""

import json
import socket

import pytest

from leadout import SamplingParams
from leadout.config import router_settings
from leadout.errors import OverloadedError, UnavailableError
from leadout.prompt_file import stream_prompts
from tests.api.in_process import parse_events
from tests.api.protocols import HELLO, PROTOCOLS
from tests.api.scripted_backend import thinking
from tests.serving import eventually

pytestmark = pytest.mark.parametrize("protocol", PROTOCOLS, ids=lambda protocol: protocol.path)

SEEDED = {"seed": 7, "ignore_eos": True}
NUM_TOKENS = 30


@pytest.fixture(scope="module")
def expected(llm):
    (reply,) = llm.chat(HELLO, SamplingParams(max_tokens=NUM_TOKENS, **SEEDED), progress=False)
    return reply.text


def test_one_seed_gives_one_text_streamed_or_not_at_any_block_size(server, protocol, expected):
    for block_size in (0, 1, 3, 8):
        body = protocol.body(NUM_TOKENS, speculation={"block_size": block_size}, **SEEDED)
        _, whole = server.post(protocol.path, body)
        assert protocol.text(whole) == protocol.streamed_text(server.events(protocol.path, body)) == expected
        assert whole["speculation"]["block_size"] == block_size
        assert (whole["speculation"]["accepted"] > 0) == (block_size > 0)


def test_a_failover_changes_no_text(server, protocol, expected):
    body = protocol.body(NUM_TOKENS, speculation={"block_size": 1}, **SEEDED)
    failovers = server.metric("failovers_total")
    server.service.monitor.kill_target_after(10)
    assert protocol.streamed_text(server.events(protocol.path, body)) == expected
    server.service.monitor.kill_target_after(10)
    assert protocol.text(server.post(protocol.path, body)[1]) == expected
    assert server.metric("failovers_total") == failovers + 2


def test_a_stream_is_kept_alive_while_it_waits_for_another_target(server, protocol, expected, monkeypatch):
    monkeypatch.setattr(server.service, "keep_alive_interval_s", 0.05)
    monkeypatch.setattr(server.service.monitor.transport, "restart_s", 0.6)
    failovers = server.metric("failovers_total")
    server.service.monitor.kill_target_after(10)
    body = protocol.body(NUM_TOKENS, stream=True, speculation={"block_size": 0}, **SEEDED)
    _, text = server.call(protocol.path, body)
    assert server.metric("failovers_total") == failovers + 1
    parts = [protocol.streamed_text(parse_events(part)) for part in text.split(protocol.keep_alive)]
    assert "".join(parts) == expected
    with_text = [position for position, part in enumerate(parts) if part]
    assert with_text[-1] - with_text[0] >= 3


def test_a_request_is_counted_and_recorded_as_a_chat(scripted, protocol, tmp_path, monkeypatch):
    path = tmp_path / "traffic.jsonl"
    recorder = scripted.service.recorder
    monkeypatch.setattr(recorder, "settings", router_settings({"record": {"path": str(path)}}).record)
    generated = scripted.metric("generation_tokens_total")
    scripted.events(protocol.path, protocol.body(20, seed=7, cache_salt="secret", metadata={"a": "b"}))
    recorder.backlog.join()
    (recorded,) = stream_prompts(path, pytest.fail)
    assert recorded.body == {"messages": HELLO, "max_tokens": 20, "seed": 7}
    assert (recorded.reply["text"], recorded.reply["seed"]) == ("Fine.", 7)
    assert scripted.metric("generation_tokens_total") == generated + len("Fine.") + 1


def test_a_silent_stream_is_kept_alive(scripted, protocol):
    scripted.service.keep_alive_interval_s = 0.02
    scripted.backend.prefill_s = 0.3
    _, text = scripted.call(protocol.path, protocol.body(20, stream=True))
    assert text[: text.index('"F')].count(protocol.keep_alive) >= 3
    assert protocol.ask_with_client(scripted) == "Fine."


def test_a_stream_whose_tokens_show_nothing_is_kept_alive(scripted, protocol):
    scripted.service.keep_alive_interval_s = 0.02
    scripted.backend.step_s = 0.005
    scripted.backend.replies = [thinking("a") + "\n" * 240 + "Fine."]
    _, text = scripted.call(protocol.path, protocol.body(1000, stream=True))
    assert text[text.index('"a"') :].count(protocol.keep_alive) >= 3


@pytest.mark.parametrize(
    ("error", "status"), [(OverloadedError("Full."), 429), (UnavailableError("None."), 503)]
)
def test_a_refused_stream_gets_a_status(scripted, protocol, error, status):
    scripted.backend.refusal = error
    refused, body = scripted.post(protocol.path, protocol.body(20, stream=True))
    assert (refused, body["error"]["message"]) == (status, str(error))


def test_a_bug_in_a_stream_ends_it_with_an_error_that_shows_nothing_of_it(scripted, protocol, caplog):
    scripted.backend.replies = ["A long enough reply."]
    scripted.backend.failure = KeyError("private")
    last = json.dumps(scripted.events(protocol.path, protocol.body(100))[-1])
    assert "Internal error" in last and "private" not in last
    assert "private" in caplog.text


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_is_aborted(scripted, protocol, stream):
    scripted.backend.prefill_s = 600
    cancelled = scripted.metric("request_failure_total", reason="cancelled")
    body = json.dumps(protocol.body(20, stream=stream))
    headers = f"Host: x\r\nx-api-key: {scripted.key}\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", scripted.port)) as client:
        client.sendall(f"POST {protocol.path} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        eventually(lambda: scripted.backend.num_running)
    eventually(lambda: not scripted.backend.num_running, seconds=20)
    assert scripted.metric("request_failure_total", reason="cancelled") == cancelled + 1


def test_a_prediction_reaches_the_engine(scripted, protocol):
    scripted.post(protocol.path, protocol.body(20, prediction={"type": "content", "content": "Fine."}))
    tokenizer = scripted.service.preprocessor.tokenizer
    assert tokenizer.decode(scripted.backend.requests[0].prediction) == "Fine."
