"""Bursts, a client that floods the server, large bodies, and mass disconnects."""

import asyncio
import json
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from benchmarks.pressure.client import (
    BYSTANDER,
    FLOODER,
    burst,
    chat,
    connect,
    in_another_process,
    random_text,
    stream,
    watching,
)
from benchmarks.pressure.server import cpu_seconds, describe_growth, megabytes, process, seconds_until_idle
from tests.serving import Server

_SETTLE_S = 3.0
_FLOOD_S = 4.0
_FIRST_TOKEN_TRIALS = 25
# Each flood is a number of connections, and the body that each sends again as soon as it has its answer.
_FLOODS: dict[str, tuple[int, Callable[[random.Random], dict[str, Any]]]] = {
    "400 connections that retry at once": (400, lambda rng: chat(200, random_text(rng, 100))),
    "two requests with n: 128": (2, lambda rng: chat(200, random_text(rng, 100), n=128)),
    "a request with 40 prompts": (
        1,
        lambda rng: {"prompt": [random_text(rng, 500) for _ in range(40)], "max_tokens": 200},
    ),
    "a prompt of 15,000 tokens": (1, lambda rng: chat(1, random_text(rng, 15_000))),
}
_LARGE_BODIES: dict[str, tuple[str, Callable[[], dict[str, Any]]]] = {
    "/tokenize of 3.9 MiB": ("/tokenize", lambda: {"prompt": random_text(random.Random(0), 4_089_000)}),
    "300,000 content parts": (
        "/v1/chat/completions",
        lambda: {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}] * 300_000}]},
    ),
    "a prompt of a million token ids": ("/v1/completions", lambda: {"prompt": [11] * 1_000_000}),
    "/detokenize of a million token ids": ("/detokenize", lambda: {"tokens": [11] * 1_000_000}),
}


async def bursts(server: Server) -> None:
    await in_another_process(
        burst, server.port, chat(8), 1000
    )  # so that first uses of memory are not counted
    for size, num_busy_loops in (1000, 0), (1000, 2), (10_000, 2):
        before = megabytes(server)
        cpu_before_s = cpu_seconds(server, "Router")
        with _busy_loops(num_busy_loops):
            async with watching(server.url) as bystander:
                results = await in_another_process(burst, server.port, chat(8), size)
        cpu_s = cpu_seconds(server, "Router") - cpu_before_s
        await asyncio.sleep(_SETTLE_S)
        statuses = dict(Counter(result.status for result in results))
        refusal_s = statistics.median(result.seconds for result in results if result.status == 429)
        print(
            f"A burst of {size} beside {num_busy_loops} busy loops: {statuses}, median 429 {refusal_s:.2f} s"
        )
        print(f"  {bystander}, Router CPU {cpu_s:.1f} s; then {describe_growth(before, megabytes(server))}")


async def floods(server: Server) -> None:
    alone_s = statistics.median(await _time_first_tokens(server.url))
    print(f"A first token alone: {1000 * alone_s:.1f} ms")
    for name in _FLOODS:
        flood = asyncio.create_task(in_another_process(_flood, server.url, name))
        await asyncio.sleep(_FLOOD_S / 4)
        times = await _time_first_tokens(server.url, until=flood)
        statuses = await flood
        median_s = statistics.median(times)
        print(
            f"  beside {name}: median {1000 * median_s:.1f} ms ({median_s / alone_s:.1f}x), "
            f"worst of {len(times)} {max(times) / alone_s:.1f}x; the flooder got {dict(statuses)}"
        )
        seconds_until_idle(server)


async def large_bodies(server: Server) -> None:
    for name in _LARGE_BODIES:
        before = megabytes(server)
        async with watching(server.url) as bystander:
            sending = asyncio.create_task(in_another_process(_send_large_body, server.url, name))
            router = process(server, "Router")
            peak = 0
            while not sending.done():
                peak = max(peak, router.memory_info().rss >> 20)
                await asyncio.sleep(0.02)
        await asyncio.sleep(_SETTLE_S)
        print(f"{name}: {sending.result()}, {bystander}")
        growth = describe_growth(before, megabytes(server))
        print(f"  Router at most {peak - before['Router']:+d} MB; then {growth}")


async def disconnects(server: Server) -> None:
    async with connect(server.url, FLOODER) as session:
        tasks = [asyncio.create_task(stream(session, chat(16_000))) for _ in range(312)]
        await asyncio.sleep(2)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    print(f"312 disconnects at once: the Target is idle after {seconds_until_idle(server):.2f} s")


async def _flood(url: str, name: str) -> Counter[int]:
    """Keep up a flood for a while, and return how many responses had each status."""
    num_connections, make_body = _FLOODS[name]
    rng = random.Random(name)
    statuses: Counter[int] = Counter()
    async with connect(url, FLOODER) as session:

        async def keep_sending() -> None:
            while True:
                result = await stream(session, make_body(rng))
                statuses[result.status] += 1

        with suppress(TimeoutError):
            async with asyncio.timeout(_FLOOD_S):
                await asyncio.gather(*(keep_sending() for _ in range(num_connections)))
    return statuses


async def _time_first_tokens(url: str, until: "asyncio.Task[Any] | None" = None) -> list[float]:
    """Send short chats one after another, for as long as `until` runs. Each must be served."""
    rng = random.Random()  # so that no prompt is in the cache
    times: list[float] = []
    async with connect(url, BYSTANDER) as session:
        while len(times) < _FIRST_TOKEN_TRIALS and not (until and until.done()):
            result = await stream(session, chat(1, random_text(rng, 16)))
            if result.status != 200:
                raise RuntimeError(f"The bystander got {result.status}.")
            times.append(result.chunk_times[0])
            await asyncio.sleep(rng.uniform(0.01, 0.04))
    return times


async def _send_large_body(url: str, name: str) -> str:
    path, make_body = _LARGE_BODIES[name]
    data = json.dumps(make_body(), separators=(",", ":"))
    started_at = time.perf_counter()
    async with connect(url, FLOODER) as session, session.post(path, data=data) as response:
        await response.read()
    return f"{response.status} in {time.perf_counter() - started_at:.1f} s"


@contextmanager
def _busy_loops(count: int) -> Iterator[None]:
    loops = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()
