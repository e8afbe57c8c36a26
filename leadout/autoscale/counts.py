"""How many targets and drafters a load calls for, and why."""

import math
from typing import NamedTuple

from leadout.autoscale.capacity import BypassModel, DepthLimit, LatencyGoals

# Replies grow while a new target starts, so one is called for before the pages run out.
_MAX_KV_PRESSURE = 0.8
# A pool that shrank to a perfect fit would grow again with the next request.
_MAX_LOAD_AFTER_SHRINKING = 0.9
# Less drafting than this fraction of one request, or of the whole load if that is smaller, needs no drafter.
_MIN_DRAFTING = 0.1


class Demand(NamedTuple):
    """The fractional number of replicas that a load would fill."""

    replicas: float
    reason: str


class Recommendation(NamedTuple):
    """The replica count to request from Serve."""

    replicas: int
    reason: str
    skip_delay: bool = False  # it has waited out a delay already, so Serve must add none


class ReplicaPool(NamedTuple):
    """One deployment's present count, bounds and demand."""

    desired: int  # the count that Serve is working toward, replicas still starting included
    min_replicas: int
    max_replicas: int
    demand: Demand | None  # None if it is not known
    recent_peak: float = 0.0  # the highest demand lately, in replicas
    gpus_per_replica: float = 0.0

    def recommend(self, *ceilings: Recommendation) -> Recommendation:
        """Return the count that demand calls for, cut to the `ceilings`. The pool's bounds outrank both."""
        needed = self._needed()
        upper = Recommendation(self.max_replicas, f"{needed.reason}; max_replicas is {self.max_replicas}")
        lowest = min(needed, upper, *ceilings, key=lambda candidate: candidate.replicas)
        if lowest.replicas < self.min_replicas:
            return Recommendation(self.min_replicas, f"{needed.reason}; min_replicas is {self.min_replicas}")
        return lowest

    def replicas_that_fit(self, gpus: float) -> int:
        """How many replicas fit on that many GPUs, up to `max_replicas`."""
        if not self.gpus_per_replica:
            return self.max_replicas
        return int(min(gpus / self.gpus_per_replica, self.max_replicas))

    def gpus_at(self, recommendation: Recommendation) -> float:
        """The most GPUs that the pool takes, from now until it has reached a recommended count."""
        return max(recommendation.replicas, self.desired) * self.gpus_per_replica

    def _needed(self) -> Recommendation:
        """The count that demand calls for, with hysteresis and before any bound."""
        if self.demand is None:
            return Recommendation(self.desired, "its load is not known")
        replicas, reason = self.demand
        can_shrink = math.ceil(replicas / _MAX_LOAD_AFTER_SHRINKING) < self.desired
        if not can_shrink:
            return Recommendation(max(math.ceil(replicas), self.desired), reason)
        # Serve applies whatever is requested as its delay ends, which may be during a lull.
        for_peak = math.ceil(max(replicas, self.recent_peak) / _MAX_LOAD_AFTER_SHRINKING)
        return Recommendation(min(for_peak, self.desired - 1), reason)


NO_DRAFTERS = ReplicaPool(desired=0, min_replicas=0, max_replicas=0, demand=None)


def request_demand(label: str, requests: float, capacity: float) -> Demand:
    """The demand of a number of requests, at `capacity` for each replica."""
    return Demand(requests / capacity, f"{label} {requests:.1f}, at {capacity:g} a replica")


def target_demand(depth: float, capacity: float, kv_pressure: float | None) -> Demand:
    """The demand for targets, by queue depth or by KV pressure. Both are sums over the targets."""
    by_depth = request_demand("queue depth", depth, capacity)
    if kv_pressure is None:
        return by_depth
    by_pressure = kv_pressure / _MAX_KV_PRESSURE
    if by_pressure <= by_depth.replicas:
        return by_depth
    return Demand(by_pressure, f"KV pressure {kv_pressure:.2f}, at {_MAX_KV_PRESSURE:g} a replica")


def arrival_demand(
    model: BypassModel, capacity: float, kv_pressure_per_request: float, goals: LatencyGoals
) -> Demand:
    """The demand for targets by the work that arrives: how many it would fill if none of them speculated.

    A target is full at a queue depth of `capacity`, at its limit on KV pressure, or at a latency goal.
    """
    limit = DepthLimit(capacity, f"at queue depth {capacity:g}")
    if capacity * kv_pressure_per_request > _MAX_KV_PRESSURE:
        limit = DepthLimit(_MAX_KV_PRESSURE / kv_pressure_per_request, f"at KV pressure {_MAX_KV_PRESSURE:g}")
    limit = model.depth_limit(limit, goals)
    arriving = model.arrivals.arrival_rate
    served = model.request_rate(limit.depth)
    reason = f"{arriving:.3g} requests a second, and in bypass a replica serves {served:.3g} {limit.reason}"
    return Demand(arriving / served, reason)


