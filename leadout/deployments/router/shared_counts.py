"""Keeps every Router's metric counts in the cluster store, where they outlive it."""

import logging
from collections import defaultdict
from collections.abc import Callable

from leadout.api.metrics import Counts
from leadout.cluster_store import ClusterStore

logger = logging.getLogger(__name__)

_OWNER = "owner"  # in an entry, beside the metric families


class SharedCounts:
    """One Router's entry in the store. Each call blocks, and only one thread may make them.

    A new Router takes over a dead one's entry and adds to its counts. So no total ever falls, and there are
    only as many entries as there have been Routers at one time.
    """

    def __init__(self, application: str, router: str, is_alive: Callable[[str], bool]) -> None:
        self._entries = ClusterStore(application, "metrics")
        self._locks = ClusterStore(application, "metrics locks")
        self._router = router
        self._is_alive = is_alive
        self._key: str | None = None
        self._inherited: Counts = {}

    def publish(self, counts: Counts) -> None:
        """Store all that this Router has counted since it started."""
        if self._key is None:
            self._key = self._choose_key()
        if self._inherited:
            counts = _add(self._inherited, counts)
        self._entries.post(self._key, {_OWNER: self._router, **counts})

    def read_all(self) -> list[Counts]:
        """Return the counts of all Routers, living or dead."""
        entries = list(self._entries.read().values())
        for entry in entries:
            entry.pop(_OWNER, None)
        return entries

    def _choose_key(self) -> str:
        """Return the key of this Router's entry: a dead Router's that it takes over, or else a new one."""
        for key, entry in self._entries.read().items():
            owner = entry.get(_OWNER)
            if owner is None:
                continue
            # The entry is this Router's already if an earlier call failed just after taking it over.
            if owner != self._router and self._is_alive(owner):
                continue
            if self._take_over(key, owner):
                logger.info("This Router continues the metric counts of one that has stopped.")
                return key
        self._inherited = {}
        return self._router

    def _take_over(self, key: str, owner: str) -> bool:
        """Become the owner of a dead Router's entry, unless another new Router gets there first."""
        if not self._locks.post_if_absent(key, self._router):
            return False
        try:
            entry = self._entries.read()[key]
            if entry.pop(_OWNER) != owner:
                return False
            self._entries.post(key, {_OWNER: self._router, **entry})
            self._inherited = entry
            return True
        finally:
            self._locks.delete(key)


def _add(first: Counts, second: Counts) -> Counts:
    """Sum two sets of counts, sample by sample."""
    total: Counts = {}
    for family in first | second:
        sums: dict[tuple[str, tuple[tuple[str, str], ...]], float] = defaultdict(float)
        for name, labels, value in [*first.get(family, []), *second.get(family, [])]:
            sums[name, tuple(labels.items())] += value
        total[family] = [(name, dict(labels), value) for (name, labels), value in sums.items()]
    return total
