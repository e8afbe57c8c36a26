"""What the Router costs: `python -m benchmarks.relay`.

It is the real application on real Ray, but the Target's model is a stand-in that sleeps through each pass.
"""

import asyncio
import json
import random
import socket
import statistics
import time
from typing import Any
from unittest.mock import patch

import aiohttp
import psutil

from benchmarks.stand_ins import CPU, StandIn
from leadout.cluster.environment import prepare_environment
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker.stream import Stream

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for its tokenizer
PASS_S = 0.002
STREAMS = 32
LENGTHS = (500, 5000)
WARM_UP_TOKENS = 50
FIRST_TOKEN_TRIALS = 100
REST_S = 0.02  # so that no request pays for the end of the one before


class RandomTokens(StandIn):
    """A model that gives one random token a pass, which makes the most messages for a given rate."""

    def token(self, seed: int, position: int) -> int:
        return random.randrange(300, 40_000)


def application() -> Any:
    """Build the real application, with a stand-in for the Target's model."""
    from leadout.cluster import app
    from leadout.deployments.target.target import Target

    class StandInTarget(Target):
        def __init__(self, resolved: ResolvedConfig, *args: Any) -> None:
            model = RandomTokens(lambda _: PASS_S, time.sleep, time.monotonic, pages=1 << 14)
            runner = model.runner(resolved.settings, Stream(CPU))
            with patch("leadout.deployments.ranks.Ranks.load", return_value=runner):
                super().__init__(resolved, *args)

    with patch.object(app, "Target", StandInTarget):
        return app.build_app({"model": MODEL})


async def time_chunks(session: aiohttp.ClientSession, num_tokens: int) -> list[float]:
    """Stream one reply, and return the seconds from its request to each chunk of text."""
    messages = [{"role": "user", "content": "Write a story."}]
    body = {"messages": messages, "max_tokens": num_tokens, "stream": True}
    times = []
    last_event = b""
    started_at = time.perf_counter()
    async with session.post("/v1/chat/completions", json=body, raise_for_status=True) as response:
        async for line in response.content:
            if b"{" in line:
                times.append(time.perf_counter() - started_at)
                last_event = line
    assert json.loads(last_event.removeprefix(b"data: "))["speculation"]["steps"] == num_tokens - 1
    # The first event has only the role, and the last only the finish reason.
    return times[1:-1]


async def time_proxy(session: aiohttp.ClientSession) -> float:
    """Seconds for a request that the Router answers at once, which is what Serve's proxy costs."""
    started_at = time.perf_counter()
    async with session.get("/v1/models", raise_for_status=True) as response:
        await response.read()
    return time.perf_counter() - started_at


async def measure_latency(session: aiohttp.ClientSession) -> None:
    first_token_s = []
    proxy_s = []
    for _ in range(FIRST_TOKEN_TRIALS):
        await asyncio.sleep(REST_S)
        times = await time_chunks(session, 1)
        first_token_s.append(times[0] - PASS_S)
        await asyncio.sleep(REST_S)
        proxy_s.append(await time_proxy(session))
    print(f"first token, beyond the pass: {1000 * statistics.median(first_token_s):.1f} ms")
    print(f"GET /v1/models, for what Serve's proxy takes of that: {1000 * statistics.median(proxy_s):.1f} ms")


async def measure_throughput(session: aiohttp.ClientSession, router: psutil.Process, length: int) -> None:
    cpu_before_s = cpu_seconds(router)
    started_at = time.perf_counter()
    streams = await asyncio.gather(*(time_chunks(session, length) for _ in range(STREAMS)))
    seconds = time.perf_counter() - started_at
    cpu_s = cpu_seconds(router) - cpu_before_s

    tokens = STREAMS * length
    chunk_gap_s = statistics.mean((times[-1] - times[0]) / len(times) for times in streams)
    print(
        f"{STREAMS} replies of {length} tokens: {tokens / seconds:.0f} tok/s, "
        f"{1e6 * cpu_s / tokens:.0f} us of Router CPU a token, a chunk every {1000 * chunk_gap_s:.0f} ms"
    )


async def measure(port: int, router: psutil.Process) -> None:
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", read_bufsize=1 << 20) as session:
        await asyncio.gather(*(time_chunks(session, WARM_UP_TOKENS) for _ in range(STREAMS)))
        await measure_latency(session)
        for length in LENGTHS:
            await measure_throughput(session, router, length)


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def find_router() -> psutil.Process:
    for process in psutil.Process().children(recursive=True):
        if process.status() != psutil.STATUS_ZOMBIE and "leadout:Router" in " ".join(process.cmdline()):
            return process
    raise RuntimeError("No Router is running.")


def main() -> None:
    prepare_environment(embedded=True)
    from ray import serve

    from leadout.cluster.connection import embedded_ray

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with embedded_ray(gpus=0):
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(application(), name="leadout")
        asyncio.run(measure(port, find_router()))


if __name__ == "__main__":
    main()
