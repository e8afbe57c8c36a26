"""Turns measurements into one row of figures for each cell and arm."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, zip_longest
from statistics import fmean

import numpy as np
from pydantic import BaseModel

from leadout.tools.bench.client import Reply
from leadout.tools.bench.loads import Load, Streams
from leadout.tools.bench.prediction import per_token_acceptance, predicted_speedup
from leadout.tools.bench.runner import Cell, Measurement, Run

# The successful replies of each repeat. Their clocks are not comparable from one repeat to the next.
Repeats = Sequence[Sequence[Reply]]
Metric = Callable[[Repeats], float | None]


class Figure(BaseModel):
    """The value over all repeats together, and the lowest and highest of any one."""

    value: float
    low: float
    high: float


class Row(BaseModel):
    workload: str
    load: Load
    arm: str
    block_size: int | None
    repeats: int
    succeeded: int
    failed: int
    errors: dict[str, int]
    tokens_per_second: Figure | None
    decode_tokens_per_second: Figure | None
    latency_mean: Figure | None
    latency_median: Figure | None
    latency_p95: Figure | None
    latency_at_goal_percentile: Figure | None
    first_token_median: Figure | None
    tokens_per_step: Figure | None
    acceptance: Figure | None
    acceptance_by_position: list[Figure | None]
    speedup: Figure | None
    decode_speedup: Figure | None
    predicted_decode_speedup: float | None
    speedup_over: dict[str, Figure]


def busy_time(replies: Iterable[Reply]) -> float:
    """Time with any of these in flight. Wall time would also count the failed requests."""
    total = covered_to = 0.0
    for reply in sorted(replies, key=lambda reply: reply.started):
        end = max(covered_to, reply.started + reply.latency)
        total += end - max(covered_to, reply.started)
        covered_to = end
    return total


def tokens_per_second(repeats: Repeats) -> float | None:
    return _ratio(sum(reply.tokens for reply in chain(*repeats)), sum(map(busy_time, repeats)))


def decode_tokens_per_second(repeats: Repeats) -> float | None:
    timed = [(reply.tokens - 1, reply.decode_time) for reply in chain(*repeats) if reply.decode_time]
    return _ratio(sum(tokens for tokens, _ in timed), sum(seconds for _, seconds in timed))


def latency_mean(repeats: Repeats) -> float | None:
    latencies = [reply.latency for reply in chain(*repeats)]
    return fmean(latencies) if latencies else None


def latency_percentile(percent: float, repeats: Repeats) -> float | None:
    return _percentile([reply.latency for reply in chain(*repeats)], percent)


def first_token_median(repeats: Repeats) -> float | None:
    return _percentile([reply.first_token for reply in chain(*repeats) if reply.first_token], 50)


def tokens_per_step(repeats: Repeats) -> float | None:
    # The first token comes from prefill, which is not a step.
    counted = [(r.tokens - 1, r.speculation.steps) for r in chain(*repeats) if r.speculation and r.tokens]
    return _ratio(sum(tokens for tokens, _ in counted), sum(steps for _, steps in counted))


def acceptance(repeats: Repeats) -> float | None:
    return per_token_acceptance(*_counts_by_position(repeats))


def acceptance_at(position: int, repeats: Repeats) -> float | None:
    drafted, accepted = (sum(counts[position : position + 1]) for counts in _counts_by_position(repeats))
    return _ratio(accepted, drafted)


def summarise(run: Run) -> list[Row]:
    cells: dict[Cell, dict[str, list[Measurement]]] = defaultdict(lambda: defaultdict(list))
    for measurement in run.measurements:
        if measurement.replies:
            cells[measurement.cell][measurement.arm.name].append(measurement)
    return [_row(run, arms[name], arms) for arms in cells.values() for name in arms]


def _row(run: Run, own: list[Measurement], arms: dict[str, list[Measurement]]) -> Row:
    cell, arm = own[0].cell, own[0].arm
    # A measurement cut short holds only its quickest replies, so it counts only for want of another.
    counted = [measurement for measurement in own if measurement.complete] or own
    repeats = [list(measurement.succeeded.values()) for measurement in counted]
    errors = Counter(reply.error for m in own for reply in m.replies.values() if reply.error)
    baseline = arms.get(run.arms[0].name, [])
    speedups = {name: _speedup(cell.load, own, other) for name, other in arms.items()}
    accepted = _figure(acceptance, repeats)
    predicted = None
    if accepted and arm.block_size and arm.server.costs and isinstance(cell.load, Streams):
        predicted = predicted_speedup(arm.server.costs, accepted.value, arm.block_size, cell.load.streams)
    positions = range(len(_counts_by_position(repeats)[0]))
    return Row(
        workload=cell.name,
        load=cell.load,
        arm=arm.name,
        block_size=arm.block_size,
        repeats=len(repeats),
        succeeded=sum(map(len, repeats)),
        failed=errors.total(),
        errors=errors,
        tokens_per_second=_figure(tokens_per_second, repeats),
        decode_tokens_per_second=_figure(decode_tokens_per_second, repeats),
        latency_mean=_figure(latency_mean, repeats),
        latency_median=_figure(partial(latency_percentile, 50), repeats),
        latency_p95=_figure(partial(latency_percentile, 95), repeats),
        latency_at_goal_percentile=_figure(
            partial(latency_percentile, run.settings.latency_percentile), repeats
        ),
        first_token_median=_figure(first_token_median, repeats),
        tokens_per_step=_figure(tokens_per_step, repeats),
        acceptance=accepted,
        acceptance_by_position=[_figure(partial(acceptance_at, i), repeats) for i in positions],
        speedup=speedups.get(run.arms[0].name),
        decode_speedup=_paired_ratio(decode_tokens_per_second, own, baseline),
        predicted_decode_speedup=predicted,
        speedup_over={name: figure for name, figure in speedups.items() if figure and name != arm.name},
    )


def _speedup(load: Load, own: list[Measurement], other: list[Measurement]) -> Figure | None:
    """Steady streams are judged on throughput. Any other load is judged on how long people wait."""
    if isinstance(load, Streams):
        return _paired_ratio(tokens_per_second, own, other)
    return _paired_ratio(latency_mean, other, own)


def _paired_ratio(metric: Metric, above: list[Measurement], below: list[Measurement]) -> Figure | None:
    """Only over the repeats in which both arms served the very same requests."""
    pairs = [
        (list(top.succeeded.values()), list(bottom.succeeded.values()))
        for top, bottom in zip(above, below, strict=False)
        if top.complete and bottom.complete and top.succeeded.keys() == bottom.succeeded.keys()
    ]
    pooled = _ratio(metric([top for top, _ in pairs]), metric([bottom for _, bottom in pairs]))
    return _with_spread(pooled, (_ratio(metric([top]), metric([bottom])) for top, bottom in pairs))


def _figure(metric: Metric, repeats: Repeats) -> Figure | None:
    return _with_spread(metric(repeats), (metric([replies]) for replies in repeats))


def _with_spread(pooled: float | None, each: Iterable[float | None]) -> Figure | None:
    if pooled is None:
        return None
    values = [pooled, *(value for value in each if value is not None)]
    return Figure(value=pooled, low=min(values), high=max(values))


def _counts_by_position(repeats: Repeats) -> tuple[list[int], list[int]]:
    reports = [reply.speculation for reply in chain(*repeats) if reply.speculation]
    drafted = zip_longest(*(report.drafted_per_position for report in reports), fillvalue=0)
    accepted = zip_longest(*(report.accepted_per_position for report in reports), fillvalue=0)
    return list(map(sum, drafted)), list(map(sum, accepted))


def _percentile(values: list[float], percent: float) -> float | None:
    return float(np.percentile(values, percent)) if values else None


def _ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above is not None and below else None
