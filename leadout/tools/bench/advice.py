"""What the figures mean for an operator: verdicts, a policy table and capacity."""

import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise
from statistics import geometric_mean
from typing import Literal

from pydantic import BaseModel

from leadout.tools.bench.figures import Ratio, ResultRow
from leadout.tools.bench.intervals import ERROR_RATE
from leadout.tools.bench.loads import Load, Poisson, Streams, Swing
from leadout.tools.bench.runner import WORTHWHILE_SPEEDUP

_TOLERATED_SPEEDUP = (
    0.97  # a suggested table must be shown to keep this much of the policy's speed everywhere
)


class CellVerdict(BaseModel):
    """Whether the server's own policy makes its drafter worth running, for one workload under one load."""

    workload: str
    load: Load
    outcome: Literal["worth running", "not worth running", "not enough data"]
    speedup: Ratio
    # About what it would take to settle. Both are None if it is settled, or too near the line ever to be.
    more_repeats: int | None = None
    more_seconds: float | None = None


class Verdict(BaseModel):
    """The best that the server's own policy did for a workload, and the loads where it was shown to pay."""

    workload: str
    worth_running: bool
    speedup: float
    arm: str
    load: Load
    pays_at: list[Load]
    unsettled_at: list[Load] = []


class Gain(BaseModel):
    """A cell in which a fixed block size, or bypass, was shown to be faster than the server's own policy."""

    workload: str
    load: Load
    arm: str
    speedup: Ratio  # over the policy


class PolicyRow(BaseModel):
    """One row of the suggested `table` policy."""

    max_depth: int
    block_size: int


class Capacity(BaseModel):
    """The highest measured load that met the latency goal, if any did."""

    workload: str
    arm: str
    load: Load | None


def judge_cells(policy_rows: list[ResultRow], seconds: Mapping[tuple[str, Load], float]) -> list[CellVerdict]:
    """A verdict for each cell in which the policy could be compared with bypass.

    `seconds` is the time that each cell has taken, by its workload and load.
    """
    verdicts = []
    for row in policy_rows:
        if row.speedup is None:
            continue
        verdict = CellVerdict(
            workload=row.workload, load=row.load, outcome="not enough data", speedup=row.speedup
        )
        estimate = row.speedup.estimate
        error_rate = row.speedup.error_rate or ERROR_RATE
        side = estimate.side_of(WORTHWHILE_SPEEDUP, error_rate)
        if side > 0:
            verdict.outcome = "worth running"
        elif side < 0:
            verdict.outcome = "not worth running"
        else:
            pairs_needed = estimate.pairs_needed(WORTHWHILE_SPEEDUP, error_rate)
            if pairs_needed is not None:
                verdict.more_repeats = math.ceil(
                    row.repeats * (pairs_needed - estimate.pairs) / estimate.pairs
                )
                verdict.more_seconds = verdict.more_repeats * seconds[row.workload, row.load] / row.repeats
        verdicts.append(verdict)
    return verdicts


def judge_workloads(cell_verdicts: list[CellVerdict], policy_arm: str) -> list[Verdict]:
    """Sum up the cells' verdicts for each workload."""
    by_workload: dict[str, list[CellVerdict]] = defaultdict(list)
    for cell in cell_verdicts:
        by_workload[cell.workload].append(cell)
    verdicts = []
    for workload, cells in by_workload.items():
        paying = [cell for cell in cells if cell.outcome == "worth running"]
        best = max(paying or cells, key=lambda cell: cell.speedup.value)
        verdict = Verdict(
            workload=workload,
            worth_running=bool(paying),
            speedup=best.speedup.value,
            arm=policy_arm,
            load=best.load,
            pays_at=[cell.load for cell in paying],
            unsettled_at=[cell.load for cell in cells if cell.outcome == "not enough data"],
        )
        verdicts.append(verdict)
    return verdicts


def find_gains(rows: list[ResultRow], policy_arm: str) -> list[Gain]:
    """In each cell, the fastest fixed block size that is shown to beat the policy, if there is one."""
    rivals = [row for row in rows if row.block_size is not None and policy_arm in row.speedup_over]
    gains: dict[tuple[str, Load], Gain] = {}
    for row in sorted(rivals, key=lambda row: row.speedup_over[policy_arm].value):
        speedup = row.speedup_over[policy_arm]
        # Among many comparisons some win by luck, so they share the error rate.
        error_rate = (speedup.error_rate or ERROR_RATE) / len(rivals)
        if speedup.estimate.side_of(1.0, error_rate) > 0:
            gain = Gain(workload=row.workload, load=row.load, arm=row.arm, speedup=speedup)
            gains[row.workload, row.load] = gain
    return list(gains.values())


def suggest_policy_table(rows: list[ResultRow], gains: list[Gain], policy_arm: str) -> list[PolicyRow] | None:
    """A table that is shown to beat the policy, or None. An empty one means bypass at every load.

    A table replaces the policy at every queue depth. So the stream counts must leave no gap, from 1 up to one
    where bypass is best, and the table must gain at one of them and lose at none.
    """
    # By stream count and then by block size, with a row for each workload.
    measured: dict[int, dict[int, list[ResultRow]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if row.block_size is not None and policy_arm in row.speedup_over and isinstance(row.load, Streams):
            measured[row.load.streams][row.block_size].append(row)
    stream_counts = sorted(measured)
    if len(stream_counts) < 2 or stream_counts[0] != 1:
        return None
    if any(higher > 2 * lower for lower, higher in pairwise(stream_counts)):
        return None

    table: list[PolicyRow] = []
    chosen_rows = []
    for streams in stream_counts:
        means = {
            size: geometric_mean(row.speedup_over[policy_arm].value for row in size_rows)
            for size, size_rows in measured[streams].items()
        }
        best_size = max(means, key=means.__getitem__)
        chosen_rows += measured[streams][best_size]
        if table and table[-1].block_size == best_size:
            table.pop()  # the new row covers its depths too
        table.append(PolicyRow(max_depth=streams, block_size=best_size))
    if table.pop().block_size != 0:  # beyond its last row a table bypasses
        return None

    gaining = {(gain.workload, gain.load, gain.arm) for gain in gains}
    if not any((row.workload, row.load, row.arm) in gaining for row in chosen_rows):
        return None
    for row in chosen_rows:
        speedup = row.speedup_over[policy_arm]
        if speedup.estimate.side_of(_TOLERATED_SPEEDUP, speedup.error_rate or ERROR_RATE) <= 0:
            return None
    return table


def find_capacities(rows: list[ResultRow], latency_goal: float) -> list[Capacity]:
    """The capacity for each workload and arm, once in streams and once as an arrival rate."""
    passing_loads: dict[tuple[str, str, type], list[Streams | Poisson]] = {}
    for row in rows:
        if isinstance(row.load, Swing):
            continue
        loads = passing_loads.setdefault((row.workload, row.arm, type(row.load)), [])
        latency = row.latency_at_goal_percentile
        if latency and latency.value <= latency_goal and not row.failed:
            loads.append(row.load)
    return [
        Capacity(workload=workload, arm=arm, load=max(loads, key=_intensity, default=None))
        for (workload, arm, _), loads in passing_loads.items()
    ]


def _intensity(load: Streams | Poisson) -> float:
    return load.rate if isinstance(load, Poisson) else load.streams