def drafter_demand(drafting: float, capacity: float, depth: float) -> Demand:
    """The demand for drafters, when `drafting` of `depth` requests want one."""
    if drafting > _MIN_DRAFTING * min(depth, 1):
        return request_demand("drafting", drafting, capacity)
    if depth:
        return Demand(0, f"queue depth {depth:.1f} is bypassed")
    return Demand(0, "no requests")


class GpuChoice(NamedTuple):
    """What decides whether GPUs do more for latency as drafters or as targets."""

    model: BypassModel
    depth: float  # of all targets together
    num_targets: int
    max_targets: int
    targets_per_drafter: float  # how many targets would fit on one drafter's GPUs
    saving: float  # the share of a token's time that a drafter saves

    def worthwhile_drafters(self, wanted: float) -> int:
        """How many drafters give the least time for each token, if the others' GPUs ran targets instead.

        `wanted` is the fractional number of drafters that would serve every request.
        """
        most = math.ceil(wanted)

        def token_seconds(num_drafters: int) -> float:
            more_targets = (most - num_drafters) * self.targets_per_drafter
            num_targets = max(min(self.num_targets + more_targets, self.max_targets), self.num_targets)
            share_served = min(num_drafters / wanted, 1.0)
            return self.model.tpot_s(self.depth / num_targets) * (1 - share_served * self.saving)

        # The larger count wins a tie, which is where the GPUs could not run more targets.
        return min(range(most, -1, -1), key=token_seconds)


def worthwhile_drafter_demand(wanted: Demand, fixed: Demand, choice: GpuChoice) -> Demand:
    """Cut the demand for drafters to those that gain more than their GPUs would as targets.

    `fixed` is the demand of the requests whose block size is not the planner's choice. They keep theirs.
    """
    if wanted.replicas <= fixed.replicas:
        return wanted
    worthwhile = choice.worthwhile_drafters(wanted.replicas)
    if worthwhile >= wanted.replicas:
        return wanted
    # A demand that filled its drafters exactly would keep the pool from shrinking to them.
    replicas = max((worthwhile - 0.5) * _MAX_LOAD_AFTER_SHRINKING, fixed.replicas)
    reason = f"a drafter saves {choice.saving:.0%} of a token's time, and its GPU would gain more as a target"
    return Demand(replicas, reason)


def targets_wanted(targets: ReplicaPool, drafters: ReplicaPool, max_gpus: float) -> Recommendation:
    """The count of targets if they could have every GPU but those of the drafters' minimum."""
    available_gpus = max_gpus - drafters.min_replicas * drafters.gpus_per_replica
    reason = f"{targets.recommend().reason}; max_gpus is {max_gpus:g}"
    return targets.recommend(Recommendation(targets.replicas_that_fit(available_gpus), reason))


def replica_counts(
    targets: ReplicaPool, drafters: ReplicaPool, max_gpus: float, skip_delay: bool = False
) -> tuple[Recommendation, Recommendation]:
    """Recommend counts of targets and of drafters, within `max_gpus`. Targets come first.

    Each pool grows only into GPUs that the other has given up, so Serve may apply the two in either order.
    `skip_delay` says that more targets have been wanted for a whole upscale delay. Drafters that are in their
    way then stop at once, and the targets start without a second delay.
    """
    wanted = targets_wanted(targets, drafters, max_gpus)
    gpus_for_targets = max_gpus - drafters.desired * drafters.gpus_per_replica
    most_targets = max(targets.replicas_that_fit(gpus_for_targets), targets.desired, targets.min_replicas)
    for_targets = Recommendation(min(wanted.replicas, most_targets), wanted.reason, skip_delay)

    gpus_for_drafters = max_gpus - max(wanted.replicas, targets.desired) * targets.gpus_per_replica
    most_drafters = max(drafters.replicas_that_fit(gpus_for_drafters), drafters.min_replicas)
    gpu_ceiling = Recommendation(most_drafters, f"targets come first within max_gpus {max_gpus:g}")
    if skip_delay and most_drafters < drafters.desired:
        return for_targets, gpu_ceiling._replace(skip_delay=True)

    # A target uses one drafter at a time, so any more would idle.
    target_ceiling = Recommendation(
        wanted.replicas, f"{drafters.recommend().reason}; at most one for each target"
    )
    return for_targets, drafters.recommend(target_ceiling, gpu_ceiling)


def trainer_count(trainer: ReplicaPool, gpus_of_others: float, max_gpus: float) -> Recommendation:
    """Recommend one Trainer or none. It comes last within `max_gpus`.

    It stops at once, so that its GPU is free by the time that the others have waited out their own delay.
    """
    if trainer.gpus_per_replica and gpus_of_others + trainer.gpus_per_replica > max_gpus:
        reason = f"the Trainer comes last within max_gpus {max_gpus:g}"
        return Recommendation(trainer.min_replicas, reason, skip_delay=True)
    return Recommendation(trainer.max_replicas, "the drafter learns")
