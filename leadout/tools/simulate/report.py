"""Runs the operator's system beside its alternatives. `Report` is the JSON report."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from pydantic import BaseModel

from leadout.autoscale.journal import Change
from leadout.tools.bench.servers import BYPASS, DEFAULT_SMALL_BLOCK
from leadout.tools.simulate.simulation import Moment, Simulation
from leadout.tools.simulate.system import System
from leadout.tools.simulate.trace import Request

FORMAT_VERSION = 1
WINDOWS = 60


class Row(BaseModel):
    arm: str
    latency_median: float
    latency_p95: float
    first_token_p95: float
    refused: int
    gpu_hours: float
    latency_p95_by_window: list[float | None]  # of the requests that arrived in each part of the trace
    replicas: list[Moment]
    changes: list[Change]


class Report(BaseModel):
    format_version: int = FORMAT_VERSION
    costs: str
    traffic: str
    rows: list[Row]


def compare(system: System, requests: Sequence[Request], block_sizes: Sequence[int]) -> Iterator[Row]:
    """The system, its policy on two constant pools, and other block sizes under its autoscaler."""
    largest = system.policy.largest_block
    yield (own := _row(system.policy.name if largest else "no drafter", system, requests))
    if any(pool.min_replicas < pool.max_replicas for pool in system.scaling.values()):
        least = {name: pool.min_replicas for name, pool in system.scaling.items()}
        peak = max((moment.targets, moment.drafters) for moment in own.replicas)
        for name, counts in ("peak", peak), ("minimum", (least["Target"] or 1, least.get("Drafter", 0))):
            yield _row(f"{own.arm}, fixed at {name}", system.with_replicas(*counts), requests)
    sizes = {0, *(block_sizes or [min(DEFAULT_SMALL_BLOCK, largest), largest])}
    for size in sorted(sizes) if largest else []:
        yield _row(f"block {size}" if size else BYPASS, system.with_block(size), requests)


def full_rate(system: System, typical: Request) -> float:
    """The requests a second that the most targets serve at their `target_ongoing_requests`."""
    pool = system.scaling["Target"]
    streams = min(max(round(pool.get_target_ongoing_requests()), 1), system.settings.max_num_seqs)
    run = Simulation(system.with_replicas(1, 1), [typical] * 4 * streams).run(streams)
    targets = min(pool.max_replicas, system.max_gpus / system.settings.tensor_parallel_size)
    return targets * len(run.latencies) / run.now


def window_seconds(requests: Sequence[Request]) -> float:
    return (requests[-1].time + 1) / WINDOWS


def _row(arm: str, system: System, requests: Sequence[Request]) -> Row:
    run = Simulation(system, requests).run()
    latencies, places = np.array(run.latencies), np.array(run.arrivals) // window_seconds(requests)
    windows = (latencies[places == place] for place in range(WINDOWS))
    return Row(
        arm=arm,
        latency_median=np.median(latencies),
        latency_p95=np.percentile(latencies, 95),
        first_token_p95=np.percentile(run.first_tokens, 95),
        refused=run.refused,
        gpu_hours=sum(now.gpus * (then.time - now.time) for now, then in pairwise(run.moments)) / 3600,
        latency_p95_by_window=[np.percentile(each, 95) if each.size else None for each in windows],
        replicas=run.moments,
        changes=run.controller.changes,
    )
