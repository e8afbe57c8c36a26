"""`leadout bench` against the real API, while it records."""

import asyncio

import aiohttp
import pytest

from leadout.config import router_settings
from leadout.prompt_file import chat_body, stream_prompts
from leadout.tools.bench.servers import Server, Status


def test_the_requests_of_bench_stay_out_of_a_recording(scripted, tmp_path, monkeypatch):
    path = tmp_path / "traffic.jsonl"
    recorder = scripted.service.recorder
    monkeypatch.setattr(recorder, "settings", router_settings({"record": {"path": str(path)}}).record)
    server = Server.from_url(scripted.url, None, scripted.key)
    server.leadout = Status(policy="auto", targets=[])

    async def send_as_bench():
        async with aiohttp.ClientSession() as session:
            return await server.send(session, chat_body("from bench") | {"max_tokens": 20})

    assert asyncio.run(send_as_bench()).text == "Fine."
    scripted.events("/v1/chat/completions", chat_body("from a user") | {"max_tokens": 20})
    recorder.backlog.join()
    (recorded,) = stream_prompts(path, pytest.fail)
    assert recorded.body["messages"][0]["content"] == "from a user"
