"""Measures what limits a step on this GPU: memory bandwidth, a node of a graph, and a wait by the host."""

import statistics
import time

import torch

from leadout.engine.selftest.device import Device
from leadout.engine.selftest.item import Finding

_WAITS_PER_REPEAT = 20


def measure_bandwidth(device: Device) -> Finding:
    """Measure reading and copying. The data is random, since a GPU may move zeros faster."""
    num_bytes = device.sizes.probe_bytes
    source, destination = device.gpu.empty(2, num_bytes // torch.float32.itemsize).uniform_()
    reading = num_bytes / device.seconds(source.sum)
    copying = 2 * num_bytes / device.seconds(lambda: destination.copy_(source))
    return Finding(
        f"it reads {reading / 1e9:,.0f} GB/s, and copies {copying / 1e9:,.0f} GB/s counting both ways",
        {"bytes_per_s": max(reading, copying), "reading": reading, "copying": copying},
    )


def measure_graph_node(device: Device) -> Finding:
    """Measure what a launch costs inside a graph, by a chain of kernels that each write one number."""
    number = device.gpu.empty(1).zero_()
    num_nodes = device.sizes.graph_nodes

    def chain() -> None:
        for _ in range(num_nodes):
            number.add_(1)

    seconds = device.seconds(chain) / num_nodes
    return Finding(f"a node that does nothing takes {seconds * 1e6:.2f} us", {"seconds": seconds})


def measure_wait(device: Device) -> Finding:
    """Measure what it costs the host to fetch a number from an idle device, as a step's wait does."""
    stream = device.new_stream()
    number = stream.zeros(1)
    times = []
    for _ in range(_WAITS_PER_REPEAT * device.sizes.repeats):
        started_at = time.perf_counter()
        stream.download(lambda: [number])()
        times.append(time.perf_counter() - started_at)
    seconds = statistics.median(times)
    return Finding(f"a download and the wait for it take {seconds * 1e6:.1f} us", {"seconds": seconds})
