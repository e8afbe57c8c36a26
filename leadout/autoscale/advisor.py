"""Recommends a replica count for each deployment, from the metrics in Serve's autoscaling contexts.

Nothing here reads a clock. The time comes from the contexts, so the simulator can run the same code.
"""

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from leadout.autoscale import counts
from leadout.autoscale.capacity import ArrivalEstimator, BypassModel, LatencyGoals
from leadout.autoscale.counts import NO_DRAFTERS, Demand, GpuChoice, Recommendation, ReplicaPool
from leadout.autoscale.metrics import (
    config_of,
    mean_costs,
    metric_max,
    metric_mean,
    metric_sum,
    requests_per_replica,
    total_traffic,
)

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingContext

_DELAYS = ("upscale_delay_s", "downscale_delay_s", "downscale_to_zero_delay_s")


class Advisor:
    """Recommends replica counts that fit the load and stay within `max_gpus`.

    Its only state is each deployment's recent peak of demand, the recent traffic, and since when more targets
    have been wanted. All soon build up again, so nothing is saved for a restart of Serve's controller.
    """

    def __init__(self, max_gpus: float, goals: LatencyGoals) -> None:
        self._max_gpus = max_gpus
        self._goals = goals
        self._arrivals = ArrivalEstimator()
        self._peaks: dict[str, _SlidingMaximum] = defaultdict(_SlidingMaximum)
        self._upscale_wanted_since: float | None = None  # None while there are enough targets
        self._gpus_wanted = 0.0  # by the targets and the drafters, at the last advice

    def advise(self, contexts: Mapping[str, "AutoscalingContext"]) -> dict[str, Recommendation]:
        """Recommend a count for each deployment that autoscales, by its name."""
        recommendations = {}
        for name, context in contexts.items():
            if name not in ("Target", "Drafter", "Trainer"):
                recommendations[name] = self._by_own_load(context, "requests", _open_requests(context))

        target = contexts.get("Target")
        drafter = contexts.get("Drafter")
        if target is not None:
            for_targets, for_drafters = self._by_target_load(target, drafter)
            recommendations["Target"] = for_targets
            if drafter is not None:
                recommendations["Drafter"] = for_drafters
        elif drafter is not None:
            # Serve hides the load of a Target with `num_replicas`, so nothing could restart a last drafter.
            for_drafters = self._by_own_load(drafter, "drafting", metric_sum(drafter, "drafting"))
            recommendations["Drafter"] = for_drafters._replace(replicas=max(for_drafters.replicas, 1))
        if "Trainer" in contexts:
            recommendations["Trainer"] = self._for_trainer(contexts)
        return recommendations

    def count_to_request(self, context: "AutoscalingContext", replicas: int) -> float:
        """Return the count to request from Serve for a recommendation of `replicas`.

        Serve scales up to `ceil(running + upscaling_factor * (requested - running))`. That is cancelled here
        where it would do harm: when the count is to stay as it is while replicas start, and when the factor
        could take it past `max_gpus`.
        """
        running = context.current_num_replicas
        factor = config_of(context).get_upscaling_factor()
        is_holding = replicas == context.target_num_replicas
        could_exceed_max_gpus = factor > 1 and self._max_gpus < math.inf
        if 0 < running < replicas and (is_holding or could_exceed_max_gpus):
            # Aim half a replica low, so that Serve rounds up to `replicas` despite any floating-point error.
            return running + (replicas - running - 0.5) / factor
        return replicas

    def _for_trainer(self, contexts: Mapping[str, "AutoscalingContext"]) -> Recommendation:
        """Recommend a Trainer, unless the others want its GPU or have lately wanted it."""
        trainer = contexts["Trainer"]
        target = contexts.get("Target")
        if target is None:
            return Recommendation(trainer.capacity_adjusted_max_replicas, "the drafter learns")
        if not target.target_num_replicas:  # so that the last node can go
            return Recommendation(trainer.capacity_adjusted_min_replicas, "there is no target to learn from")
        gpus_of_others = self._peaks["GPUs"].add(
            value=self._gpus_wanted,
            now=target.current_time or 0.0,
            window_s=config_of(target).downscale_delay_s / 2,
        )
        pool = self._pool(trainer, None, metric_max(target, "trainer_gpus"))
        return counts.trainer_count(pool, gpus_of_others, self._max_gpus)

    def _by_target_load(
        self, target: "AutoscalingContext", drafter: "AutoscalingContext | None"
    ) -> tuple[Recommendation, Recommendation]:
        """Recommend counts of targets and of drafters, both from what the Targets report."""
        model = self._bypass_model(target)
        targets = self._pool(target, _target_demand(target, model, self._goals), metric_max(target, "gpus"))
        drafters = NO_DRAFTERS
        if drafter is not None:
            demand = _drafter_demand(target, drafter, model)
            drafters = self._pool(drafter, demand, metric_max(target, "drafter_gpus"))

        now = target.current_time or 0.0
        # New targets may need GPUs that drafters hold. Serve would wait one delay to stop the drafters and
        # another to start the targets, so both are skipped once more targets have been wanted for a whole
        # upscale delay.
        skip_delay = False
        if counts.targets_wanted(targets, drafters, self._max_gpus).replicas <= targets.desired:
            self._upscale_wanted_since = None
        elif self._upscale_wanted_since is None:
            self._upscale_wanted_since = now
        else:
            skip_delay = now - self._upscale_wanted_since > config_of(target).upscale_delay_s
        for_targets, for_drafters = counts.replica_counts(targets, drafters, self._max_gpus, skip_delay)
        self._gpus_wanted = targets.gpus_at(for_targets) + drafters.gpus_at(for_drafters)
        return for_targets, for_drafters

    def _bypass_model(self, target: "AutoscalingContext") -> BypassModel | None:
        """Add the Targets' reports to the recent traffic, and model a target under it, once it is known."""
        rates = total_traffic(target)
        costs = mean_costs(target)
        if rates is None or costs is None:
            return None
        arrivals = self._arrivals.update(rates, costs.step_s[1], now=target.current_time or 0.0)
        return BypassModel(costs, arrivals) if arrivals else None

    def _by_own_load(
        self, context: "AutoscalingContext", label: str, requests: float | None
    ) -> Recommendation:
        """Recommend a count from a deployment's own requests. It holds while those are not known."""
        demand = None
        if requests is not None and context.running_replicas:
            demand = counts.request_demand(label, requests, requests_per_replica(context))
        return self._pool(context, demand).recommend()

    def _pool(
        self, context: "AutoscalingContext", demand: Demand | None, gpus_per_replica: float = 0.0
    ) -> ReplicaPool:
        """Describe a deployment as a pool, and add its demand to its history."""
        recent_peak = self._peaks[context.deployment_name].add(
            value=demand.replicas if demand else 0,
            now=context.current_time or 0.0,
            window_s=config_of(context).downscale_delay_s / 2,
        )
        return ReplicaPool(
            desired=context.target_num_replicas,
            min_replicas=context.capacity_adjusted_min_replicas,
            max_replicas=context.capacity_adjusted_max_replicas,
            demand=demand,
            recent_peak=recent_peak,
            gpus_per_replica=gpus_per_replica,
        )


