"""What the figures mean for an operator: verdicts, a policy table and capacity."""

from collections import defaultdict
from statistics import geometric_mean

from pydantic import BaseModel

from leadout.tools.bench.figures import Row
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
    max_depth: int
    block_size: int


class Capacity(BaseModel):
    """The highest measured load that met the latency goal, if any did."""

    workload: str
    arm: str
    load: Load | None


def verdicts(rows: list[Row], drafting_arms: set[str]) -> list[Verdict]:
    workloads: dict[str, list[tuple[float, Row]]] = defaultdict(list)
    for row in rows:
        if row.arm in drafting_arms and row.speedup:
            workloads[row.workload].append((row.speedup.value, row))
    found = []
    for workload, results in workloads.items():
        speedup, best = max(results, key=lambda result: result[0])
        pays_at = list(dict.fromkeys(row.load for gain, row in results if gain >= WORTHWHILE_SPEEDUP))
        found.append(
            Verdict(
                workload=workload,
                worth_running=bool(pays_at),
                speedup=speedup,
                arm=best.arm,
                load=best.load,
                pays_at=pays_at,
            )
        )
    return found


def policy_table(rows: list[Row]) -> list[PolicyRow] | None:
    """The fastest fixed size at each stream count. Empty if bypass always won, None if untried."""
    gains: dict[int, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if row.block_size and row.speedup and row.speedup.value and isinstance(row.load, Streams):
            gains[row.load.streams][row.block_size].append(row.speedup.value)
    if not gains:
        return None
    table: list[PolicyRow] = []
    for depth, by_size in sorted(gains.items()):
        means = {0: 1.0} | {size: geometric_mean(values) for size, values in by_size.items()}
        best = max(means, key=means.__getitem__)
        if table and table[-1].block_size == best:
            table.pop()
        table.append(PolicyRow(max_depth=depth, block_size=best))
    # Beyond its last row a table bypasses anyway.
    return table if table[-1].block_size else table[:-1]


def capacities(rows: list[Row], goal: float) -> list[Capacity]:
    """Stream counts and arrival rates cannot be ranked together, so each gets its own answer."""
    sweeps: dict[tuple[str, str, type], list[tuple[float, Load]]] = {}
    for row in rows:
        if isinstance(row.load, Swing):
            continue
        met = sweeps.setdefault((row.workload, row.arm, type(row.load)), [])
        latency = row.latency_at_goal_percentile
        if latency and latency.value <= goal and not row.failed:
            met.append((row.load.rate if isinstance(row.load, Poisson) else row.load.streams, row.load))
    return [
        Capacity(workload=workload, arm=arm, load=max(met, key=lambda entry: entry[0])[1] if met else None)
        for (workload, arm, _), met in sweeps.items()
    ]
