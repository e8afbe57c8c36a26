"""Profiles the reference pair's steps: each kernel's time, and the gaps in which the GPU is idle."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.profiler import profile

from leadout.engine.selftest.device import Device
from leadout.engine.selftest.item import Finding
from leadout.engine.selftest.models import load_engine
from leadout.engine.selftest.speed import warm_up
from leadout.engine.selftest.traffic import Traffic, make_request, scripted_acceptance

_MAX_NAME_LENGTH = 80  # torch's kernels have their template arguments in their names
_NUM_GAPS_LISTED = 10


class Span(NamedTuple):
    """One kernel or copy on the device."""

    start_s: float
    end_s: float
    name: str


def measure_kernels(device: Device) -> Finding:
    """Profile one sampled stream's plain steps, and then its steps that draft."""
    sizes = device.sizes
    engine, _ = load_engine(device, sizes.pair, **sizes.settings)
    warm_up(device, engine)
    request = make_request(engine, 0, sizes.prompt_length, sizes.reply_length, sampled=True)
    plain = Traffic(engine, [request])
    figures = {"plain": _profile(device, plain)}
    with scripted_acceptance(engine, [request], plain.replies, sizes.tokens_per_step):
        figures["drafting"] = _profile(device, Traffic(engine, [request], sizes.pair.block_size))
    findings = [
        f"a {kind} step is busy for {step['busy_s'] * 1e3:.2f} ms and idle for {step['idle_s'] * 1e3:.2f}"
        for kind, step in figures.items()
    ]
    return Finding("; ".join(findings), figures)


def summarize(spans: Sequence[Span], num_steps: int) -> dict[str, Any]:
    """Return one step's time in each kernel, and its idle time between each pair of kernels."""
    if not spans:
        raise AssertionError("the profiler saw nothing run on the device")
    seconds: dict[str, float] = defaultdict(float)
    launches: Counter[str] = Counter()
    gaps: dict[tuple[str, str], float] = defaultdict(float)
    ordered = sorted(spans)
    latest = ordered[0]  # of those so far, the one that ends last
    for span in ordered:
        seconds[span.name] += span.end_s - span.start_s
        launches[span.name] += 1
        if span.start_s > latest.end_s:
            gaps[latest.name, span.name] += span.start_s - latest.end_s
        if span.end_s > latest.end_s:
            latest = span

    idle_s = sum(gaps.values())
    longest_gaps = sorted(gaps, key=gaps.__getitem__, reverse=True)[:_NUM_GAPS_LISTED]
    return {
        "busy_s": (latest.end_s - ordered[0].start_s - idle_s) / num_steps,
        "idle_s": idle_s / num_steps,
        "kernels": [
            {"name": name, "launches": launches[name] / num_steps, "seconds": seconds[name] / num_steps}
            for name in sorted(seconds, key=seconds.__getitem__, reverse=True)
        ],
        "gaps": [
            {"after": after, "before": before, "seconds": gaps[after, before] / num_steps}
            for after, before in longest_gaps
        ],
    }


def _profile(device: Device, traffic: Traffic) -> dict[str, Any]:
    traffic.prefill()
    with profile(activities=[device.profiler_activity], acc_events=True) as profiler:
        # The reply goes on afterwards, so each of these steps launches one, and leaving waits for the last.
        interval = traffic.decode(device.sizes.profiled_steps)
    traffic.finish()
    spans = [
        Span(event.time_range.start / 1e6, event.time_range.end / 1e6, event.name[:_MAX_NAME_LENGTH])
        for event in profiler.events()
        if event.device_type.name == device.profiler_activity.name
    ]
    return summarize(spans, interval.steps)
