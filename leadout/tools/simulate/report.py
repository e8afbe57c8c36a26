"""Simulates the operator's system beside its alternatives. These models are the JSON report's format."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from pydantic import BaseModel

from leadout.autoscale.journal import Change
from leadout.tools.bench.servers import BYPASS, DEFAULT_SMALL_BLOCK
from leadout.tools.simulate.simulation import ReplicaCounts, Simulation
from leadout.tools.simulate.system import System
from leadout.tools.simulate.trace import TraceRequest

FORMAT_VERSION = 1
NUM_WINDOWS = 60  # equal parts of the trace's duration


class ArmResult(BaseModel):
    """What one system did with the trace. Times are in seconds."""

    arm: str
    latency_median: float
    latency_p95: float
    first_token_p95: float
    refused: int
    gpu_hours: float
    latency_p95_by_window: list[float | None]  # of the requests that arrived in each window
    replicas: list[ReplicaCounts]
    changes: list[Change]
    # These are None in a report from release 0.1.0.
    target_gpu_hours: float | None = None
    drafter_gpu_hours: float | None = None
    first_token_mean: float | None = None
    later_token_mean: float | None = None  # the time for each token after a reply's first


class SimulationReport(BaseModel):
    format_version: int = FORMAT_VERSION
    costs: str  # the profile's source
    traffic: str
    rows: list[ArmResult]
    verdict: list[str] = []  # its sentences


def simulate_arms(
    system: System, requests: Sequence[TraceRequest], block_sizes: Sequence[int]
) -> Iterator[ArmResult]:
    """Simulate the system as configured, then on two constant pools, then with fixed block sizes."""
    max_block_size = system.policy.largest_block
    name = system.policy.name if max_block_size else "no drafter"
    configured = _simulate_arm(name, system, requests)
    yield configured

    if any(config.min_replicas < config.max_replicas for config in system.scaling.values()):
        peak = max((counts.targets, counts.drafters) for counts in configured.replicas)
        yield _simulate_arm(f"{name}, fixed at peak", system.with_replicas(*peak), requests)
        minimum = {deployment: config.min_replicas for deployment, config in system.scaling.items()}
        smallest = system.with_replicas(max(minimum["Target"], 1), minimum.get("Drafter", 0))
        yield _simulate_arm(f"{name}, fixed at minimum", smallest, requests)

    if max_block_size:
        yield _simulate_arm(BYPASS, system.with_block_size(0), requests)
        block_sizes = block_sizes or [min(DEFAULT_SMALL_BLOCK, max_block_size), max_block_size]
        for block_size in sorted(set(block_sizes) - {0}):
            yield _simulate_arm(f"block {block_size}", system.with_block_size(block_size), requests)


def max_request_rate(system: System, typical: TraceRequest) -> float:
    """The requests a second that the largest pool of targets serves at its `target_ongoing_requests`."""
    config = system.scaling["Target"]
    streams = min(max(round(config.get_target_ongoing_requests()), 1), system.settings.max_num_seqs)
    one_target = Simulation(system.with_replicas(1, 1), [typical] * 4 * streams).run(streams)
    max_targets = min(config.max_replicas, system.max_gpus / system.settings.tensor_parallel_size)
    return max_targets * len(one_target.latencies) / one_target.now


def window_seconds(requests: Sequence[TraceRequest]) -> float:
    return (requests[-1].time + 1) / NUM_WINDOWS


def _simulate_arm(arm: str, system: System, requests: Sequence[TraceRequest]) -> ArmResult:
    """Simulate one system on the trace, and summarize its latencies and GPU use under the name `arm`."""
    simulation = Simulation(system, requests).run()
    latencies = np.array(simulation.latencies)
    window_of_request = np.array(simulation.arrival_times) // window_seconds(requests)
    windows = [latencies[window_of_request == index] for index in range(NUM_WINDOWS)]
    history = simulation.replica_history
    gpu_hours = 0.0
    drafter_gpu_hours = 0.0
    for counts, later in pairwise(history):
        hours = (later.time - counts.time) / 3600
        gpu_hours += counts.gpus * hours
        drafter_gpu_hours += counts.drafters * system.drafter_gpus * hours
    decoding_s = sum(simulation.latencies) - sum(simulation.first_token_latencies)
    num_later_tokens = sum(simulation.reply_lengths) - len(latencies)
    return ArmResult(
        arm=arm,
        latency_median=np.median(latencies),
        latency_p95=np.percentile(latencies, 95),
        first_token_p95=np.percentile(simulation.first_token_latencies, 95),
        refused=simulation.num_refused,
        gpu_hours=gpu_hours,
        latency_p95_by_window=[np.percentile(window, 95) if window.size else None for window in windows],
        replicas=history,
        changes=simulation.controller.changes,
        target_gpu_hours=gpu_hours - drafter_gpu_hours,
        drafter_gpu_hours=drafter_gpu_hours,
        first_token_mean=sum(simulation.first_token_latencies) / len(latencies),
        later_token_mean=decoding_s / max(num_later_tokens, 1),
    )
