"""A small OpenAI-compatible server on 127.0.0.1 that can act as leadout or as a peer."""

import asyncio
import json
import threading
from dataclasses import dataclass, field

import pytest
from aiohttp import web

STANDARD_FIELDS = {"model", "messages", "prompt", "stream", "max_tokens", "temperature", "seed"}
COSTS = {"verify": [[1, 0.2], [4, 0.2], [8, 0.3]], "draft": [[1, 0.02], [8, 0.04]]}


@dataclass
class MockServer:
    """A server that accepts exactly two draft tokens of each block. Words in a prompt trigger faults."""

    leadout: bool = True
    drafter: bool = True
    strict: bool = False
    api_key: str | None = None
    wrong_at_block: int | None = None
    hang_from: int | None = None
    gather: int = 1  # no request is answered until so many are in flight
    url: str = ""
    bodies: list[dict] = field(default_factory=list)
    keys_seen: set[str | None] = field(default_factory=set)
    hanging: threading.Event = field(default_factory=threading.Event)

    def app(self):
        @web.middleware
        async def check_key(request, handler):
            key = request.headers.get("Authorization")
            self.keys_seen.add(key)
            if self.api_key and key != f"Bearer {self.api_key}":
                return error_response(401, "bad key")
            return await handler(request)

        self.barrier = asyncio.Barrier(self.gather)
        app = web.Application(middlewares=[check_key])
        app.router.add_get("/v1/models", self.models)
        app.router.add_post("/v1/chat/completions", self.complete)
        app.router.add_post("/v1/completions", self.complete)
        if self.leadout:
            app.router.add_get("/status", self.status)
        return app

    async def models(self, request):
        return web.json_response({"data": [{"id": "tiny"}]})

    async def status(self, request):
        drafter = {"method": "draft_model", "num_speculative_tokens": 8} if self.drafter else None
        return web.json_response({"policy": "auto", "speculation": drafter, "targets": [{"costs": COSTS}]})

    async def complete(self, request):
        body = await request.json()
        if self.strict and set(body) - STANDARD_FIELDS:
            return error_response(400, "unknown field")
        self.bodies.append(body)
        prompt = body.get("prompt") or body["messages"][-1]["content"]
        if "REFUSE" in prompt:
            return error_response(400, f"cannot serve {prompt}")
        if "HANG" in prompt or (self.hang_from is not None and len(self.bodies) > self.hang_from):
            self.hanging.set()
            await asyncio.Event().wait()
        await self.barrier.wait()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b": a comment\r\n\r\n")
        for event in self.events(body, prompt):
            data = event if isinstance(event, str) else json.dumps(event)
            await response.write(f"data: {data}\n\n".encode())
        return response

    def events(self, body, prompt):
        def chunk(words, finish_reason=None):
            output = {"text": "".join(words)} if "prompt" in body else {"delta": {"content": "".join(words)}}
            return {"choices": [{"index": 0, "finish_reason": finish_reason, **output}]}

        block = body.get("speculation", {}).get("block_size", 4 if self.leadout and self.drafter else 0)
        words = [f"{len(prompt)}.{body.get('seed')}.{i} " for i in range(body["max_tokens"])]
        if block == self.wrong_at_block:
            words[-1] = "wrong"
        yield chunk([])
        yield chunk(words[:1])
        if "CRASH" in prompt:
            yield {"error": {"message": "the target died"}}
        if "GARBLE" in prompt:
            yield "{not json"
        if "CUT" in prompt:
            return
        accepted = min(block, 2)
        starts = range(1, len(words), accepted + 1)
        for start in starts:
            yield chunk(words[start : start + accepted + 1])
        yield chunk([], "length")
        last = {"choices": []}
        if "stream_options" in body:
            last["usage"] = {"completion_tokens": len(words)}
        if self.leadout:
            steps = len(starts)
            last["speculation"] = {
                "steps": steps,
                "drafted": steps * block,
                "accepted": steps * accepted,
                "drafted_per_position": [steps] * block,
                "accepted_per_position": [steps] * accepted + [0] * (block - accepted),
            }
        yield last
        yield "[DONE]"


def error_response(status, message):
    return web.json_response({"error": {"message": message}}, status=status)


@pytest.fixture
def serve():
    """A function that starts a MockServer with the given options, on a thread that the test stops."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    runners = []

    async def start(server):
        runner = web.AppRunner(server.app(), handler_cancellation=True, shutdown_timeout=0.1)
        runners.append(runner)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=256).start()
        server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        return server

    yield lambda **options: asyncio.run_coroutine_threadsafe(start(MockServer(**options)), loop).result()
    for runner in runners:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
