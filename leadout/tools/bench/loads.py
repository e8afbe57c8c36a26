"""When requests are sent: in parallel streams, at random arrival times, or in swinging phases.

A load's `request_count` is the size of a measurement, given --requests and the workload's own minimum. Its
`drive` calls `send` with the index of each request, at the time for it. The report stores the field names.
"""

import asyncio
import random
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise

Send = Callable[[int], Coroutine[None, None, None]]
DEFAULT_ARRIVALS = 16
# A turn of several streams ends with some of them idle, so it must be long enough for that to matter little.
_MIN_TURN_REQUESTS_PER_STREAM = 4


@dataclass(frozen=True)
class Streams:
    """A closed loop of constant concurrency: each stream sends its next request when its last one ends."""

    streams: int

    def __str__(self) -> str:
        return "1 stream" if self.streams == 1 else f"{self.streams} streams"

    def request_count(self, requested: int | None, minimum: int) -> int:
        return max(requested or minimum, self.streams)

    async def drive(self, send: Send, count: int, seed: int) -> None:
        await _send_in_streams(send, range(count), self.streams)


@dataclass(frozen=True)
class Poisson:
    """An open loop: requests arrive at `rate` a second, whether or not the server keeps up."""

    rate: float

    def __str__(self) -> str:
        return f"{self.rate:g} req/s"

    def request_count(self, requested: int | None, minimum: int) -> int:
        return requested or max(minimum, DEFAULT_ARRIVALS)

    def arrival_times(self, count: int, seed: int) -> list[float]:
        rng = random.Random(seed)
        return list(accumulate((rng.expovariate(self.rate) for _ in range(count - 1)), initial=0.0))

    async def drive(self, send: Send, count: int, seed: int) -> None:
        clock = asyncio.get_running_loop().time
        start = clock()
        async with asyncio.TaskGroup() as group:
            for index, arrival in enumerate(self.arrival_times(count, seed)):
                await asyncio.sleep(start + arrival - clock())
                group.create_task(send(index))


@dataclass(frozen=True)
class Swing:
    """One stream count after another. Phases have equally many requests, so they weigh the same."""

    phases: tuple[int, ...]

    def __str__(self) -> str:
        return "swing " + "-".join(map(str, self.phases))

    def request_count(self, requested: int | None, minimum: int) -> int:
        return len(self.phases) * max(requested or minimum, *self.phases)

    async def drive(self, send: Send, count: int, seed: int) -> None:
        per_phase = count // len(self.phases)
        for phase, streams in enumerate(self.phases):
            await _send_in_streams(send, range(phase * per_phase, (phase + 1) * per_phase), streams)


Load = Streams | Poisson | Swing


def split_into_turns(load: Load, count: int) -> list[range]:
    """Divide a measurement's requests into the shortest turns that still put `load` on the server."""
    num_turns = 1
    if load == Streams(1):
        num_turns = count
    elif isinstance(load, Streams):
        num_turns = max(count // (_MIN_TURN_REQUESTS_PER_STREAM * load.streams), 1)
    bounds = [count * turn // num_turns for turn in range(num_turns + 1)]
    return [range(start, stop) for start, stop in pairwise(bounds)]


async def _send_in_streams(send: Send, indices: Iterable[int], streams: int) -> None:
    queue = iter(indices)

    async def stream() -> None:
        for index in queue:
            await send(index)

    async with asyncio.TaskGroup() as group:
        for _ in range(streams):
            group.create_task(stream())
