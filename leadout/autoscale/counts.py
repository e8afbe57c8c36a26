"""How many targets and drafters a load calls for, and why."""

import math
from typing import NamedTuple

_FULL_CACHE = 0.8  # replies grow while a new target starts, so one is called before the pages run out
_FULL_AFTER_SHRINKING = 0.9  # a pool that shrank to a perfect fit would grow again with the next request
_STRAY_DRAFTING = 0.1  # of one request, or of all where there is less than one


class Demand(NamedTuple):
    replicas: float
    reason: str


class ReplicaAsk(NamedTuple):
    replicas: int
    reason: str
    overdue: bool = False  # it has waited out a delay already, and Serve is to add none


class ReplicaPool(NamedTuple):
    wanted: int  # the count that Serve is working toward, replicas still starting included
    least: int
    most: int
    demand: Demand | None  # None if it is not known
    peak: float = 0.0  # the most replicas demanded lately
    gpus: float = 0.0  # for each replica

    def ask(self, *ceilings: ReplicaAsk) -> ReplicaAsk:
        """The operator's bounds outrank the `ceilings`."""
        needed = self._needed()
        most = ReplicaAsk(self.most, f"{needed.reason}; max_replicas is {self.most}")
        least = ReplicaAsk(self.least, f"{needed.reason}; min_replicas is {self.least}")
        lowest = min(needed, most, *ceilings, key=lambda ask: ask.replicas)
        return max(lowest, least, key=lambda ask: ask.replicas)

    def fitting(self, gpus: float) -> int:
        return int(min(gpus / self.gpus, self.most)) if self.gpus else self.most

    def _needed(self) -> ReplicaAsk:
        if self.demand is None:
            return ReplicaAsk(self.wanted, "its load is not known")
        replicas, reason = self.demand
        if math.ceil(replicas / _FULL_AFTER_SHRINKING) >= self.wanted:
            return ReplicaAsk(max(math.ceil(replicas), self.wanted), reason)
        # Serve applies whatever is asked as its delay ends, which may be during a lull.
        lately = math.ceil(max(replicas, self.peak) / _FULL_AFTER_SHRINKING)
        return ReplicaAsk(min(lately, self.wanted - 1), reason)


NO_DRAFTERS = ReplicaPool(wanted=0, least=0, most=0, demand=None)


def request_demand(name: str, requests: float, capacity: float) -> Demand:
    return Demand(requests / capacity, f"{name} {requests:.1f}, at {capacity:g} a replica")


def target_demand(depth: float, capacity: float, kv_pressure: float | None) -> Demand:
    """`depth` and `kv_pressure` are sums over the targets."""
    by_depth = request_demand("queue depth", depth, capacity)
    if kv_pressure is None or kv_pressure / _FULL_CACHE <= by_depth.replicas:
        return by_depth
    return Demand(kv_pressure / _FULL_CACHE, f"KV pressure {kv_pressure:.2f}, at {_FULL_CACHE:g} a replica")


def drafter_demand(drafting: float, capacity: float, depth: float) -> Demand:
    if drafting > _STRAY_DRAFTING * min(depth, 1):
        return request_demand("drafting", drafting, capacity)
    return Demand(0, f"queue depth {depth:.1f} is bypassed" if depth else "no requests")


def targets_due(targets: ReplicaPool, drafters: ReplicaPool, max_gpus: float) -> ReplicaAsk:
    """Targets come first: they may have every card but those of the drafters' minimum."""
    room = targets.fitting(max_gpus - drafters.least * drafters.gpus)
    return targets.ask(ReplicaAsk(room, f"{targets.ask().reason}; max_gpus is {max_gpus:g}"))


def replica_counts(
    targets: ReplicaPool, drafters: ReplicaPool, max_gpus: float, overdue: bool = False
) -> tuple[ReplicaAsk, ReplicaAsk]:
    """Each pool grows only into cards that the other has let go, so any order of changes fits `max_gpus`.

    `overdue` says that more targets have been due for a whole upscale delay.
    """
    due = targets_due(targets, drafters, max_gpus)
    free = max(targets.fitting(max_gpus - drafters.wanted * drafters.gpus), targets.wanted, targets.least)
    target_ask = ReplicaAsk(min(due.replicas, free), due.reason, overdue)

    room = drafters.fitting(max_gpus - max(due.replicas, targets.wanted) * targets.gpus)
    left_over = ReplicaAsk(
        max(room, drafters.least), f"targets come first within max_gpus {max_gpus:g}", overdue
    )
    if overdue and left_over.replicas < drafters.wanted:
        return target_ask, left_over
    # A target talks to one drafter at a time, so any more would idle.
    one_each = ReplicaAsk(due.replicas, f"{drafters.ask().reason}; at most one for each target")
    return target_ask, drafters.ask(one_each, left_over._replace(overdue=False))
