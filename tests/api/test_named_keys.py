"""What a key's name, limit and cache group do, over a real engine."""

import asyncio
import shutil
import socket
import subprocess
from contextlib import closing
from unittest.mock import Mock

import openai
import pytest

from leadout.api import metrics
from leadout.api.access import Access, AccessMiddleware, client_of
from leadout.api.errors import REFUSAL_DELAY_S
from leadout.api.keys import ApiKey, digest_of, numbered_keys
from tests.api.in_process import KEY
from tests.deployments.simulated_time import in_simulated_time, now
from tests.serving import eventually

ODD_NAME = 'team "a"} 1 \\ é'
KEYS = [
    ApiKey(ODD_NAME, digest_of("odd")),
    ApiKey("alone", digest_of("alone"), priority=3),
    ApiKey("first", digest_of("first"), cache_group="alone"),
    ApiKey("second", digest_of("second"), cache_group="alone"),
    ApiKey("limited", digest_of("limited"), max_concurrent_requests=1),
    ApiKey("private", digest_of("private"), learn=False),
]


@pytest.fixture
def keyed(server):
    server.service.access.set_keys(numbered_keys([KEY]) + KEYS)
    yield server
    server.service.access.set_keys(numbered_keys([KEY]))


def complete(server, secret, prompt="Once", **options):
    client = server.client.with_options(api_key=secret)
    return client.completions.create(model="tiny", prompt=prompt, max_tokens=3, seed=1, **options)


def test_keys_share_cached_prefixes_only_within_a_group_and_get_the_same_text(keyed):
    prompt = "a long and private system prompt, " * 3
    replies = [complete(keyed, secret, prompt) for secret in ("alone", "alone", "first", "second", KEY)]
    hits = [reply.usage.prompt_tokens_details.cached_tokens > 0 for reply in replies]
    assert hits == [False, True, False, True, False]
    assert len({reply.choices[0].text for reply in replies}) == 1

    salted = complete(keyed, "second", prompt, extra_body={"cache_salt": "mine"})
    assert salted.usage.prompt_tokens_details.cached_tokens == 0


@pytest.mark.parametrize(
    ("secret", "options", "may_learn"),
    [
        ("alone", {}, True),
        ("private", {}, False),
        ("alone", {"extra_body": {"cache_salt": "mine"}}, False),
        ("alone", {"extra_headers": {"X-Leadout-Record": "false"}}, False),
    ],
)
def test_a_salt_a_key_or_a_header_keeps_a_request_from_being_learnt_from(
    keyed, monkeypatch, secret, options, may_learn
):
    generate = Mock(wraps=keyed.service.backend.generate)
    monkeypatch.setattr(keyed.service.backend, "generate", generate)
    complete(keyed, secret, n=2, **options)
    assert [call.args[0].may_learn for call in generate.call_args_list] == [may_learn] * 2


def test_requests_and_tokens_are_counted_by_a_name_that_stays_text(keyed):
    complete(keyed, "odd", "12345", n=2, extra_body={"ignore_eos": True})
    with pytest.raises(openai.BadRequestError):
        complete(keyed, "odd", top_p=7)
    assert keyed.metric("key_requests_total", key=ODD_NAME, outcome="length") == 1
    assert keyed.metric("key_requests_total", key=ODD_NAME, outcome="invalid") == 1
    assert keyed.metric("key_prompt_tokens_total", key=ODD_NAME) == 10
    assert keyed.metric("key_generation_tokens_total", key=ODD_NAME) == 6


def test_a_key_at_its_limit_is_refused_until_a_request_ends_and_others_are_not(keyed):
    def is_refused():
        try:
            complete(keyed, "limited")
        except openai.RateLimitError as error:
            assert "limit of requests in flight" in error.message
            assert int(error.response.headers["Retry-After"]) >= 1
            return True
        return False

    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nx-api-key: limited\r\nContent-Length: 99\r\n"
    with closing(socket.create_connection(("127.0.0.1", keyed.port))) as unfinished:
        unfinished.sendall(head + b"Expect: 100-continue\r\n\r\n")
        assert b"100 Continue" in unfinished.recv(100)  # so the server is waiting for the body
        assert is_refused()
        assert complete(keyed, "alone").choices
        assert keyed.client.with_options(api_key="limited").models.list().data
    eventually(lambda: not is_refused(), 10)
    assert keyed.metric("key_requests_total", key="limited", outcome="rate_limited") >= 1


@in_simulated_time
async def test_the_429_of_a_key_at_its_limit_is_held_like_any_other():
    refused_at = []

    async def app(scope, receive, send):
        await asyncio.sleep(1)

    async def send(message):
        if message.get("status") == 429:
            refused_at.append(now())

    scope = {"type": "http", "method": "POST", "path": "/x", "headers": [(b"x-api-key", b"limited")]}
    middleware = AccessMiddleware(app, Access(KEYS), on_refusal=lambda scope, failure: None)
    await asyncio.gather(middleware(dict(scope), None, send), middleware(dict(scope), None, send))
    assert refused_at == [pytest.approx(REFUSAL_DELAY_S)]


@pytest.mark.parametrize(("keys", "name", "priority"), [(KEYS, "alone", 3), ([], "10.0.0.7", 0)])
def test_a_client_is_a_key_or_with_no_keys_an_address(keys, name, priority):
    clients = []

    async def app(scope, receive, send):
        clients.append(client_of(scope))

    scope = {"type": "http", "path": "/x", "client": ("10.0.0.7", 5), "headers": [(b"x-api-key", b"alone")]}
    asyncio.run(AccessMiddleware(app, Access(keys), on_refusal=None)(scope, None, None))
    assert [(client.name, client.priority) for client in clients] == [(name, priority)]


def test_key_labels_are_bounded_even_across_routers(monkeypatch):
    monkeypatch.setattr(metrics, "_MAX_KEY_LABELS", 3)
    status = {"targets": [], "waiting": 0, "replicas": {}}
    all_counts = []
    for router in range(3):
        own = metrics.Metrics("tiny", 1)
        own.render(all_counts, status)
        for number in range(5):
            own.count_for_key(f"{router}-{number}", "stop", 1, 0, 1)
        all_counts.append(own.counts())
    lines = own.render(all_counts, status).decode().splitlines()
    samples = [line for line in lines if line.startswith("leadout:key_requests_total")]
    assert len(samples) == 4
    assert 'key="(other)"' in samples[-1] and samples[-1].endswith(" 12.0")


@pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus is not installed")
def test_promtool_accepts_the_metrics_of_a_key_with_an_odd_name(keyed):
    keyed.service.metrics.count_for_key(f"{ODD_NAME}!", "stop", 1, 0, 1)
    text = keyed.call("/metrics")[1]
    lint = subprocess.run(["promtool", "check", "metrics"], input=text, text=True, capture_output=True)
    complaints = {line.partition(" ")[2] for line in lint.stderr.splitlines()}
    assert "leadout:key_requests_total" in lint.stderr
    assert complaints == {"metric names should not contain ':'"}  # which is vLLM's convention
