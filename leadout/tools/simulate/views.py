"""The report for people: a table, and a plot over time."""

import math
from collections.abc import Sequence
from itertools import cycle

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from rich import box
from rich.table import Column, Table

from leadout.tools.bench.page import COLOURS
from leadout.tools.simulate.report import NUM_WINDOWS, SimulationReport, window_seconds
from leadout.tools.simulate.trace import TraceRequest

_HEADINGS = ("median\ns", "p95\ns", "first token\np95 s", "refused", "GPU-\nhours", "of which\ndrafters")


def render_table(report: SimulationReport) -> Table:
    columns = [Column(heading, justify="right") for heading in _HEADINGS]
    table = Table(
        "arm", *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )
    for row in report.rows:
        times = [f"{seconds:.2f}" for seconds in (row.latency_median, row.latency_p95, row.first_token_p95)]
        gpu_hours = [f"{hours or 0:.2f}" for hours in (row.gpu_hours, row.drafter_gpu_hours)]
        table.add_row(row.arm, *times, str(row.refused), *gpu_hours)
    return table


def render_plot(report: SimulationReport, requests: Sequence[TraceRequest]) -> Figure:
    """Three panels over time: the request rate, and each arm's GPUs and p95 latency."""
    figure = Figure(figsize=(10, 8), layout="constrained")
    traffic_axes, gpu_axes, latency_axes = figure.subplots(3, sharex=True, height_ratios=[1, 2, 2])
    window = window_seconds(requests)
    arrival_times = [request.time for request in requests]
    arrivals, edges = np.histogram(arrival_times, NUM_WINDOWS, (0, window * NUM_WINDOWS))
    traffic_axes.stairs(arrivals / window, edges / 60, fill=True, color="#cccccc")

    window_centres = (edges[1:] - window / 2) / 60
    colours = cycle(["black", *COLOURS[:-2]])
    for row in report.rows:
        is_configured_system = row is report.rows[0]
        style = {"color": next(colours), "linewidth": 3 if is_configured_system else 1.2}
        minutes = [counts.time / 60 for counts in row.replicas]
        gpu_axes.step(minutes, [counts.gpus for counts in row.replicas], where="post", **style)
        latencies = [p95 or math.nan for p95 in row.latency_p95_by_window]
        label = f"{row.arm}: {row.gpu_hours:.2f} GPU-hours"
        latency_axes.plot(window_centres, latencies, marker=".", markersize=3, label=label, **style)

    traffic_axes.set(ylabel="requests a second")
    gpu_axes.set(ylabel="GPUs", ylim=0)
    gpu_axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    latency_axes.set(ylabel="p95 latency, s", yscale="log", xlabel="minutes", xlim=(0, edges[-1] / 60))
    latency_axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
    latency_axes.yaxis.set_major_formatter("{x:g}")
    figure.suptitle(f"Simulated: {report.traffic}\nCosts: {report.costs}", fontsize=10, parse_math=False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure
