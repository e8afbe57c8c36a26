"""What one Router adds to a first token, and how often each of many streams gets a chunk."""

import asyncio
import statistics
import time

from benchmarks.pressure.client import BYSTANDER, Result, chat, connect, stream
from benchmarks.pressure.server import cpu_seconds, full_speed, seconds_until_idle
from tests.serving import Server

NUM_STREAMS = 256
_TRIALS = 100
_REST_S = 0.01  # so that no request pays for the end of the one before
_WARM_UP_S = 3.0
_MEASURED_S = 4.0


async def streams(server: Server) -> None:
    with full_speed(server):
        await _first_token(server)
    await _chunks(server, "with 20 ms added to a step")
    with full_speed(server):
        await _chunks(server, "at the tiny model's full speed")


async def _first_token(server: Server) -> None:
    times = []
    async with connect(server.url, BYSTANDER) as session:
        for _ in range(_TRIALS):
            await asyncio.sleep(_REST_S)
            result = await stream(session, chat(1))
            times.append(result.chunk_times[0])
    median_ms = 1000 * statistics.median(times)
    print(f"A first token, with the client, the proxy and the model's pass: {median_ms:.1f} ms")


async def _chunks(server: Server, label: str) -> None:
    results = [Result() for _ in range(NUM_STREAMS)]
    async with connect(server.url, BYSTANDER) as session:
        tasks = [asyncio.create_task(stream(session, chat(16_000), result)) for result in results]
        await asyncio.sleep(_WARM_UP_S)
        tokens_before = await asyncio.to_thread(server.metric, "generation_tokens_total")
        cpu_before_s = cpu_seconds(server, "Router")
        started_at = time.perf_counter()
        for result in results:
            result.chunk_times.clear()
        await asyncio.sleep(_MEASURED_S)
        gaps = [result.gaps for result in results]
        num_tokens = await asyncio.to_thread(server.metric, "generation_tokens_total") - tokens_before
        seconds = time.perf_counter() - started_at
        cpu_s = cpu_seconds(server, "Router") - cpu_before_s
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    seconds_until_idle(server)

    slowest_s = max(statistics.mean(its_gaps) for its_gaps in gaps)
    p99_s = statistics.quantiles([gap for its_gaps in gaps for gap in its_gaps], n=100)[-1]
    print(
        f"{NUM_STREAMS} streams {label}: the slowest gets a chunk every {1000 * slowest_s:.0f} ms, p99 gap "
        f"{1000 * p99_s:.0f} ms, {num_tokens / seconds:.0f} tok/s, "
        f"{1e6 * cpu_s / num_tokens:.0f} us of Router CPU a token"
    )