def remove_delays(context: "AutoscalingContext") -> None:
    """Set the delays in `context.config` to zero, so that Serve applies the next count at once.

    A context lasts one tick, so the deployment's own delays stay as they are.
    """
    context.config = config_of(context).model_copy(update=dict.fromkeys(_DELAYS, 0.0))


class _Sample(NamedTuple):
    time: float
    value: float


class _SlidingMaximum:
    """The highest value in a sliding window of time."""

    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque()  # each is higher than all that follow it

    def add(self, value: float, now: float, window_s: float) -> float:
        """Add a value, and return the highest of the last `window_s` seconds."""
        while self._samples and self._samples[-1].value <= value:
            self._samples.pop()
        self._samples.append(_Sample(now, value))
        while self._samples[0].time < now - window_s:
            self._samples.popleft()
        return self._samples[0].value


def _open_requests(router: "AutoscalingContext") -> float:
    """The requests that Serve has counted, and those that went round it by the relay."""
    return router.total_num_requests + (metric_sum(router, "relayed_requests") or 0.0)


def _target_demand(
    target: "AutoscalingContext", model: BypassModel | None, goals: LatencyGoals
) -> Demand | None:
    """The larger of the demands by what the Targets hold and by what arrives, or None if it is not known."""
    unassigned = target.total_queued_requests or 0  # waiting in a Router for a target
    if unassigned and not target.running_replicas:
        return Demand(max(target.target_num_replicas, 1), "requests are waiting, and no target is running")
    depth = metric_sum(target, "queue_depth")
    if depth is None:
        return None
    capacity = requests_per_replica(target)
    kv_pressure = metric_sum(target, "kv_pressure")
    by_queue = counts.target_demand(depth + unassigned, capacity, kv_pressure)
    if model is None:
        return by_queue
    kv_pressure_per_request = (kv_pressure or 0.0) / max(depth, 1.0)
    by_arrivals = counts.arrival_demand(model, capacity, kv_pressure_per_request, goals)
    return max(by_queue, by_arrivals, key=lambda demand: demand.replicas)


def _drafter_demand(
    target: "AutoscalingContext", drafter: "AutoscalingContext", model: BypassModel | None
) -> Demand | None:
    """The demand for drafters that are worth their GPUs, or None if it is not known."""
    drafting = metric_sum(target, "drafting")
    depth = metric_sum(target, "queue_depth")
    if drafting is None or depth is None:
        return None
    capacity = requests_per_replica(drafter)
    wanted = counts.drafter_demand(drafting, capacity, depth)

    target_gpus = metric_max(target, "gpus")
    drafter_gpus = metric_max(target, "drafter_gpus")
    saving = metric_mean(target, "drafter_saving")
    if model is None or saving is None or not target_gpus or not drafter_gpus:
        return wanted
    choice = GpuChoice(
        model,
        depth,
        num_targets=max(target.target_num_replicas, 1),
        max_targets=target.capacity_adjusted_max_replicas,
        targets_per_drafter=drafter_gpus / target_gpus,
        saving=saving,
    )
    fixed = counts.drafter_demand(metric_sum(target, "fixed_drafting") or 0.0, capacity, depth)
    return counts.worthwhile_drafter_demand(wanted, fixed, choice)
