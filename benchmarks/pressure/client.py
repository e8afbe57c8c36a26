"""Clients that time what they get. With no keys, each loopback address is a client of its own."""

import asyncio
import json
import random
import string
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar

import aiohttp
import uvloop

T = TypeVar("T")

FLOODER = "127.0.0.2"
BYSTANDER = "127.0.0.3"
_HEALTH_PERIOD_S = 0.1


@dataclass
class Result:
    """One response. A status of 0 is a broken connection or a stream that ended early."""

    status: int = 0
    seconds: float = 0.0
    chunk_times: list[float] = field(default_factory=list)  # since the request was sent

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.chunk_times)]


def connect(url: str, address: str) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0, local_addr=(address, 0))
    return aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout(total=None))


def random_text(rng: random.Random, length: int) -> str:
    return "".join(rng.choices(string.ascii_lowercase + " ", k=length))


def chat(max_tokens: int, text: str = "Write a story.", **options: Any) -> dict[str, Any]:
    messages = [{"role": "user", "content": text}]
    return {"messages": messages, "max_tokens": max_tokens, "ignore_eos": True, **options}


async def stream(
    session: aiohttp.ClientSession, body: dict[str, Any], result: Result | None = None
) -> Result:
    """Stream one reply. A caller that will cancel this passes the `result` to fill in."""
    result = result or Result()
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    started_at = time.perf_counter()
    try:
        async with session.post(path, data=json.dumps(body | {"stream": True})) as response:
            ending = b""
            async for chunk in response.content.iter_any():
                result.chunk_times.append(time.perf_counter() - started_at)
                ending = (ending + chunk)[-16:]
            if response.status != 200 or ending.endswith(b"[DONE]\n\n"):
                result.status = response.status
    except aiohttp.ClientError:
        pass
    result.seconds = time.perf_counter() - started_at
    return result


async def burst(port: int, body: dict[str, Any], size: int) -> list[Result]:
    """Stream `size` chats at once, on bare sockets, since a client library costs more than a refusal does."""
    data = json.dumps(body | {"stream": True})
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: {len(data)}"
    )
    request = f"{head}\r\n\r\n{data}".encode()
    started_at = time.perf_counter()

    async def send() -> Result:
        try:
            reader, writer = await asyncio.open_connection("127.0.0.1", port, local_addr=(FLOODER, 0))
            writer.write(request)
            response = await reader.read()
            writer.close()
        except OSError:
            return Result()
        is_cut_off = not response or (response.startswith(b"HTTP/1.1 200") and b"[DONE]" not in response)
        return Result(0 if is_cut_off else int(response.split()[1]), time.perf_counter() - started_at)

    return await asyncio.gather(*(send() for _ in range(size)))


async def in_another_process(work: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
    """Run a load elsewhere, so that its own event loop does not delay this one's timings."""
    return await asyncio.wrap_future(_other_process().submit(_run, work, *args))


@dataclass
class Bystander:
    """What a client with a few long streams, and a probe of /health, saw."""

    streams: list[Result]
    health_statuses: list[int] = field(default_factory=list)

    def __str__(self) -> str:
        longest_s = max(max(result.gaps) for result in self.streams)
        healthy = self.health_statuses.count(200)
        num_polls = len(self.health_statuses)
        return f"longest pause of a stream {longest_s:.2f} s, /health 200 in {healthy} of {num_polls}"


@asynccontextmanager
async def watching(url: str, num_streams: int = 4) -> AsyncIterator[Bystander]:
    """Keep a bystander's streams running, and poll /health, for as long as the block lasts."""
    bystander = Bystander([Result() for _ in range(num_streams)])
    async with connect(url, BYSTANDER) as session:

        async def poll_health() -> None:
            while True:
                async with session.get("/health") as response:
                    bystander.health_statuses.append(response.status)
                await asyncio.sleep(_HEALTH_PERIOD_S)

        tasks: list[asyncio.Task[Any]] = [asyncio.create_task(poll_health())]
        tasks += [asyncio.create_task(stream(session, chat(16_000), result)) for result in bystander.streams]
        await asyncio.sleep(0.5)
        try:
            yield bystander
            await asyncio.sleep(0.5)
            if any(task.done() for task in tasks):
                raise RuntimeError("A bystander's stream or its probe was cut off.")
        finally:
            for task in tasks:
                task.cancel()


@cache
def _other_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1)


def _run(work: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
    return uvloop.run(work(*args))
