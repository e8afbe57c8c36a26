"""What the API does to keep one client, or one large body, from holding up the others."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from leadout.api.body_threads import LARGE_BODY_BYTES, BodyThreads
from leadout.config import RouterSettings
from tests.api.protocols import PROTOCOLS
from tests.serving import eventually


@pytest.mark.parametrize("protocol", PROTOCOLS, ids=lambda protocol: protocol.path)
def test_the_client_its_priority_and_its_tier_reach_the_engine(scripted, protocol):
    for fields in {}, {"priority": -3, "service_tier": "flex"}, {"service_tier": "auto"}:
        assert scripted.post(protocol.path, protocol.body(5, **fields))[0] == 200
    assert [request.scheduling for request in scripted.backend.requests] == [
        ("key-1", 0, 0, False),
        ("key-1", 0, -3, True),
        ("key-1", 0, 0, False),
    ]
    status, response = scripted.post(protocol.path, protocol.body(5, priority="high"))
    assert status == 400
    assert "priority" in response["error"]["message"]


def test_a_bursts_excess_is_refused_while_the_rest_is_still_being_tokenized(server, monkeypatch):
    preprocessor = server.service.preprocessor
    build_replies = preprocessor.build_replies
    may_tokenize = threading.Event()
    tokenized = []

    def held_build_replies(request):
        may_tokenize.wait(60)
        tokenized.append(request)
        return build_replies(request)

    monkeypatch.setattr(preprocessor, "build_replies", held_build_replies)
    monkeypatch.setattr(server.backend, "_settings", RouterSettings(max_waiting_requests=0))
    with ThreadPoolExecutor(70) as pool:
        calls = [
            pool.submit(server.call, "/v1/completions", {"prompt": "x", "max_tokens": 1}) for _ in range(70)
        ]
        try:
            eventually(lambda: sum(call.done() for call in calls) == 6, 30)
        finally:
            may_tokenize.set()
    assert sorted(call.result()[0] for call in calls) == [200] * 64 + [429] * 6
    assert len(tokenized) == 64


def test_inter_token_latency_is_the_engines_however_outputs_arrive(scripted, monkeypatch):
    outputs = scripted.backend._outputs

    def stamped(*args):
        for output in outputs(*args):
            yield output._replace(timing=output.timing._replace(since_last_output_s=7.0))

    def totals():
        return [scripted.metric(f"inter_token_latency_seconds_{name}") for name in ("sum", "count")]

    monkeypatch.setattr(scripted.backend, "_outputs", stamped)
    seconds_before, count_before = totals()
    scripted.complete(0, max_tokens=4)
    assert totals() == pytest.approx([seconds_before + 21, count_before + 3])


def test_large_bodies_take_turns_and_small_ones_pass_them():
    may_finish = threading.Event()
    started = []

    def large_work():
        started.append("large")
        may_finish.wait(60)

    async def run():
        threads = BodyThreads(2)
        large = [asyncio.create_task(threads.run(large_work, LARGE_BODY_BYTES)) for _ in range(3)]
        while not started:
            await asyncio.sleep(0.001)
        await threads.run(lambda: started.append("small"), 100)
        may_finish.set()
        await asyncio.gather(*large)

    asyncio.run(run())
    assert started == ["large", "small", "large", "large"]


def test_a_long_prompt_is_tokenized_in_slices(scripted, monkeypatch):
    tokenizer = scripted.service.preprocessor.tokenizer
    encode = tokenizer.encode
    lengths = []

    def recorded(text, *args, **options):
        lengths.append(len(text))
        return encode(text, *args, **options)

    prompt = "Once upon a time, " * 15_000
    monkeypatch.setattr(tokenizer, "encode", recorded)
    assert scripted.post("/tokenize", {"prompt": prompt})[1]["tokens"] == encode(prompt)
    assert max(lengths) < len(prompt) / 3


def test_a_long_conversation_is_tokenized_in_slices(scripted, monkeypatch):
    control_tokens = scripted.service.preprocessor.tokenizer.control_tokens
    encode = control_tokens.encode
    lengths = []

    def recorded(text):
        lengths.append(len(text))
        return encode(text)

    content = "Once upon a time, <|im_end|> " * 9_000
    body = {"messages": [{"role": "user", "content": content}]}
    with monkeypatch.context() as patch:
        patch.setattr("leadout.text.slicing._SLICE_LENGTH", 1 << 30)
        whole = scripted.post("/tokenize", body)[1]["tokens"]
    monkeypatch.setattr(control_tokens, "encode", recorded)
    assert scripted.post("/tokenize", body)[1]["tokens"] == whole
    assert max(lengths) < len(content) / 3
