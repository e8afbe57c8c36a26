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

from benchmarks.stand_ins import StandIn
from leadout.cluster.environment import prepare_environment
from leadout.engine.worker.input_batch import Drawn, Run

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for its tokenizer
PASS_S, STREAMS, LENGTHS, FIRST_TOKEN_TRIALS = 0.002, 32, (500, 5000), 100
REST_S = 0.02  # so that no request pays for the end of the one before


class Babbler(StandIn):
    """One token a pass, which is the most messages for a given rate."""

    def _draw(self, run: Run) -> Drawn:
        return Drawn([random.randrange(300, 40_000)] * run.draws, [1.0] * run.draws)


def application() -> Any:
    from leadout.cluster import app
    from leadout.deployments.target.target import Target

    class StandInTarget(Target):
        def __init__(self, *args: Any) -> None:
            from leadout.engine.kv_cache.pages import PagePool

            model = Babbler(lambda _: PASS_S, time.sleep, time.monotonic, pool=PagePool(1 << 14, False))
            with patch("leadout.deployments.ranks.Ranks.load", return_value=model):
                super().__init__(*args)

    with patch.object(app, "Target", StandInTarget):
        return app.build_app({"model": MODEL})


async def chat(session: aiohttp.ClientSession, length: int) -> list[float]:
    """Seconds until each chunk of text."""
    body = {"messages": [{"role": "user", "content": "Write a story."}], "max_tokens": length, "stream": True}
    began = time.perf_counter()
    async with session.post("/v1/chat/completions", json=body, raise_for_status=True) as response:
        events = [(time.perf_counter() - began, line) async for line in response.content if b"{" in line]
    assert json.loads(events[-1][1].removeprefix(b"data: "))["speculation"]["steps"] == length - 1
    return [seconds for seconds, _ in events[1:-1]]


async def through_the_proxy(session: aiohttp.ClientSession) -> float:
    began = time.perf_counter()
    async with session.get("/v1/models", raise_for_status=True) as response:
        await response.read()
    return time.perf_counter() - began


async def measure(port: int, router: psutil.Process) -> None:
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", read_bufsize=1 << 20) as session:
        await asyncio.gather(*(chat(session, 50) for _ in range(STREAMS)))
        first_tokens, bare = [], []
        for _ in range(FIRST_TOKEN_TRIALS):
            await asyncio.sleep(REST_S)
            first_tokens.append((await chat(session, 1))[0] - PASS_S)
            await asyncio.sleep(REST_S)
            bare.append(await through_the_proxy(session))
        print(f"first token, beyond the pass: {1000 * statistics.median(first_tokens):.1f} ms")
        print(
            f"GET /v1/models, for what Serve's proxy takes of that: {1000 * statistics.median(bare):.1f} ms"
        )
        for length in LENGTHS:
            began, spent = time.perf_counter(), sum(router.cpu_times()[:2])
            streams = await asyncio.gather(*(chat(session, length) for _ in range(STREAMS)))
            seconds, spent = time.perf_counter() - began, sum(router.cpu_times()[:2]) - spent
            tokens, gap = STREAMS * length, statistics.mean((s[-1] - s[0]) / len(s) for s in streams)
            print(
                f"{STREAMS} replies of {length} tokens: {tokens / seconds:.0f} tok/s, "
                f"{1e6 * spent / tokens:.0f} us of Router CPU a token, a chunk every {1000 * gap:.0f} ms"
            )


def main() -> None:
    prepare_environment(embedded=True)
    from ray import serve

    from leadout.cluster.connection import embedded_ray

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with embedded_ray(gpus=0):
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(application(), name="leadout")
        family = [each for each in psutil.Process().children(recursive=True) if each.status() != "zombie"]
        (router,) = (each for each in family if "leadout:Router" in " ".join(each.cmdline()))
        asyncio.run(measure(port, router))


if __name__ == "__main__":
    main()
