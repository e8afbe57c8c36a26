"""What a run measures, and how two arms' measurements are paired."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from leadout.tools.bench.client import RequestResult, printable
from leadout.tools.bench.intervals import Totals
from leadout.tools.bench.loads import Load, Streams
from leadout.tools.bench.servers import Arm
from leadout.tools.bench.workloads import Workload

# Sums up the successful requests of one turn.
Rate = Callable[[Sequence[RequestResult]], Totals]


@dataclass(frozen=True, eq=False)
class Cell:
    """One workload under one load."""

    workload: Workload
    load: Load

    @property
    def name(self) -> str:
        return printable(self.workload.name)

    @property
    def speed(self) -> Rate:
        """The rate by which its arms are compared: throughput for steady streams, and else mean latency."""
        return throughput if isinstance(self.load, Streams) else inverse_latency


@dataclass
class Measurement:
    """One arm in one cell, once. Results are keyed by request, and all arms get the same requests."""

    cell: Cell
    arm: Arm
    repeat: int
    results: dict[int, RequestResult] = field(default_factory=dict)
    turns: list[range] = field(default_factory=list)  # the requests of each turn that it has finished
    complete: bool = False

    @property
    def succeeded(self) -> dict[int, RequestResult]:
        return {index: result for index, result in self.results.items() if result.error is None}


def paired_turns(
    rate: Rate, firsts: Iterable[Measurement], seconds: Iterable[Measurement]
) -> list[tuple[Totals, Totals]]:
    """Two arms' totals in each turn in which the very same requests succeeded in both."""
    pairs = []
    for first, second in zip(firsts, seconds, strict=False):
        first_results = first.succeeded
        second_results = second.succeeded
        for turn in first.turns[: len(second.turns)]:
            served = [index for index in turn if index in first_results]
            if served and served == [index for index in turn if index in second_results]:
                first_totals = rate([first_results[index] for index in served])
                second_totals = rate([second_results[index] for index in served])
                pairs.append((first_totals, second_totals))
    return pairs


def throughput(results: Sequence[RequestResult]) -> Totals:
    """Reply tokens, over the time that any of the requests was in flight."""
    return Totals(sum(result.tokens for result in results), busy_time(results))


def decode_rate(results: Sequence[RequestResult]) -> Totals:
    """The tokens after each reply's first, over the time after it."""
    timed = [result for result in results if result.decode_time]
    tokens = sum(result.tokens - 1 for result in timed)
    return Totals(tokens, sum(result.decode_time or 0.0 for result in timed))


def inverse_latency(results: Sequence[RequestResult]) -> Totals:
    """Requests, over the sum of their latencies."""
    return Totals(len(results), sum(result.latency for result in results))


def busy_time(results: Iterable[RequestResult]) -> float:
    """The time during which any of these requests was in flight. Wall time would count failed ones too."""
    total = 0.0
    covered_to = 0.0
    for result in sorted(results, key=lambda result: result.started):
        end = max(covered_to, result.started + result.latency)
        total += end - max(covered_to, result.started)
        covered_to = end
    return total
