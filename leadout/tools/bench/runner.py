"""Runs every cell's arms by turns, until each verdict is settled or the time is up."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count

import aiohttp
from rich.progress import Progress

from leadout.errors import LeadoutError
from leadout.prompt_file import Body
from leadout.tools.bench.intervals import ERROR_RATE, LAST_LOOK_ERROR_RATE, EarlyLooks, estimate_ratio
from leadout.tools.bench.loads import split_into_turns
from leadout.tools.bench.measurements import Cell, Measurement, paired_turns
from leadout.tools.bench.servers import BYPASS, Arm, Server, list_arms, warm_up_body

WORTHWHILE_SPEEDUP = 1.3  # from which a drafter is worth running
DEFAULT_SAMPLING = {"max_tokens": 32, "temperature": 0.0}
WARM_UP_TOKENS = 12
MAX_EVENT_BYTES = 2**22


@dataclass(frozen=True)
class BenchSettings:
    """How a run is made. The report stores the field names."""

    block_sizes: list[int] | None = None
    requests: int | None = None
    repeats: int = 2  # that every cell gets, however long they take
    seed: int = 0
    warm_up: bool = True
    timeout: float = 600.0
    sampling: Body = field(default_factory=dict)  # only what the user asked for; it overrides a file
    latency_goal: float | None = None
    latency_percentile: float = 50.0
    time_limit: float | None = None  # seconds in all, within which cells get more repeats
    until_settled: bool = True  # whether a cell gets no more once its verdict is settled


@dataclass
class BenchRun:
    """One run of the benchmark. It holds each result as it comes, so that an interrupted run keeps them."""

    servers: list[Server]  # the main one, and then the peers
    cells: list[Cell]
    settings: BenchSettings
    arms: list[Arm] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)
    complete: bool = False
    seconds: dict[Cell, float] = field(default_factory=lambda: defaultdict(float))  # spent on each
    settled: dict[Cell, float] = field(default_factory=dict)  # the error rate of the look that ended each
    _num_turns: Counter[Cell] = field(default_factory=Counter)

    @property
    def policy_arm(self) -> Arm:
        """The main server as its operator set it up."""
        return [arm for arm in self.arms if arm.server is self.servers[0]][-1]

    @property
    def has_verdict(self) -> bool:
        """Whether the main server has a drafter, so that its policy can be compared with bypass."""
        return self.arms[0].name == BYPASS and self.arms[0] is not self.policy_arm

    def error_rate(self, cell: Cell) -> float:
        """The error rate that is left for a cell's intervals, after any early looks at its verdict."""
        if self.settings.time_limit is None or not self.settings.until_settled or not self.has_verdict:
            return ERROR_RATE
        return self.settled.get(cell, LAST_LOOK_ERROR_RATE)

    def measurements_of(self, cell: Cell, arm: Arm) -> list[Measurement]:
        return [item for item in self.measurements if item.cell is cell and item.arm is arm]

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
        """Give every cell its repeats, and then more while they are wanted and there is time."""
        requests_per_repeat = {cell: len(self.arms) * len(self._bodies(cell, 0)) for cell in self.cells}
        total = self.settings.repeats * sum(requests_per_repeat.values())
        task = progress.add_task("", total=total)
        looks = {cell: EarlyLooks() for cell in self.cells}
        cells = list(self.cells)
        with progress:
            for repeat in count():
                for cell in list(cells):
                    if repeat >= self.settings.repeats:
                        if not self._gets_another_repeat(cell, repeat, looks[cell]):
                            cells.remove(cell)
                            continue
                        total += requests_per_repeat[cell]
                    description = f"{cell.name}, {cell.load}, repeat {repeat + 1}"
                    progress.update(task, total=total, description=description)
                    await self._measure_cell(session, cell, repeat, partial(progress.advance, task))
                if not cells:
                    return

    def _gets_another_repeat(self, cell: Cell, num_done: int, looks: EarlyLooks) -> bool:
        """Whether to measure a cell again. If a look settles its verdict, that is noted in `settled`."""
        if self.settings.time_limit is None:
            return False
        repeat_s = self.seconds[cell] / num_done
        if sum(self.seconds.values()) + repeat_s > self.settings.time_limit:
            return False
        if not self.settings.until_settled:
            return True
        if not self.has_verdict:
            return False

        policy = self.measurements_of(cell, self.policy_arm)
        bypass = self.measurements_of(cell, self.arms[0])
        if not policy[-1].succeeded or not bypass[-1].succeeded:
            return False  # more of the same failures would settle nothing
        estimate = estimate_ratio(paired_turns(cell.speed, policy, bypass))
        if estimate is None:
            return False
        error_rate = looks.error_rate_if_settled(estimate, WORTHWHILE_SPEEDUP)
        if error_rate is None:
            return True
        self.settled[cell] = error_rate
        return False

    async def _measure_cell(
        self, session: aiohttp.ClientSession, cell: Cell, repeat: int, on_result: Callable[[], None]
    ) -> None:
        """Measure each arm once in a cell, by turns, and append to `measurements`."""
        bodies = self._bodies(cell, repeat)
        measurements = [Measurement(cell, arm, repeat) for arm in self.arms]
        self.measurements += measurements
        # The policy runs next to the baseline, since its verdict is the one that matters most.
        baseline, *others = measurements
        order = [baseline, *sorted(others, key=lambda other: other.arm is not self.policy_arm)]
        turns = split_into_turns(cell.load, len(bodies)) if others else [range(len(bodies))]
        start = time.perf_counter()

        async def send(measurement: Measurement, turn: range, position: int) -> None:
            result = await measurement.arm.send(session, bodies[turn[position]])
            result.started -= start
            measurement.results[turn[position]] = result
            on_result()

        for turn in turns:
            # Reversed every other time, so that a machine that drifts favours no arm.
            for measurement in reversed(order) if self._num_turns[cell] % 2 else order:
                turn_start = time.perf_counter()
                await cell.load.drive(
                    partial(send, measurement, turn), len(turn), self.settings.seed + repeat
                )
                self.seconds[cell] += time.perf_counter() - turn_start
                measurement.turns.append(turn)
                measurement.complete = turn is turns[-1]
            self._num_turns[cell] += 1

    def _bodies(self, cell: Cell, repeat: int) -> list[Body]:
        """The requests of one measurement, each with a seed that no other repeat uses."""
        size = cell.load.request_count(self.settings.requests, cell.workload.min_requests)
        first_seed = self.settings.seed + repeat * size
        return [
            DEFAULT_SAMPLING | {"seed": seed} | body | self.settings.sampling
            for seed, body in enumerate(cell.workload.take(size, repeat), first_seed)
        ]
