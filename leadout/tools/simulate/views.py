"""The report for people: a table, and a picture of the trace over time."""

import math
from collections.abc import Sequence
from itertools import cycle

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from rich import box
from rich.table import Column, Table

from leadout.tools.bench.page import COLOURS
from leadout.tools.simulate.report import WINDOWS, Report, window_seconds
from leadout.tools.simulate.trace import Request

_HEADINGS = "median s", "p95 s", "first token p95 s", "refused", "GPU-hours"


def table(report: Report) -> Table:
    columns = (Column(heading, justify="right") for heading in _HEADINGS)
    grid = Table("arm", *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in report.rows:
        times = (f"{each:.2f}" for each in (row.latency_median, row.latency_p95, row.first_token_p95))
        grid.add_row(row.arm, *times, str(row.refused), f"{row.gpu_hours:.2f}")
    return grid


def picture(report: Report, requests: Sequence[Request]) -> Figure:
    figure, width = Figure(figsize=(10, 8), layout="constrained"), window_seconds(requests)
    traffic, gpus, latency = figure.subplots(3, sharex=True, height_ratios=[1, 2, 2])
    arrivals, edges = np.histogram([each.time for each in requests], WINDOWS, (0, width * WINDOWS))
    traffic.stairs(arrivals / width, edges / 60, fill=True, color="#cccccc")
    for place, (row, colour) in enumerate(zip(report.rows, cycle(["black", *COLOURS[:-2]]))):
        style = {"color": colour, "linewidth": 1.2 if place else 3}
        moments = np.array(row.replicas)
        gpus.step(moments[:, 0] / 60, moments[:, -1], where="post", **style)
        times = [each or math.nan for each in row.latency_p95_by_window]
        label = f"{row.arm}: {row.gpu_hours:.2f} GPU-hours"
        latency.plot((edges[1:] - width / 2) / 60, times, marker=".", markersize=3, label=label, **style)
    traffic.set(ylabel="requests a second")
    gpus.set(ylabel="GPUs", ylim=0)
    gpus.yaxis.set_major_locator(MaxNLocator(integer=True))
    latency.set(ylabel="p95 latency, s", yscale="log", xlabel="minutes", xlim=(0, edges[-1] / 60))
    latency.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
    latency.yaxis.set_major_formatter("{x:g}")
    figure.suptitle(f"Simulated: {report.traffic}\nCosts: {report.costs}", fontsize=10, parse_math=False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure
