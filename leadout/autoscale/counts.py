"""How many targets and drafters a load calls for."""

import math
from typing import NamedTuple


class Pool(NamedTuple):
    wanted: int  # the count that Serve is working toward, replicas still starting included
    least: int
    most: int
    capacity: float  # requests that one replica should carry
    demand: float | None  # requests in all, or None if that is not known
    gpus: float = 0.0  # for each replica

    def count(self, ceiling: float = math.inf) -> int:
        """The operator's bounds outrank `ceiling`."""
        needed = self.wanted if self.demand is None else math.ceil(self.demand / self.capacity)
        return int(max(self.least, min(needed, self.most, ceiling)))

    def fitting(self, gpus: float) -> float:
        return gpus / self.gpus if self.gpus else math.inf


def replica_counts(targets: Pool, drafters: Pool | None, max_gpus: float) -> tuple[int, int]:
    """Targets come first. Each talks to one drafter at a time, so more drafters than targets would idle."""
    if drafters is None:
        return targets.count(targets.fitting(max_gpus)), 0
    target_count = targets.count(targets.fitting(max_gpus - drafters.least * drafters.gpus))
    return target_count, drafters.count(
        min(target_count, drafters.fitting(max_gpus - target_count * targets.gpus))
    )
