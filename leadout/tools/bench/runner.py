"""Runs every arm through every cell, in alternating order."""

import time
from dataclasses import dataclass, field
from itertools import product

import aiohttp
from rich.progress import Progress

from leadout.errors import LeadoutError
from leadout.prompt_file import Body
from leadout.tools.bench.client import RequestResult, printable
from leadout.tools.bench.loads import Load
from leadout.tools.bench.servers import Arm, Server, list_arms, warm_up_body
from leadout.tools.bench.workloads import Workload

DEFAULT_SAMPLING = {"max_tokens": 32, "temperature": 0.0}
WARM_UP_TOKENS = 12
MAX_EVENT_BYTES = 2**22


@dataclass(frozen=True)
class BenchSettings:
    """How a run is made. The report stores the field names."""

    block_sizes: list[int] | None = None
    requests: int | None = None
    repeats: int = 2
    seed: int = 0
    warm_up: bool = True
    timeout: float = 600.0
    sampling: Body = field(default_factory=dict)  # only what the user asked for; it overrides a file
    latency_goal: float | None = None
    latency_percentile: float = 50.0


@dataclass(frozen=True, eq=False)
class Cell:
    """One workload under one load."""

    workload: Workload
    load: Load

    @property
    def name(self) -> str:
        return printable(self.workload.name)


@dataclass
class Measurement:
    """One arm in one cell, once. Results are keyed by request, and all arms get the same requests."""

    cell: Cell
    arm: Arm
    repeat: int
    results: dict[int, RequestResult] = field(default_factory=dict)
    complete: bool = False

    @property
    def succeeded(self) -> dict[int, RequestResult]:
        return {index: result for index, result in self.results.items() if result.error is None}


@dataclass
class BenchRun:
    """One run of the benchmark. It holds each result as it comes, so that an interrupted run keeps them."""

    servers: list[Server]  # the main one, and then the peers
    cells: list[Cell]
    settings: BenchSettings
    arms: list[Arm] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)
    complete: bool = False

    async def execute(self, progress: Progress) -> None:
        # No pool: a limit would queue requests here, and a stale connection would fail one.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        timeout = aiohttp.ClientTimeout(total=self.settings.timeout)
        async with aiohttp.ClientSession(
            connector=connector, timeout=timeout, read_bufsize=MAX_EVENT_BYTES
        ) as session:
            await self._prepare(session)
            await self._measure_all(session, progress)
        self.complete = True

    async def _prepare(self, session: aiohttp.ClientSession) -> None:
        """Find out what each server is and accepts, list the arms, and warm each up."""
        for server in self.servers:
            await server.discover(session)
        self.arms = list_arms(self.servers[0], self.servers[1:], self.settings.block_sizes)
        example = self.cells[0].workload.bodies[0]
        for server in self.servers:
            if server.leadout is None:
                await server.find_refused_fields(session, example)
        if not self.settings.warm_up:
            return
        for arm in self.arms:
            result = await arm.send(session, warm_up_body(example) | {"max_tokens": WARM_UP_TOKENS})
            if result.error:
                raise LeadoutError(f"{arm.server.url} failed the warm-up request: {result.error}")

    async def _measure_all(self, session: aiohttp.ClientSession, progress: Progress) -> None:
        """Measure every arm in every cell, once for each repeat, and append to `measurements`."""
        rounds = list(product(range(self.settings.repeats), self.cells))
        total = len(self.arms) * sum(len(self._bodies(cell, repeat)) for repeat, cell in rounds)
        task = progress.add_task("", total=total)

        async def measure(measurement: Measurement) -> None:
            bodies = self._bodies(measurement.cell, measurement.repeat)
            start = time.perf_counter()

            async def send(index: int) -> None:
                result = await measurement.arm.send(session, bodies[index])
                result.started -= start
                measurement.results[index] = result
                progress.advance(task)

            await measurement.cell.load.drive(send, len(bodies), self.settings.seed + measurement.repeat)
            measurement.complete = True

        with progress:
            for repeat, cell in rounds:
                # Reversed every other time, so that a machine that drifts favours no arm.
                arms = reversed(self.arms) if repeat % 2 else self.arms
                for arm in arms:
                    progress.update(task, description=f"{cell.name}, {cell.load}, {arm.name}")
                    measurement = Measurement(cell, arm, repeat)
                    self.measurements.append(measurement)
                    await measure(measurement)

    def _bodies(self, cell: Cell, repeat: int) -> list[Body]:
        """The requests of one measurement, each with a seed that no other repeat uses."""
        count = cell.load.request_count(self.settings.requests, cell.workload.min_requests)
        first_seed = self.settings.seed + repeat * count
        return [
            DEFAULT_SAMPLING | {"seed": seed} | body | self.settings.sampling
            for seed, body in enumerate(cell.workload.take(count, repeat), first_seed)
        ]
