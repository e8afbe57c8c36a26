"""Serves the real API from a thread of the test process, without Ray."""

import asyncio
import json
import socket
import threading
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from http.client import HTTPConnection
from unittest.mock import patch

import anthropic
import numba
import uvicorn

from leadout.api.access import Access
from leadout.api.keys import numbered_keys
from leadout.api.routes import build_api
from leadout.api.service import ApiService
from leadout.engine.engine import Engine
from tests.deployments import in_memory
from tests.serving import Server

KEY = "open-sesame"
ORIGIN = "https://app.example"
PREFIX = "/some/prefix"  # the API is served at the root, and again under this


def parse_events(text):
    """The JSON of each server-sent event in a stream."""
    lines = [line for line in text.split("\n") if line.startswith("data: {")]
    return [json.loads(line.removeprefix("data: ")) for line in lines]


class InProcessServer(Server):
    """The clients of an API server in this process, and a way into its insides."""

    def __init__(self, port, service):
        super().__init__(None, port, None, KEY)
        self.service = service
        self.backend = service.backend
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key=KEY, max_retries=0)

    def post(self, path, body):
        """POST JSON, and return the status and the parsed response."""
        status, text = self.call(path, body)
        return status, json.loads(text)

    def events(self, path, body):
        """POST a streamed request, and return the JSON of each event."""
        status, text = self.call(path, body | {"stream": True})
        assert status == 200, text
        return parse_events(text)

    def request(self, method, path, **headers):
        """Make a request with only these headers. Returns the status, the headers and the text."""
        connection = HTTPConnection("127.0.0.1", self.port)
        connection.request(
            method, path, headers={name.replace("_", "-"): value for name, value in headers.items()}
        )
        with connection.getresponse() as response:
            return response.status, response.headers, response.read().decode()


class EngineMonitor:
    """Reports on in-memory Targets as a Router reports on real ones, and can make one die."""

    def __init__(self, transport):
        self.transport = transport

    async def healthy(self):
        return bool(self.transport.living())

    async def status(self):
        targets = []
        for target in self.transport.living():
            pool = target.engine.pool
            load = {
                "running": target.thread.depth,
                "waiting": 0,
                "kv_pages_used": pool.used,
                "kv_pages": pool.size,
            }
            targets.append(load | {"speedup": None, "block_size": None, "acceptance": None})
        speculation = {"method": "draft_model", "num_speculative_tokens": 8}
        status = {"model": "tiny", "policy": "fixed", "speculation": speculation, "waiting": 0}
        return status | {"targets": targets, "drafters": [], "replicas": {}}

    async def gather_counts(self, counts):
        return [counts]

    def kill_target_after(self, num_steps):
        """Make the Target die in the middle of its next reply. Another then takes its place."""
        (target,) = self.transport.living()
        steps_left = iter(range(num_steps))

        def before_step():
            if next(steps_left, None) is None:
                target.kill()

        target.thread._before_step = before_step


@asynccontextmanager
async def engine_backend(resolved):
    """Yield a backend and a monitor: a real dispatcher and engine, joined by the in-memory transport."""
    numba.set_num_threads(1)  # which holds for one thread
    with patch.object(in_memory, "STEP_S", 0):
        async with in_memory.in_memory_targets([(resolved, Engine.load(resolved))]) as transport:
            transport.restart_s = 0
            yield transport.add_router(resolved, policy="fixed"), EngineMonitor(transport)


def _also_under_prefix(api):
    """Wrap the API so that it sees a request under PREFIX as Serve presents one under a route prefix."""

    async def app(scope, receive, send):
        if scope["path"].startswith(PREFIX):
            scope = scope | {"root_path": PREFIX}
        await api(scope, receive, send)

    return app


@contextmanager
def serve_in_process(resolved, open_backend):
    """Run uvicorn on a free port. `open_backend` is an async context manager like `engine_backend`."""
    started = Future()
    stopped = Future()

    async def serve():
        async with open_backend(resolved) as (backend, monitor):
            service = ApiService(resolved, backend, monitor, Access(numbered_keys([KEY]), [ORIGIN]))
            app = _also_under_prefix(build_api(service))
            web_server = uvicorn.Server(
                uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none")
            )
            with socket.create_server(("127.0.0.1", 0)) as listener:
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                started.set_result((web_server, InProcessServer(listener.getsockname()[1], service)))
                await web_server.serve([listener])

    def run():
        try:
            stopped.set_result(asyncio.run(serve()))
        except BaseException as error:
            (stopped if started.done() else started).set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    web_server, server = started.result()
    try:
        yield server
    finally:
        web_server.should_exit = True
        stopped.result(timeout=30)
