"""Says in words what a simulation found: what the drafter bought, what it cost, and if the goals were met."""

from collections.abc import Sequence
from typing import NamedTuple

from leadout.autoscale.capacity import LatencyGoals
from leadout.tools.bench.servers import BYPASS
from leadout.tools.simulate.report import ArmResult

# A difference below this share would be printed as 0.0%.
_NEGLIGIBLE = 0.0005


class _Comparison(NamedTuple):
    """One figure of the configured system, beside that of the same system with no drafter."""

    name: str
    configured: float
    bypass: float

    @property
    def is_worse(self) -> bool:
        return self.configured > self.bypass * (1 + _NEGLIGIBLE)

    def describe(self, unit: str = "") -> str:
        change = f" ({self.configured / self.bypass - 1:+.1%})" if self.bypass else ""
        return f"{self.name} from {self.bypass:.3g} to {self.configured:.3g}{unit}{change}"


def write_verdict(rows: Sequence[ArmResult], goals: LatencyGoals) -> list[str]:
    """The sentences that end a report. The first row is the configured system's."""
    configured = rows[0]
    sentences = _describe_goals(configured, goals)
    bypass = next((row for row in rows[1:] if row.arm == BYPASS), None)
    if bypass is None:
        return [*sentences, "No verdict on drafting: that takes a drafter, and a run without --no-compare."]

    latencies = [
        _Comparison("the median", configured.latency_median, bypass.latency_median),
        _Comparison("the p95", configured.latency_p95, bypass.latency_p95),
        _Comparison("the first-token p95", configured.first_token_p95, bypass.first_token_p95),
    ]
    target_hours = _Comparison(
        "the targets' GPU-hours", configured.target_gpu_hours or 0.0, bypass.target_gpu_hours or 0.0
    )
    refused = _Comparison("refused requests", configured.refused, bypass.refused)

    cost = "With no GPU of its own"
    if configured.drafter_gpu_hours:
        cost = f"For {configured.drafter_gpu_hours:.2f} GPU-hours of drafters"
    sentences.append(f"{cost}, {configured.arm} takes:")
    sentences += [f"  {latency.describe(' s')}" for latency in latencies]
    sentences.append(f"  {target_hours.describe()}")

    worse = [figure.name for figure in (*latencies, target_hours, refused) if figure.is_worse]
    if worse:
        sentences.append(f"Verdict: {configured.arm} is WORSE than no drafter in {' and '.join(worse)}.")
    else:
        sentences.append(
            f"Verdict: {configured.arm} is no worse than no drafter in any of these, "
            f"for {configured.gpu_hours / bypass.gpu_hours:.2f} times the GPU-hours in all."
        )
    return sentences


def _describe_goals(row: ArmResult, goals: LatencyGoals) -> list[str]:
    """A sentence for each latency goal that is set."""
    means = {"ttft_goal_s": row.first_token_mean, "tpot_goal_s": row.later_token_mean}
    sentences = []
    for key, goal_s in goals._asdict().items():
        mean_s = means[key]
        if goal_s is None or mean_s is None:
            continue
        outcome = "met" if mean_s <= goal_s else "MISSED"
        sentences.append(f"{key} {goal_s:g} is {outcome}: the mean is {mean_s:.3g} s.")
    return sentences
