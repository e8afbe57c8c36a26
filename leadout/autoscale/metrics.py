"""Reads a deployment's settings and its replicas' reports out of Serve's autoscaling context."""

import math
from typing import TYPE_CHECKING, Any

from leadout.autoscale.load import STEP_METRIC_PREFIX, BypassCosts, TrafficRates

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingConfig, AutoscalingContext


def config_of(context: "AutoscalingContext") -> "AutoscalingConfig":
    assert context.config is not None
    return context.config


def requests_per_replica(context: "AutoscalingContext") -> float:
    """The number of requests that one replica is meant to have."""
    return config_of(context).get_target_ongoing_requests()


def metric_sum(context: "AutoscalingContext", metric: str) -> float | None:
    """Sum a metric over the running replicas. It is None until all report: a silent one may be busy."""
    reports = _by_replica(context, metric)
    if not reports or any(replica not in reports for replica in context.running_replicas):
        return None
    return sum(reports[replica] for replica in context.running_replicas)


def metric_mean(context: "AutoscalingContext", metric: str) -> float | None:
    """Average a metric over the replicas that report it, or return None if none does."""
    reports = _by_replica(context, metric)
    return sum(reports.values()) / len(reports) if reports else None


def metric_max(context: "AutoscalingContext", metric: str) -> float:
    """The highest report of a constant metric, without the rounding error of Serve's averaging."""
    return round(max(_by_replica(context, metric).values(), default=0.0), 3)


def total_traffic(target: "AutoscalingContext") -> TrafficRates | None:
    """The traffic of all running Targets together, or None until all report it."""
    rates = []
    for metric in TrafficRates._fields:
        rate = metric_sum(target, metric)
        if rate is None:
            return None
        rates.append(rate)
    return TrafficRates(*rates)


def mean_costs(target: "AutoscalingContext") -> BypassCosts | None:
    """The costs of an average Target, or None if none has reported them."""
    step_s = {}
    for metric in target.aggregated_metrics or {}:
        seconds = metric_mean(target, metric) if metric.startswith(STEP_METRIC_PREFIX) else None
        if seconds:
            step_s[int(metric.removeprefix(STEP_METRIC_PREFIX))] = seconds
    prefill_s = metric_mean(target, "prefill_s")
    token_budget = metric_max(target, "token_budget")
    if 1 not in step_s or prefill_s is None or not token_budget:
        return None
    return BypassCosts(dict(sorted(step_s.items())), prefill_s, token_budget)


def _by_replica(context: "AutoscalingContext", metric: str) -> dict[Any, float]:
    reports = (context.aggregated_metrics or {}).get(metric, {})
    return {replica: value for replica, value in reports.items() if math.isfinite(value)}
