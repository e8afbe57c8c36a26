"""Turns what Serve reports of each deployment into the count to ask for. Time comes with the reports."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

from leadout.autoscale import counts
from leadout.autoscale.counts import NO_DRAFTERS, Demand, ReplicaAsk, ReplicaPool

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingConfig, AutoscalingContext


class TargetLoad(TypedDict):
    """What each Target reports. Serve averages it over `look_back_period_s`."""

    queue_depth: float
    drafting: float  # requests that want a drafter, whether or not there is one
    kv_pressure: NotRequired[float]  # the pages that running and waiting requests need, over those it has
    gpus: float  # whole cards that one more Target takes
    drafter_gpus: float  # and one more Drafter


class Advisor:
    """It remembers only the last minutes of demand, so a new one may take over at any time."""

    def __init__(self, max_gpus: float) -> None:
        self._max_gpus = max_gpus
        self._peaks: dict[str, _Peak] = defaultdict(_Peak)
        self._short_since: float | None = None

    def advise(self, contexts: Mapping[str, "AutoscalingContext"]) -> dict[str, ReplicaAsk]:
        asks = {
            name: self._by_own_load(context, "requests", context.total_num_requests)
            for name, context in contexts.items()
            if name not in ("Target", "Drafter")
        }
        target, drafter = contexts.get("Target"), contexts.get("Drafter")
        if target:
            asks["Target"], drafter_ask = self._together(target, drafter)
            if drafter:
                asks["Drafter"] = drafter_ask
        elif drafter:
            # Serve hides the load of a Target with `num_replicas`, and none could call back a last drafter.
            ask = self._by_own_load(drafter, "drafting", _total(drafter, "drafting"))
            asks["Drafter"] = ask._replace(replicas=max(ask.replicas, 1))
        return asks

    def proposal(self, context: "AutoscalingContext", ask: ReplicaAsk) -> float:
        """What to hand Serve, which goes on to apply the context's scaling factors and delays."""
        config, running = _config(context), context.current_num_replicas
        if ask.overdue:  # the context lasts one tick, so the deployment's own delays stay as they are
            delays = ["upscale_delay_s", "downscale_delay_s", "downscale_to_zero_delay_s"]
            context.config = config.model_copy(update=dict.fromkeys(delays, 0.0))
        factor = config.get_upscaling_factor()
        holding, may_overshoot = ask.replicas == context.target_num_replicas, factor > 1
        if 0 < running < ask.replicas and (holding or (may_overshoot and self._max_gpus < math.inf)):
            # Serve multiplies the distance from the running count and rounds up. This lands on the ask.
            return running + (ask.replicas - running - 0.5) / factor
        return ask.replicas

    def _together(
        self, target: "AutoscalingContext", drafter: "AutoscalingContext | None"
    ) -> tuple[ReplicaAsk, ReplicaAsk]:
        targets = self._pool(target, _target_demand(target), _each(target, "gpus"))
        drafters = NO_DRAFTERS
        if drafter:
            drafters = self._pool(drafter, _drafter_demand(target, drafter), _each(target, "drafter_gpus"))
        now = target.current_time or 0.0
        if counts.targets_due(targets, drafters, self._max_gpus).replicas <= targets.wanted:
            self._short_since = None
        elif self._short_since is None:
            self._short_since = now
        overdue = self._short_since is not None and now - self._short_since > _config(target).upscale_delay_s
        return counts.replica_counts(targets, drafters, self._max_gpus, overdue)

    def _by_own_load(self, context: "AutoscalingContext", name: str, requests: float | None) -> ReplicaAsk:
        if requests is None or not context.running_replicas:
            return self._pool(context, None).ask()
        return self._pool(context, counts.request_demand(name, requests, _capacity(context))).ask()

    def _pool(self, context: "AutoscalingContext", demand: Demand | None, gpus: float = 0.0) -> ReplicaPool:
        wanted = context.target_num_replicas
        peak = self._peaks[context.deployment_name].over(
            _config(context).downscale_delay_s / 2,
            context.current_time or 0.0,
            demand.replicas if demand else 0,
        )
        least, most = context.capacity_adjusted_min_replicas, context.capacity_adjusted_max_replicas
        return ReplicaPool(wanted, least, most, demand, peak, gpus)


class _Peak:
    def __init__(self) -> None:
        self._falling: deque[tuple[float, float]] = deque()  # (time, value), each above all that follow

    def over(self, seconds: float, now: float, value: float) -> float:
        """Adds a value, and returns the highest of the last `seconds`."""
        while self._falling and self._falling[-1][1] <= value:
            self._falling.pop()
        self._falling.append((now, value))
        while self._falling[0][0] < now - seconds:
            self._falling.popleft()
        return self._falling[0][1]


def _target_demand(target: "AutoscalingContext") -> Demand | None:
    queued = target.total_queued_requests or 0  # in a Router, for want of a target
    if queued and not target.running_replicas:
        return Demand(max(target.target_num_replicas, 1), "requests are waiting, and no target is running")
    if (depth := _total(target, "queue_depth")) is None:
        return None
    return counts.target_demand(depth + queued, _capacity(target), _total(target, "kv_pressure"))


def _drafter_demand(target: "AutoscalingContext", drafter: "AutoscalingContext") -> Demand | None:
    drafting, depth = _total(target, "drafting"), _total(target, "queue_depth")
    if drafting is None or depth is None:
        return None
    return counts.drafter_demand(drafting, _capacity(drafter), depth)


def _config(context: "AutoscalingContext") -> "AutoscalingConfig":
    assert context.config is not None
    return context.config


def _capacity(context: "AutoscalingContext") -> float:
    return _config(context).get_target_ongoing_requests()


def _reports(context: "AutoscalingContext", metric: str) -> dict[Any, float]:
    reports = (context.aggregated_metrics or {}).get(metric, {})
    return {replica: value for replica, value in reports.items() if math.isfinite(value)}


def _total(context: "AutoscalingContext", metric: str) -> float | None:
    """Unknown until every running replica has reported: silence is not calm."""
    reports = _reports(context, metric)
    if not reports or any(replica not in reports for replica in context.running_replicas):
        return None
    return sum(reports[replica] for replica in context.running_replicas)


def _each(context: "AutoscalingContext", metric: str) -> float:
    return round(max(_reports(context, metric).values(), default=0.0), 3)
