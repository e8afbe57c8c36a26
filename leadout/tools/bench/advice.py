"""What the figures mean for an operator: verdicts, a policy table and capacity."""

from collections import defaultdict
from statistics import geometric_mean

from pydantic import BaseModel

from leadout.tools.bench.figures import ResultRow
from leadout.tools.bench.loads import Load, Poisson, Streams, Swing

WORTHWHILE_SPEEDUP = 1.3


class Verdict(BaseModel):
    """The best that drafting did for a workload, and the loads at which it paid."""

    workload: str
    worth_running: bool
    speedup: float
    arm: str
    load: Load
    pays_at: list[Load]


class PolicyRow(BaseModel):
    """One row of the suggested `table` policy."""

    max_depth: int
    block_size: int


class Capacity(BaseModel):
    """The highest measured load that met the latency goal, if any did."""

    workload: str
    arm: str
    load: Load | None


def judge_workloads(rows: list[ResultRow], drafting_arms: set[str]) -> list[Verdict]:
    """A verdict for each workload in which a drafting arm could be compared with the baseline."""
    by_workload: dict[str, list[tuple[float, ResultRow]]] = defaultdict(list)
    for row in rows:
        if row.arm in drafting_arms and row.speedup:
            by_workload[row.workload].append((row.speedup.value, row))
    verdicts = []
    for workload, results in by_workload.items():
        best_speedup, best_row = max(results, key=lambda result: result[0])
        paying_loads = [row.load for speedup, row in results if speedup >= WORTHWHILE_SPEEDUP]
        verdict = Verdict(
            workload=workload,
            worth_running=bool(paying_loads),
            speedup=best_speedup,
            arm=best_row.arm,
            load=best_row.load,
            pays_at=list(dict.fromkeys(paying_loads)),
        )
        verdicts.append(verdict)
    return verdicts


def suggest_policy_table(rows: list[ResultRow]) -> list[PolicyRow] | None:
    """The fastest fixed block size at each stream count. Empty if bypass always won, None if none ran."""
    # By stream count and then by block size, with a speed-up for each workload.
    speedups: dict[int, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if row.block_size and row.speedup and row.speedup.value and isinstance(row.load, Streams):
            speedups[row.load.streams][row.block_size].append(row.speedup.value)
    if not speedups:
        return None
    table: list[PolicyRow] = []
    for streams, by_block_size in sorted(speedups.items()):
        means = {0: 1.0} | {size: geometric_mean(values) for size, values in by_block_size.items()}
        best_size = max(means, key=means.__getitem__)
        if table and table[-1].block_size == best_size:
            table.pop()  # the new row covers its depths too
        table.append(PolicyRow(max_depth=streams, block_size=best_size))
    if table[-1].block_size == 0:
        table.pop()  # beyond its last row a table bypasses anyway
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
